#include "../support/pools.hpp"

namespace test::views {

using yoke::indices;
using yoke::sharded_vector;
using yoke::views::repeat, yoke::views::slice, yoke::views::whole, yoke::views::zip;

std::vector<int> part_of(const std::vector<int>& v, std::size_t first, std::size_t count) {
  const auto part = std::span(v).subspan(first, count);
  return {part.begin(), part.end()};
}

struct weighted {
  __host__ __device__ void operator()(int& y, int& copy, int a, int b, std::size_t i, int k) const {
    copy = y;
    y += a * b + k * static_cast<int>(i);
  }
};

TEST_CASE("a zip mixes resident ranges, host ranges, indices and a constant") {
  on_hard_partitions([](yoke::pool_base& pool, const yoke::partition& split, dice& random) {
    const std::size_t n = split.total();
    const std::vector<int> a = random.values(n), b = random.values(n), before = random.values(n);
    sharded_vector y(pool, before, split);
    const sharded_vector x(pool, a, split);
    std::vector<int> copied(n), expected(n);
    yoke::for_each(pool, zip(zip(y, copied), x, b, indices(n), repeat(3)), weighted{});
    for (std::size_t i = 0; i < n; ++i)
      expected[i] = before[i] + a[i] * b[i] + 3 * static_cast<int>(i);
    CHECK(y.to_host() == expected);
    CHECK(copied == before);
  });
}

struct sum_and_half {
  __host__ __device__ cuda::std::tuple<int, double> operator()(int a, int b, int c) const {
    return {a + b + c, a / 2.0};
  }
};

TEST_CASE("a zip larger than memory streams in and out") {
  dice random(1);
  yoke::device_pool pool(options(3, 64 * kib));
  const std::size_t n = 40'001;
  const std::vector<int> a = random.values(n), b = random.values(n);
  std::vector<int> c = random.values(n), sums(n);
  std::vector<double> halves(n), expected(n);
  for (std::size_t i = 0; i < n; ++i) {
    sums[i] = 2 * a[i] + b[i] + c[i];
    expected[i] = a[i];
  }
  yoke::transform(pool, zip(yoke::views::transform(a, twice{}), b, c), zip(c, halves),
                  sum_and_half{});
  CHECK(c == sums);
  CHECK(halves == expected);
}

TEST_CASE("slices that are only read need not line up") {
  on_hard_partitions([](yoke::pool_base& pool, const yoke::partition& split, dice& random) {
    const std::size_t n = split.total();
    const std::vector<int> v = random.values(n);
    const sharded_vector x(pool, v, split);
    for (int trial = 0; trial < 3; ++trial) {
      const std::size_t count = random.below(n + 1), a = random.below(n - count + 1),
                        b = random.below(n - count + 1), to = random.below(n - count + 1);
      std::vector<int> expected(n);
      for (std::size_t i = 0; i < count; ++i)
        expected[to + i] = v[a + i] - v[b + i];
      sharded_vector<int> y(pool, split);
      yoke::transform(pool, slice(x, a, count), slice(x, b, count), slice(y, to, count),
                      std::minus{});
      CHECK(y.to_host() == expected);
      CHECK(slice(x, a, count).to_host() == part_of(v, a, count));
      CHECK(slice(slice(x, a, count), count / 3, count / 2).to_host() ==
            part_of(v, a + count / 3, count / 2));
      CHECK(yoke::reduce(pool, slice(x, a, count)) == sum_of(part_of(v, a, count)));
    }
  });
}

TEST_CASE("slices of host ranges, indices and zips") {
  yoke::device_pool pool(options(3));
  std::vector<int> v(10);
  yoke::copy(pool, slice(indices(100), 40, 3), slice(v, 2, 3));
  CHECK(v == std::vector{0, 0, 40, 41, 42, 0, 0, 0, 0, 0});
  sharded_vector<int> y(pool, yoke::partition({3, 3, 4})), copied(pool, y.partition());
  yoke::fill(pool, y, 1);
  const std::vector<int>& a = v;
  yoke::for_each(pool, slice(zip(y, copied, a, a, indices(10), repeat(10000)), 3, 4), weighted{});
  CHECK(y.to_host() == std::vector{1, 1, 1, 31682, 41765, 50001, 60001, 1, 1, 1});
}

TEST_CASE("a slice is sorted and scanned in place, and the rest stays") {
  yoke::device_pool pool(options(3));
  sharded_vector x(pool, std::vector{9, 8, 7, 6, 5, 4, 3, 2}, yoke::partition({3, 2, 3}));
  yoke::sort(pool, slice(x, 1, 6));
  yoke::inclusive_scan(pool, slice(x, 4, 3), slice(x, 4, 3));
  CHECK(x.to_host() == std::vector{9, 3, 4, 5, 6, 13, 21, 2});
}

TEST_CASE("a functor reads a lookup table") {
  yoke::device_pool pool(options(3));
  const yoke::replicated table(pool, std::vector{0.5F, 1.5F, 2.5F});
  const std::vector index{2, 0, 1, 1, 2};
  sharded_vector<float> out(pool, yoke::partition({1, 2, 2}), yoke::no_init);
  yoke::transform(pool, zip(index, whole(table)), out,
                  [] __host__ __device__(int i, cuda::std::span<const float> t) {
                    return t[static_cast<std::size_t>(i)];
                  });
  CHECK(out.to_host() == std::vector{2.5F, 0.5F, 1.5F, 1.5F, 2.5F});
}

#if YOKE_HAS_GPU && !YOKE_HAS_CPU
TEST_CASE("views take lambdas that are only for the device") {
  yoke::device_pool pool(options(2));
  const sharded_vector x(pool, std::vector{1, 2, 3});
  const auto squares = yoke::views::transform(x, [] __device__(int v) -> int { return v * v; });
  const auto products =
      yoke::views::transform<int>(zip(squares, x), [] __device__(int a, int b) { return a * b; });
  CHECK(yoke::reduce(pool, products) == 36);
}
#endif

TEST_CASE("replicated buffers are filled, copied and sliced") {
  yoke::device_pool pool(options(3));
  yoke::replicated<int> g(pool, 6, yoke::no_init), h(pool, 6);
  yoke::fill(pool, g, 7);
  yoke::copy(pool, std::vector{1, 2}, slice(g, 1, 2));
  yoke::all_reduce(pool, slice(g, 2, 3), std::plus{});
  yoke::copy(pool, g, h);
  const std::vector expected{7, 1, 6, 21, 21, 7};
  for (std::size_t d = 0; d < 3; ++d)
    CHECK(h.to_host(d) == expected);
  sharded_vector<int> x(pool, yoke::partition({1, 0, 5}));
  yoke::copy(pool, h, x);
  CHECK(x.to_host() == expected);
  yoke::sequence(pool, x);
  yoke::copy(pool, x, g);
  std::vector<int> v(3);
  yoke::copy(pool, slice(g, 3, 3), v);
  CHECK(v == std::vector{3, 4, 5});
}

TEST_CASE("views that do not fit are refused, and nothing changes") {
  yoke::device_pool pool(options(2)), other(options(1));
  const std::vector v{1, 2, 3, 4};
  sharded_vector x(pool, v, yoke::partition({1, 3})), y(pool, v, yoke::partition({3, 1}));
  const sharded_vector foreign(other, v);
  yoke::replicated<int> g(pool, 3);
  CHECK_ERROR(invalid_argument, "ranges of 4 and 5 elements", zip(x, indices(5)));
  CHECK_ERROR(invalid_argument, "2 elements from position 3", slice(x, 3, 2));
  CHECK_ERROR(invalid_argument, "of a range that has 3", slice(g, 1, SIZE_MAX));
  CHECK_ERROR(invalid_argument, "ranges of 4 and 3 elements", yoke::copy(pool, v, g));
  CHECK_ERROR(invalid_argument, "a pool other than", yoke::reduce(pool, slice(foreign, 1, 2)));
  CHECK_ERROR(invalid_argument, "overlap",
              yoke::transform(pool, slice(x, 0, 3), slice(x, 1, 3), slice(x, 1, 3), std::minus{}));
  const auto stale = slice(y, 2, 2);
  y = sharded_vector<int>(pool, 3);
  CHECK_ERROR(invalid_argument, "of a range that has 3", yoke::reduce(pool, stale));
  CHECK(x.to_host() == v);
}

} // namespace test::views
