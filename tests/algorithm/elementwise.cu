#include "../support/pools.hpp"

#include <array>

namespace test::elementwise {

struct increment {
  __host__ __device__ void operator()(int& v) const { ++v; }
};

struct times_three {
  __host__ __device__ int operator()(std::size_t i) const { return static_cast<int>(3 * i); }
};

struct weighted_window {
  std::ptrdiff_t width;
  __host__ __device__ int operator()(yoke::neighbours<int> x) const {
    return x[-width] + 3 * x[0] + 7 * x[width] + 11 * x[width / 2] + static_cast<int>(x.index());
  }
};

std::vector<int> progression(std::size_t n, int init, int step) {
  std::vector<int> all(n);
  for (int& v : all)
    v = std::exchange(init, init + step);
  return all;
}

TEST_CASE("element-wise algorithms match the standard library") {
  on_hard_partitions([](yoke::pool_base& pool, const yoke::partition& cut, dice& random) {
    const std::size_t n = cut.total();
    const std::vector<int> values = random.values(n);
    std::vector<int> expected(n), on_host(n);
    yoke::sharded_vector<int> x(pool, values, cut), y(pool, cut);
    CHECK(y.to_host() == expected);

    yoke::transform(pool, x, y, twice{});
    yoke::for_each(pool, y, increment{});
    yoke::transform(pool, y, values, y, std::minus{});
    std::ranges::transform(values, expected.begin(), [](int v) { return v + 1; });
    CHECK(y.to_host() == expected);

    yoke::fill(pool, y, 7);
    CHECK(y.to_host() == std::vector<int>(n, 7));
    yoke::sequence(pool, y, 5, -2);
    CHECK(y.to_host() == progression(n, 5, -2));
    yoke::tabulate(pool, y, times_three{});
    CHECK(y.to_host() == progression(n, 0, 3));
    yoke::transform(pool, yoke::indices(n), on_host, times_three{});
    CHECK(on_host == progression(n, 0, 3));

    counts reversed(cut.counts().rbegin(), cut.counts().rend());
    yoke::sharded_vector<int> z(pool, yoke::partition(reversed));
    yoke::copy(pool, values, y);
    yoke::copy(pool, y, z);
    yoke::copy(pool, z, on_host);
    CHECK(on_host == values);
    std::vector<double> widened(values.size());
    yoke::copy(pool, z, widened);
    CHECK(std::ranges::equal(widened, values));
  });
}

TEST_CASE("host ranges ten times the budget are streamed") {
  for (const std::size_t devices : counts{1, 3}) {
    yoke::device_pool pool(options(devices, 64 * kib));
    dice random(3);
    std::vector<int> values = random.values(10 * devices * 64 * kib / sizeof(int) + 3),
                     doubled(values.size());
    const int sum = sum_of(values);
    yoke::transform(pool, values, doubled, twice{});
    CHECK(std::ranges::equal(values, doubled, {}, twice{}));
    CHECK(yoke::reduce(pool, values) == sum);
    yoke::for_each(pool, values, increment{});
    CHECK(sum_of(values) == sum + std::ssize(values));
    yoke::sequence(pool, std::span(values));
    CHECK(values == progression(values.size(), 0, 1));
    CHECK_ERROR(capacity_error, "streams it", yoke::sharded_vector<int>(pool, values));
  }
}

TEST_CASE("written ranges that do not line up are refused") {
  yoke::device_pool pool(options(2)), other(options(2));
  yoke::sharded_vector<int> x(pool, yoke::partition({3, 1})), y(pool, yoke::partition({2, 2})),
      z(pool, 5);
  yoke::chunk_loop both(pool, {"both"});
  static_cast<void>(std::pair(both.writes(x), both.writes(y)));
  CHECK_ERROR(invalid_argument, "yoke::redistribute", both.fixed_partition());
  CHECK_ERROR(invalid_argument, "ranges of 4 and 5", yoke::transform(pool, x, z, twice{}));
  CHECK_ERROR(invalid_argument, "ranges of 4 and 5", yoke::copy(pool, x, z));
  CHECK_ERROR(invalid_argument, "other than the one", yoke::transform(other, x, x, twice{}));
}

TEST_CASE("ranges that overlap are refused, unless they are exactly in place") {
  yoke::device_pool pool(options(2));
  std::vector<int> v = progression(10, 0, 1);
  const std::span low = std::span(v).first(9), high = std::span(v).last(9);
  CHECK_ERROR(invalid_argument, "copy was given ranges that overlap", yoke::copy(pool, low, high));
  CHECK_ERROR(invalid_argument, "overlap", yoke::transform(pool, low, high, low, std::minus{}));
  CHECK(v == progression(10, 0, 1));

  yoke::replicated<int> owner(pool, v);
  std::vector<cuda::std::span<int>> b(2);
  pool.each_device([&](yoke::shard& s) { b[s.device()] = owner.on(s); });
  const yoke::sharded_view<int> x(pool, {b[0].first(5), b[1].last(5)}),
      same(pool, {b[0].first(5), b[1].last(5)}), shifted(pool, {b[0].subspan(1, 5), b[1].first(5)});
  CHECK_ERROR(invalid_argument, "overlap", yoke::copy(pool, x, shifted));
  CHECK_ERROR(invalid_argument, "overlap", yoke::transform(pool, x, shifted, twice{}));
  const yoke::sharded_view<int> half_same(pool, {b[0].first(5), b[1].first(5)});
  CHECK_ERROR(invalid_argument, "in place",
              yoke::stencil(pool, x, half_same, 1, yoke::edges::clamped, weighted_window{1}));
  CHECK_ERROR(invalid_argument, "overlap", yoke::all_gather(pool, shifted, owner));
  CHECK_ERROR(invalid_argument, "overlap", yoke::reduce_scatter(pool, owner, shifted, std::plus{}));
  const yoke::replicated_view<int> part(pool, {b[0].first(3), b[1].first(3)});
  CHECK_ERROR(invalid_argument, "overlap",
              yoke::all_reduce(pool, std::tie(owner, part), std::plus{}));
  yoke::transform(pool, x, same, twice{});
  yoke::all_gather(pool, x, owner);
  CHECK(owner.to_host(1) == progression(10, 0, 2));
}

TEST_CASE("streamed work reports progress and can be cancelled") {
  yoke::device_pool pool(options(2, 64 * kib));
  const std::vector<int> ones(100'000, 1);
  counts seen;
  pool.on_progress([&](const yoke::progress& p) {
    seen.push_back(p.done);
    return p.total == ones.size() && p.name == "reduce (streamed)";
  });
  CHECK(yoke::reduce(pool, ones) == 100'000);
  CHECK(seen.size() > 10);
  CHECK(std::ranges::is_sorted(seen));
  CHECK(seen.back() == ones.size());

  int calls = 0;
  pool.on_progress([&](const yoke::progress&) { return ++calls < 3; });
  CHECK_ERROR(cancelled, "of 100000 items", yoke::reduce(pool, ones));
  CHECK(calls == 3);
  pool.on_progress({});
  CHECK(yoke::reduce(pool, ones) == 100'000);
}

TEST_CASE("a stencil sees across borders at any width") {
  on_hard_partitions([](yoke::pool_base& pool, const yoke::partition& cut, dice& random) {
    const auto n = static_cast<std::ptrdiff_t>(cut.total());
    const std::vector<int> values = random.values(cut.total());
    yoke::sharded_vector<int> x(pool, values, cut), y(pool, cut);
    for (const yoke::edges ends : {yoke::edges::clamped, yoke::edges::periodic})
      for (const std::ptrdiff_t width : {0, 1, 40, 1500}) {
        const auto at = [&](std::ptrdiff_t i) {
          return values[static_cast<std::size_t>(ends == yoke::edges::clamped
                                                     ? std::clamp<std::ptrdiff_t>(i, 0, n - 1)
                                                     : (i % n + n) % n)];
        };
        std::vector<int> expected;
        for (std::ptrdiff_t i = 0; i < n; ++i)
          expected.push_back(at(i - width) + 3 * at(i) + 7 * at(i + width) +
                             11 * at(i + width / 2) + static_cast<int>(i));
        yoke::stencil(pool, x, y, static_cast<std::size_t>(width), ends, weighted_window{width});
        CAPTURE(width);
        CHECK(y.to_host() == expected);
      }
    if (n > 0)
      CHECK_ERROR(invalid_argument, "in place",
                  yoke::stencil(pool, x, x, 1, yoke::edges::clamped, weighted_window{1}));
  });
}

#if !YOKE_HAS_CPU
struct device_only_max {
  __device__ int operator()(int a, int b) const { return a < b ? b : a; }
};

TEST_CASE("functors may be device-only") {
  yoke::device_pool pool(options(3));
  yoke::sharded_vector<int> x(pool, std::array{1, 9, 3, 4}, yoke::partition({1, 2, 1}));
  const auto negated = [] __device__(int v) { return -v; };
  CHECK(yoke::transform_reduce(pool, x, negated, -100, device_only_max{}) == -1);
  yoke::transform(pool, x, x, negated);
  CHECK(x.to_host() == std::vector{-1, -9, -3, -4});
}
#endif

} // namespace test::elementwise
