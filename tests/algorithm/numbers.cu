// NaN, 16-bit floats, and the edges of bins.
#include "../support/pools.hpp"

#if __has_include(<cuda_fp16.h>)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include <cmath>

namespace test::numbers {

using bins = std::vector<std::uint64_t>;

/// Calls `check(pool, x)` for every way to cut `values` over three devices.
template <class T, class Check>
void on_every_split(const std::vector<T>& values, Check check) {
  yoke::device_pool pool(options(3));
  for (std::size_t a = 0; a <= values.size(); ++a)
    for (std::size_t b = 0; a + b <= values.size(); ++b) {
      const yoke::partition cut({a, b, values.size() - a - b});
      CAPTURE(cut);
      yoke::sharded_vector<T> x(pool, values, cut);
      check(pool, x);
    }
}

/// As text, in which NaN equals itself.
template <class T>
std::string listed(const std::vector<T>& values) {
  std::string all;
  for (const T& value : values)
    all += (all.empty() ? "" : " ") + (std::isnan(float(value)) ? "nan" : printed(float(value)));
  return all;
}

struct plain_less {
  __host__ __device__ bool operator()(float a, float b) const { return a < b; }
};

TEST_CASE("minima and maxima ignore NaN, whatever the split") {
  using vector = yoke::sharded_vector<float>;
  on_every_split<float>({NAN, 1, NAN, 9, 2}, [](yoke::pool_base& pool, vector& x) {
    CHECK(yoke::max_element(pool, x) == 3);
    CHECK(yoke::min_element(pool, x) == 1);
    CHECK(yoke::max_element(pool, x, plain_less{}) == 3);
    CHECK(yoke::reduce(pool, x, NAN, cuda::minimum<>{}) == 1);
    yoke::inclusive_scan(pool, x, x, cuda::maximum<>{});
    CHECK(listed(x.to_host()) == "nan 1 1 9 9");
  });
  on_every_split<float>({NAN, NAN}, [](yoke::pool_base& pool, vector& x) {
    CHECK(yoke::max_element(pool, x) == 0);
    CHECK(std::isnan(yoke::reduce(pool, x, NAN, cuda::minimum<>{})));
  });
  yoke::device_pool pool(options(3));
  yoke::replicated<float> g(pool, 4);
  assign_copies<float>(pool, g, {{NAN, 1, 2, NAN}, {5, NAN, 3, NAN}, {4, 0, NAN, NAN}});
  yoke::all_reduce(pool, g, cuda::maximum<>{});
  CHECK(listed(g.to_host(1)) == "5 1 3 nan");
}

TEST_CASE("a sort under a comparator that NaN breaks makes no false promise") {
  dice random(8);
  yoke::device_pool pool(options(3));
  std::string message; // The sort notices only if the shards' ranks contradict each other.
  for (int attempt = 0; attempt < 20 && !has(message, "yoke:"); ++attempt) {
    std::vector<float> v = random.values<float>(6000, -5000, 5000);
    for (float& key : v)
      if (random.below(50) == 0) key = NAN;
    yoke::sharded_vector x(pool, v, yoke::partition({2000, 2000, 2000}));
    message = message_of<yoke::invalid_argument>([&] { yoke::sort(pool, x, plain_less{}); });
  }
  CHECK_HAS(message, "may have lost or repeated elements");
}

TEST_CASE("each NaN key is a run of its own") {
  on_every_split<float>({NAN, NAN, 1, 1, NAN}, [](yoke::pool_base& pool, auto& keys) {
    CHECK(listed(yoke::unique(pool, keys).to_host()) == "nan nan 1 nan");
    const auto [k, sums] = yoke::reduce_by_key(pool, keys, std::vector<float>{1, 2, 3, 4, 5});
    CHECK(listed(k.to_host()) == "nan nan 1 nan");
    CHECK(listed(sums.to_host()) == "1 2 7 5");
  });
}

TEST_CASE("an inclusive scan takes the type of its initial value") {
  on_hard_partitions([](yoke::pool_base& pool, const yoke::partition& cut, dice&) {
    const yoke::sharded_vector<char> flags(pool, std::vector<char>(cut.total(), 1), cut);
    std::vector<long> sums(cut.total()), expected(cut.total());
    std::iota(expected.begin(), expected.end(), 6);
    yoke::inclusive_scan(pool, flags, sums, 5L);
    CHECK(sums == expected);
  });
}

TEST_CASE("a sample on an edge is in the upper bin") {
  yoke::device_pool pool(options(2));
  CHECK(yoke::histogram_even(pool, std::vector{0.0, 49.0}, 2, 0, 98) == bins{1, 1});
  CHECK(yoke::histogram_even(pool, std::vector{0, 49}, 2, 0.0F, 98.0F) == bins{1, 1});
  for (const int width : {3, 7, 49, 1001}) { // Every edge, and the float just below it.
    std::vector<float> samples;
    for (int edge = -100; edge <= 200; ++edge) {
      const auto x = static_cast<float>(edge * width) / 8;
      samples.insert(samples.end(), {x, edge == 0 ? -1e-6F : std::nextafter(x, -INFINITY)});
    }
    CHECK(yoke::histogram_even(pool, samples, 300, -12.5 * width, 25.0 * width) == bins(300, 2));
  }
  const std::vector<float> far{-3e38F, 3e38F, INFINITY, 0};
  CHECK(yoke::histogram_even(pool, far, 3, -1e300, 1e300) == bins{0, 3, 0});
  CHECK(yoke::histogram_even(pool, far, 9000, -9e38, 0).at(5999) == 1);
}

TEST_CASE("a histogram's bounds may differ in sign and width") {
  yoke::device_pool pool(options(2));
  const std::vector<int> v{-5, -4, 0, 3};
  CHECK(yoke::histogram_even(pool, v, 2, -4, v.size()) == bins{1, 2});
  CHECK(yoke::histogram_even(pool, v, 2, 1L << 40, 1L << 41) == bins{0, 0});
  CHECK(yoke::histogram_even(pool, counts{SIZE_MAX, 0, 3}, 2, -4, 4) == bins{0, 2});
  CHECK_ERROR(invalid_argument, "from 4 to -4", yoke::histogram_even(pool, v, 2, v.size(), -4));
}

#if __has_include(<cuda_fp16.h>)
template <class T>
std::vector<T> as(const std::vector<float>& values) {
  return {values.begin(), values.end()};
}

TEST_CASE("16-bit floats are ordered as numbers") {
  on_every_split(as<__half>({5, NAN, 1, -4, 3, 2}), [](yoke::pool_base& pool, auto& x) {
    CHECK(yoke::max_element(pool, x) == 0);
    CHECK(yoke::histogram_even(pool, x, 2, 0, 6) == bins{2, 2});
    yoke::sort(pool, x);
    CHECK(listed(x.to_host()) == "-4 1 2 3 5 nan");
  });
}

TEST_CASE("16-bit floats are added in float and rounded once") {
  using T = __nv_bfloat16;
  const std::vector<T> terms = as<T>({256, 1, 1, 1, 1, 1, 1, 1, 1}); // 257 is no bfloat16.
  on_every_split(terms, [&](yoke::pool_base& pool, auto& x) {
    CHECK(float(yoke::reduce(pool, x)) == 264);
    CHECK(yoke::reduce(pool, x, 0.5) == 264.5);
    CHECK(float(yoke::reproducible_sum(pool, x)) == 264);
    CHECK(float(yoke::inner_product(pool, x, as<T>(std::vector<float>(9, 1)), T(0))) == 264);
    const auto sums = yoke::reduce_by_key(pool, std::vector<float>(9), x).second.to_host();
    CHECK(std::abs(float(sums.at(0)) - 264) <= 2); // Each shard's part of a run is rounded.
    yoke::inclusive_scan(pool, x, x);
    CHECK(listed(x.to_host()) == "256 256 258 260 260 260 262 264 264");
  });

  yoke::device_pool pool(options(8));
  for (const std::size_t n : counts{1, 3000}) {
    std::vector copies(8, std::vector<T>(n, 1));
    copies[0].assign(n, 256);
    yoke::replicated<T> g(pool, n);
    assign_copies(pool, g, copies);
    yoke::all_reduce(pool, g, std::plus{});
    CHECK(float(g.to_host(5).back()) == 264);
  }
}

TEST_CASE("16-bit floats do not overflow on the way to a result") {
  yoke::device_pool pool(options(2));
  std::vector<__half> ramp(70'001);
  yoke::sequence(pool, ramp, 0, 1.0F / 1024);
  CHECK(float(ramp.back()) == 68.375);
  const std::vector<__half> large = as<__half>({60'000, 60'000, -60'000, 0x1p-24F});
  CHECK(float(yoke::reproducible_sum(pool, large)) == 60'000);
  CHECK(std::isinf(float(yoke::reproducible_sum(pool, std::span(large).first(2)))));
  CHECK(float(yoke::reproducible_sum(pool, std::span(large).subspan(1))) == 0x1p-24F);
}
#endif

} // namespace test::numbers
