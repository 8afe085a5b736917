#include "../support/pools.hpp"

#include <bit>
#include <cmath>

namespace test::sorting {

struct by_tens {
  __host__ __device__ bool operator()(int a, int b) const { return a / 10 < b / 10; }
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
