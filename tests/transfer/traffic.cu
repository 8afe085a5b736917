// What the algorithms that move data send, allocate and wait for, by the rig's counters.
#include "../support/pools.hpp"
#include "../support/rig.hpp"

namespace test::traffic {

using yoke::partition, yoke::sharded_vector;
using ints = std::vector<int>;

/// The bytes that have crossed between devices.
std::size_t crossed(yoke::pool_base& pool) {
  const auto bytes = pool.report().bytes;
  return bytes.direct + bytes.staged;
}

template <class Call>
std::size_t crossing_in(yoke::pool_base& pool, Call call) {
  const std::size_t before = crossed(pool);
  call();
  return crossed(pool) - before;
}

template <class Call>
double counted(const char* counter, Call call) {
  const double before = count_all(3, counter);
  call();
  return count_all(3, counter) - before;
}

TEST_CASE("an element that is named crosses once, and a warm call does not wait or allocate") {
  for (const char* rig : {"3xt4", "3xt4 p2p=none"}) {
    if (!on_rig(rig)) continue;
    yoke::device_pool pool;
    const partition cut({1000, 1000, 1000});
    ints positions(3000); // Each device names its own elements, and the first five 100 times each.
    for (int i = 0; i < 3000; ++i)
      positions[static_cast<std::size_t>(i)] = i % 2 == 0 ? i % 5 : i;
    sharded_vector<int> x(pool, cut, 1), y(pool, cut);
    const yoke::index_map map(pool, positions, cut);
    const auto both = [&] {
      yoke::gather(pool, map, x, y);
      yoke::scatter(pool, y, map, x, std::plus{});
    };
    for (int warm = 0; warm < 3; ++warm)
      CHECK(crossing_in(pool, both) == 2 * 10 * sizeof(int));
    CHECK(counted("host_waits", both) == 0);
    CHECK(counted("allocations", both) == 0);
  }
}

struct cell_of {
  __host__ __device__ int operator()(int v, char /*tag*/) const { return v; }
};

TEST_CASE("only what changes device crosses in a migrate or a transpose, and k values leave") {
  if (!on_rig("3xt4")) return;
  yoke::device_pool pool;
  const partition cut({1000, 1000, 1000});
  ints cells(3000);
  std::iota(cells.begin(), cells.end(), 0);
  cells[5] = 2500, cells[6] = 1500, cells[2999] = 0;
  sharded_vector x(pool, cells, cut);
  sharded_vector<char> tags(pool, cut);
  const auto move = [&] { yoke::migrate(pool, yoke::views::zip(x, tags), cut, cell_of{}); };
  CHECK(crossing_in(pool, move) == 3 * (sizeof(int) + 1));
  CHECK(crossing_in(pool, move) == 0);

  yoke::sharded_matrix<int> m(pool, partition({10, 10, 10}), 30), out = m.clone();
  CHECK(crossing_in(pool, [&] { yoke::transpose(pool, m, out); }) == 600 * sizeof(int));

  const std::size_t before = pool.report().bytes.to_host;
  CHECK(yoke::top_k(pool, x, 4).values == ints{2998, 2997, 2996, 2995});
  CHECK(pool.report().bytes.to_host - before == 3 * 4 * 2 * sizeof(std::size_t));
}

TEST_CASE("a length that wavers costs no allocation") {
  if (!on_rig("3xt4")) return;
  yoke::device_pool pool;
  dice random(1);
  sharded_vector<int> x(pool, 30'000);
  x.resize(30'001);
  CHECK(counted("allocations", [&] {
          for (int step = 0; step < 50; ++step)
            x.resize(29'700 + random.below(600));
        }) == 0);
}

} // namespace test::traffic
