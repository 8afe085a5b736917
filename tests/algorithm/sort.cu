#include "strict.hpp"

#include <atomic>
#include <bit>
#include <cmath>
#include <stdexcept>

namespace test::sorting {

struct by_tens {
  __host__ __device__ bool operator()(int a, int b) const {
    require_input(a >= -500 && a <= 40'000 && b >= -500 && b <= 40'000);
    return a / 10 < b / 10;
  }
};

TEST_CASE("sorts match the standard library and keep the partition") {
  on_hard_partitions([](yoke::pool_base& pool, const yoke::partition& cut, dice& random) {
    for (const int spread : {0, 500}) {
      const std::vector<int> v = random.values(cut.total(), -spread, spread);
      std::vector<int> order(v.size()), sorted = v;
      std::iota(order.begin(), order.end(), 0);
      yoke::sharded_vector<int> keys(pool, v, cut), values(pool, order, cut);
      const auto key = [&](int i) { return v[static_cast<std::size_t>(i)]; };
      yoke::stable_sort_by_key(pool, keys, values);
      std::ranges::stable_sort(order, {}, key);
      CHECK(values.to_host() == order);
      CHECK(std::ranges::equal(keys.to_host(), order, {}, {}, key));
      CHECK(keys.partition() == cut);

      keys.assign(v);
      yoke::sort(pool, keys, by_tens{});
      std::ranges::stable_sort(sorted, by_tens{});
      CHECK(keys.to_host() == sorted);
    }
  });
}

TEST_CASE("floats sort downwards, with NaN at the end that its sign gives") {
  yoke::device_pool pool(options(3));
  yoke::sharded_vector<float> x(pool, std::vector<float>{-1, 0.0F, NAN, -INFINITY, -0.0F, 2.5F, -3},
                                yoke::partition({2, 3, 2}));
  yoke::sort(pool, x, std::greater{});
  const std::vector<float> sorted = x.to_host();
  CHECK(std::isnan(sorted[0]));
  CHECK(std::vector(sorted.begin() + 1, sorted.end()) ==
        std::vector<float>{2.5F, 0, 0, -1, -3, -INFINITY});
  CHECK(std::signbit(sorted[3]));
}

TEST_CASE("a sort that does not fit changes nothing") {
  yoke::device_pool pool(options(2, mib));
  const std::vector<int> v = dice(1).values(150'010);
  yoke::sharded_vector<int> x(pool, v, yoke::partition({10, 150'000}));
  CHECK_ERROR(capacity_error, "sort needs", yoke::sort(pool, x, by_tens{}));
  CHECK(x.to_host() == v);
}

#if !YOKE_HAS_GPU
TEST_CASE("a comparator that throws loses no element and parts no pair") {
  const std::vector<int> v = dice(5).values(20'000, 0, 1'000'000);
  std::vector<int> ids(v.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::atomic<long> calls_left;
  const auto less = [&](int a, int b) {
    if (--calls_left == 0) throw std::runtime_error("enough");
    return a < b;
  };
  for (const char* devices : {"cpu:3", "cpu:2,cpu:1,cpu:1"}) {
    yoke::device_pool<yoke::equal_split> pool({.devices = devices});
    int throws = 0;
    for (long calls = 1; calls_left <= 0 || calls == 1; calls += 9973) {
      calls_left = calls;
      std::vector<int> keys = v;
      yoke::sharded_vector values(pool, ids);
      throws += message_of<std::runtime_error>(
                    [&] { yoke::sort_by_key(pool, keys, values, less); }) == "enough";
      std::vector<int> found = values.to_host();
      CHECK(std::ranges::equal(keys, found, {}, {}, [&](int i) { return v[std::size_t(i)]; }));
      std::ranges::sort(found);
      CHECK(found == ids);
    }
    CHECK(throws > 20);
  }
}
#endif

TEST_CASE("a sort moves each element at most once") {
  yoke::device_pool pool(options(4));
  std::vector<int> v(4000);
  std::ranges::generate(v, [next = 40'000]() mutable { return next -= 10; });
  yoke::sharded_vector<int> x(pool, v, yoke::partition({1000, 1000, 1000, 1000}));
  for (int round = 0; round < 2; ++round) { // The second has nothing to move.
    yoke::sort(pool, x, by_tens{});
    const yoke::traffic_report bytes = pool.report().bytes;
    CHECK(bytes.direct + bytes.staged == 4000 * sizeof(int));
  }
}

} // namespace test::sorting
