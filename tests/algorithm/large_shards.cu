// Shards long enough that a CPU's threads share them, and that a search has several chunks.
#include "strict.hpp"

#include <cmath>

namespace test::large_shards {

struct by_thirds {
  __host__ __device__ bool operator()(int a, int b) const { return a / 3 < b / 3; }
};

yoke::pool_options threaded() {
  return yoke::detail::has_gpu ? options(2) : yoke::pool_options{.devices = "cpu:3,cpu:2"};
}

TEST_CASE("threads share scans, selections and runs of keys") {
  dice random(11);
  yoke::device_pool pool(threaded());
  const yoke::partition cut({13'001, 5'003});
  std::vector<affine> steps = affines(cut.total(), random);
  yoke::sharded_vector composed(pool, steps, cut);
  yoke::inclusive_scan(pool, composed, composed, strict_compose{});
  std::inclusive_scan(steps.begin(), steps.end(), steps.begin(), strict_compose{});
  CHECK(composed.to_host() == steps);

  for (const std::size_t mean_run : counts{1, 5, 7000}) {
    std::vector<int> keys(cut.total()), values = random.values(keys.size()), run_keys, sums, odd;
    for (std::size_t i = 0; i < keys.size(); ++i) {
      if (i == 0 || random.below(mean_run) == 0) {
        run_keys.push_back(static_cast<int>(i));
        sums.push_back(0);
      }
      keys[i] = run_keys.back();
      sums.back() += values[i];
      if (is_odd{}(keys[i])) odd.push_back(keys[i]);
    }
    const yoke::sharded_vector k(pool, keys), v(pool, values);
    const auto [found_keys, found_sums] = yoke::reduce_by_key(pool, k, v);
    CHECK(found_keys.to_host() == run_keys);
    CHECK(found_sums.to_host() == sums);
    CHECK(yoke::copy_if(pool, k, is_odd{}).to_host() == odd);
  }
}

template <class K, class Less>
void check_sort(yoke::pool_base& pool, const std::vector<K>& keys, Less less) {
  std::vector<int> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  yoke::sharded_vector k(pool, keys);
  yoke::sharded_vector v(pool, order);
  yoke::stable_sort_by_key(pool, k, v, less);
  std::ranges::stable_sort(order, less, [&](int i) { return keys[static_cast<std::size_t>(i)]; });
  CHECK(v.to_host() == order);
}

TEST_CASE("long sorts are stable for every kind of key") {
  dice random(12);
  yoke::device_pool pool(threaded());
  check_sort(pool, random.values(20'000, -70'000, 70'000), std::less{});
  check_sort(pool, random.values(20'000, -3000, 3000), by_thirds{});
#if !YOKE_HAS_GPU // A GPU's keys are CUB's business, and these take nvcc long to compile.
  std::vector<double> reals = random.values<double>(20'000, -9, 9);
  for (double& real : reals)
    real *= std::ldexp(random.below(2) == 0 ? 1.1 : -1.1,
                       static_cast<int>(random.below(90))); // Zeros of both signs.
  check_sort(pool, reals, std::greater{});
  check_sort(pool, std::vector<float>(reals.begin(), reals.end()), std::less{});
  check_sort(pool, random.values<signed char>(20'000, -128, 127), std::greater{});
  check_sort(pool, random.values<std::uint64_t>(20'000, -9, 9), std::less{});
#endif
}

TEST_CASE("integers are binned exactly over any range, and from any address") {
  dice random(13);
  yoke::device_pool pool(options(2));
  for (int trial = 0; trial < 40; ++trial) {
    const std::uint64_t bins = 1 + random.below(300),
                        width = 1 + random.below(std::size_t{1} << random.below(53));
    const auto lower = -static_cast<std::int64_t>(random.below(1000));
    std::vector<std::int64_t> samples{lower - 1};
    for (std::uint64_t edge = 0; edge <= bins; ++edge)
      for (const std::int64_t nudge : {0, 1})
        samples.push_back(lower + static_cast<std::int64_t>(edge * width / bins) + nudge);
    std::vector<std::uint64_t> expected(bins);
    for (const std::int64_t sample : samples)
      if (const auto offset = static_cast<std::uint64_t>(sample - lower); offset < width)
        ++expected[offset * bins / width];
    CHECK(yoke::histogram_even(pool, samples, bins, lower,
                               lower + static_cast<std::int64_t>(width)) == expected);
  }

  const std::vector<signed char> bytes = random.values<signed char>(20'000, -128, 127);
  std::vector<std::uint64_t> expected(7);
  for (const signed char byte : std::span(bytes).subspan(3, 19'990))
    if (byte >= -100 && byte < 90) ++expected[static_cast<std::size_t>((byte + 100) * 7 / 190)];
  const yoke::sharded_vector resident(pool, bytes);
  CHECK(yoke::histogram_even(pool, yoke::views::slice(resident, 3, 19'990), 7, -100, 90) ==
        expected);
}

TEST_CASE("floats next to an edge are binned exactly") {
  yoke::device_pool pool(options(1));
  std::vector<float> samples;
  for (int edge = 0; edge <= 300; ++edge)
    for (const float towards : {-1e9F, 7.0F * static_cast<float>(edge), 1e9F})
      samples.push_back(std::nextafter(7.0F * static_cast<float>(edge), towards));
  CHECK(yoke::histogram_even(pool, samples, 300, 0, 2100) == std::vector<std::uint64_t>(300, 3));
}

struct is_at_least {
  std::size_t least;
  __host__ __device__ bool operator()(std::size_t i) const { return i >= least; }
};

TEST_CASE("a search stops soon after a hit, and streams no further") {
  yoke::device_pool<yoke::equal_split> pool(options(2, mib));
  std::vector<std::size_t> numbers(2'000'000);
  std::iota(numbers.begin(), numbers.end(), 0);
  yoke::device_pool alone(options(1, mib));
  CHECK(yoke::find_if(alone, numbers, is_at_least{9000}) == 9000);
  CHECK(alone.report().bytes.from_host < 400 * kib);
  CHECK(alone.report().work.empty()); // Its time says nothing of the device's speed.

  // Reading all of these would take hours.
  const yoke::indices endless(std::size_t{1} << 46);
  CHECK(yoke::find_if(pool, endless, is_at_least{70'001}) == 70'001);
}

} // namespace test::large_shards
