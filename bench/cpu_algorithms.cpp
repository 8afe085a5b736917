// The CPU backend's algorithms beside oneTBB, Thrust's systems and OpenMP loops, all on two
// threads.
#include "real_time.hpp"

#include <yoke/yoke.hpp>

#include <benchmark/benchmark.h>
#include <tbb/combinable.h>
#include <tbb/global_control.h>
#include <tbb/parallel_for.h>
#include <tbb/parallel_reduce.h>
#include <tbb/parallel_scan.h>
#include <tbb/parallel_sort.h>
#include <thrust/copy.h>
#include <thrust/execution_policy.h>
#include <thrust/reduce.h>
#include <thrust/scan.h>
#include <thrust/sort.h>
#include <thrust/system/omp/execution_policy.h>
#include <thrust/system/tbb/execution_policy.h>

#include <map>
#include <numeric>
#include <random>

namespace bench::cpu {

constexpr std::size_t n = std::size_t{1} << 24;
using tbb_range = tbb::blocked_range<std::size_t>;

template <class T>
std::vector<T> uniform(double high) {
  std::mt19937 random(1); // NOLINT(cert-msc51-cpp): the same data every time.
  std::vector<T> values(n);
  for (T& value : values)
    value = static_cast<T>(static_cast<double>(random() >> 8) * 0x1p-24 * high);
  return values;
}

/// A pool, with the input and an output resident on it.
template <class T>
struct resident {
  yoke::device_pool<> pool;
  yoke::sharded_vector<T> x, y;

  resident(const char* devices, const std::vector<T>& values)
      : pool({.devices = devices}), x(pool, values), y(pool, n) {}
};

/// Reports each peer's milliseconds, and the time of `ours` over the best of them for each pool.
template <class T, class Ours>
void compare(benchmark::State& state, const std::vector<T>& values, Ours ours,
             const std::map<std::string, call>& peers, const call& refill = {}) {
  const tbb::global_control two_threads(tbb::global_control::max_allowed_parallelism, 2);
  omp_set_num_threads(2);
  resident<T> one("cpu:2", values), two("cpu:1,cpu:1", values);
  std::vector<call> calls{[&] { ours(one); }, [&] { ours(two); }};
  for (const auto& [name, peer] : peers)
    calls.push_back(peer);
  for ([[maybe_unused]] auto iteration : state) {
    const std::vector<double> seconds = median_seconds(refill ? 5 : 21, calls, [&] {
      if (!refill) return;
      refill();
      one.x.assign(values);
      two.x.assign(values);
    });
    const double best = *std::min_element(seconds.begin() + 2, seconds.end());
    state.counters["one_device_over_best"] = seconds[0] / best;
    state.counters["two_devices_over_best"] = seconds[1] / best;
    for (std::size_t i = 2; const auto& [name, peer] : peers)
      state.counters[name + "_ms"] = 1e3 * seconds[i++];
  }
}

void cpu_sort(benchmark::State& state) {
  const std::vector<float> values = uniform<float>(1);
  std::vector<float> v;
  compare(
      state, values, [](auto& d) { yoke::sort(d.pool, d.x); },
      {{"tbb", [&] { tbb::parallel_sort(v); }},
       {"thrust_omp", [&] { thrust::sort(thrust::omp::par, v.begin(), v.end()); }},
       {"thrust_tbb", [&] { thrust::sort(thrust::tbb::par, v.begin(), v.end()); }},
       {"thrust_seq", [&] { thrust::sort(thrust::seq, v.begin(), v.end()); }}},
      [&] { v = values; });
}

void cpu_reduce(benchmark::State& state) {
  const std::vector<float> v = uniform<float>(1);
  const auto simd = [&] {
    float sum = 0;
#pragma omp parallel for simd reduction(+ : sum)
    for (std::size_t i = 0; i < n; ++i)
      sum += v[i];
    benchmark::DoNotOptimize(sum);
  };
  const auto part = [&](tbb_range r, float sum) {
    return std::reduce(&v[r.begin()], v.data() + r.end(), sum);
  };
  compare(
      state, v, [](auto& d) { benchmark::DoNotOptimize(yoke::reduce(d.pool, d.x)); },
      {{"omp_simd", simd},
       {"tbb",
        [&] {
          benchmark::DoNotOptimize(tbb::parallel_reduce(tbb_range(0, n), 0.0F, part, std::plus{}));
        }},
       {"thrust_omp",
        [&] { benchmark::DoNotOptimize(thrust::reduce(thrust::omp::par, v.begin(), v.end())); }}});
}

/// The peers bin by one multiplication, so their edges are not exact. Like yoke, they learn the
/// bounds at run time.
template <class T>
void cpu_histogram(benchmark::State& state) {
  constexpr std::size_t bins = 256;
  const std::vector<T> v = uniform<T>(100'000);
  const volatile T unknown_lower = 0, unknown_upper = 100'000;
  const T lower = unknown_lower, upper = unknown_upper;
  const auto count = [&v, lower, upper](std::uint64_t* counts, std::size_t first,
                                        std::size_t last) {
    const float scale = std::nextafter(bins / static_cast<float>(upper - lower), 0.0F);
    for (const T sample : std::span(v).subspan(first, last - first))
      if (sample >= lower && sample < upper)
        ++counts[static_cast<int>(static_cast<float>(sample - lower) * scale)];
  };
  const auto omp = [&] {
    std::array<std::uint64_t, bins> counts{};
#pragma omp parallel for
    for (std::size_t side = 0; side < 2; ++side) {
      std::array<std::uint64_t, bins> own{};
      count(own.data(), side * n / 2, (side + 1) * n / 2);
#pragma omp critical
      std::ranges::transform(counts, own, counts.begin(), std::plus{});
    }
    benchmark::DoNotOptimize(counts);
  };
  const auto by_tbb = [&] {
    tbb::combinable<std::array<std::uint64_t, bins>> counts;
    tbb::parallel_for(tbb_range(0, n),
                      [&](tbb_range r) { count(counts.local().data(), r.begin(), r.end()); });
  };
  compare(state, v,
          [&](auto& d) {
            benchmark::DoNotOptimize(yoke::histogram_even(d.pool, d.x, bins, lower, upper));
          },
          {{"omp", omp}, {"tbb", by_tbb}});
}

/// Each of 256 bins has one value, so the peer needs no multiplication.
void cpu_histogram_of_values(benchmark::State& state) {
  constexpr std::size_t bins = 256;
  const std::vector<int> v = uniform<int>(bins);
  const volatile int unknown_lower = 0, unknown_upper = bins;
  const int lower = unknown_lower, upper = unknown_upper;
  const auto omp = [&v, lower, upper] {
    std::uint64_t counts[bins]{}; // NOLINT(modernize-avoid-c-arrays): OpenMP reduces only these.
#pragma omp parallel for reduction(+ : counts) firstprivate(lower, upper)
    for (const int sample : v)
      if (sample >= lower && sample < upper) ++counts[sample - lower];
    benchmark::DoNotOptimize(counts);
  };
  compare(state, v,
          [&](auto& d) {
            benchmark::DoNotOptimize(yoke::histogram_even(d.pool, d.x, bins, lower, upper));
          },
          {{"omp", omp}});
}

/// Runs are 8 long on average.
void cpu_reduce_by_key(benchmark::State& state) {
  std::vector<int> keys = uniform<int>(8), values(n), run_keys(n), sums(n);
  std::ranges::transform(keys, keys.begin(),
                         [key = 0](int roll) mutable { return key += roll == 0 ? 1 : 0; });
  const auto with = [&](auto policy) {
    return [&, policy] {
      thrust::reduce_by_key(policy, keys.begin(), keys.end(), values.begin(), run_keys.begin(),
                            sums.begin());
    };
  };
  compare(
      state, keys,
      [](auto& d) { benchmark::DoNotOptimize(yoke::reduce_by_key(d.pool, d.x, d.y).first.size()); },
      {{"thrust_seq", with(thrust::seq)},
       {"thrust_omp", with(thrust::omp::par)},
       {"thrust_tbb", with(thrust::tbb::par)}});
}

/// Half are kept, at random.
void cpu_copy_if(benchmark::State& state) {
  const std::vector<float> v = uniform<float>(1);
  std::vector<float> out(n + 1);
  const auto is_low = [](float value) { return value < 0.5F; };
  const auto branch_free = [&](std::size_t first, std::size_t last, std::size_t next) {
    for (const float value : std::span(v).subspan(first, last - first)) {
      out[next] = value;
      next += is_low(value) ? 1 : 0;
    }
  };
  const auto omp = [&] {
    int in_first_half = 0;
#pragma omp parallel for simd reduction(+ : in_first_half)
    for (std::size_t i = 0; i < n / 2; ++i)
      in_first_half += is_low(v[i]) ? 1 : 0;
#pragma omp parallel for
    for (std::size_t side = 0; side < 2;
         ++side) // The gap of one takes the first half's last write.
      branch_free(side * n / 2, (side + 1) * n / 2,
                  side * static_cast<std::size_t>(in_first_half + 1));
  };
  compare(state, v,
          [&](auto& d) { benchmark::DoNotOptimize(yoke::copy_if(d.pool, d.x, is_low).size()); },
          {{"branch_free", [&] { branch_free(0, n, 0); }},
           {"omp_branch_free", omp},
           {"thrust_tbb",
            [&] { thrust::copy_if(thrust::tbb::par, v.begin(), v.end(), out.begin(), is_low); }}});
}

void cpu_scan(benchmark::State& state) {
  const std::vector<float> v = uniform<float>(1);
  std::vector<float> out(n);
  const auto omp = [&] {
    float first_half = 0;
#pragma omp parallel for simd reduction(+ : first_half)
    for (std::size_t i = 0; i < n / 2; ++i)
      first_half += v[i];
#pragma omp parallel for
    for (std::size_t side = 0; side < 2; ++side)
      std::inclusive_scan(&v[side * n / 2], v.data() + (side + 1) * n / 2, &out[side * n / 2],
                          std::plus{}, side == 0 ? 0 : first_half);
  };
  compare(state, v, [](auto& d) { yoke::inclusive_scan(d.pool, d.x, d.y); },
          {{"omp", omp},
           {"serial", [&] { std::inclusive_scan(v.begin(), v.end(), out.begin()); }},
           {"thrust_tbb",
            [&] { thrust::inclusive_scan(thrust::tbb::par, v.begin(), v.end(), out.begin()); }}});
}

BENCHMARK(cpu_sort)->Iterations(1);
BENCHMARK(cpu_reduce)->Iterations(1);
BENCHMARK(cpu_histogram<int>)->Name("cpu_histogram_of_ints")->Iterations(1);
BENCHMARK(cpu_histogram<float>)->Name("cpu_histogram_of_floats")->Iterations(1);
BENCHMARK(cpu_histogram_of_values)->Iterations(1);
BENCHMARK(cpu_reduce_by_key)->Iterations(1);
BENCHMARK(cpu_copy_if)->Iterations(1);
BENCHMARK(cpu_scan)->Iterations(1);

} // namespace bench::cpu
