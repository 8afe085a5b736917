// yoke's own kernels on one card, each beside CUB. tests/hardware reports these too.
#include "harness.hpp"

#include <cub/device/device_histogram.cuh>

namespace bench {

template <class T>
struct scrambled_below {
  float limit;
  __host__ __device__ T operator()(std::size_t i) const {
    return static_cast<T>(scrambled{}(i)*limit);
  }
};

/// yoke's time on one card over CUB's, and on the rig also its instructions over CUB's.
template <class T>
void histogram_over_cub(benchmark::UserCounters& figures, stopwatch& time, const std::string& name,
                        int bins, int upper) {
  const std::size_t n = on_rig() ? 1 << 23 : 1 << 28;
  using level = std::conditional_t<std::is_integral_v<T>, int, T>;
  yoke::device_pool pool({.devices = "0"});
  yoke::sharded_vector<T> samples(pool, n);
  yoke::tabulate(pool, samples, scrambled_below<T>{static_cast<float>(upper)});

  std::vector<unsigned> counts(static_cast<std::size_t>(bins));
  const auto by_cub = [&](yoke::chunk& c, const T* in) {
    unsigned* const out = c.scratch<unsigned>(counts.size()).data();
    std::size_t bytes = 0;
    const auto call = [&](void* temp) {
      check(cub::DeviceHistogram::HistogramEven(temp, bytes, in, out, bins + 1, level{0},
                                                static_cast<level>(upper),
                                                static_cast<int>(c.size()), c.stream()));
    };
    call(nullptr);
    call(c.scratch<char>(bytes).data());
    c.download(counts.data(), out, counts.size());
  };
  const auto cost = [&](const std::function<void()>& call) {
    time(pool, call);
    const double before = on_rig() ? vrig_count(0, "instructions") : 0;
    const double seconds = time.median(on_rig() ? 1 : 21, call);
    return std::pair(seconds, on_rig() ? vrig_count(0, "instructions") - before : 0);
  };
  const auto ours = cost([&] {
    benchmark::DoNotOptimize(yoke::histogram_even(pool, samples, counts.size(), 0, upper));
  });
  const auto theirs = cost([&] {
    yoke::chunk_loop loop(pool, {"cub"});
    const auto source = loop.reads(samples);
    loop.run([&](yoke::chunk& c) { by_cub(c, source(c)); }, {.waits = true});
  });
  figures[name] = ours.first / theirs.first;
  if (on_rig()) figures[name + "_instructions"] = ours.second / theirs.second;
}

SCENARIO(kernel, histogram_over_cub) {
  histogram_over_cub<std::uint8_t>(figures, time, "bytes", 256, 256);
  histogram_over_cub<int>(figures, time, "ints", 200, 100'000);
  histogram_over_cub<int>(figures, time, "ints_in_4096_bins", 4096, 100'000);
  histogram_over_cub<float>(figures, time, "floats", 200, 1000);
}

template <class T>
void exact_sum_over_reduce(benchmark::UserCounters& figures, stopwatch& time,
                           const std::string& name) {
  yoke::device_pool pool({.devices = "0"});
  yoke::sharded_vector<T> x(pool, on_rig() ? 1 << 23 : 1 << 28);
  yoke::tabulate(pool, x, scrambled{});
  const auto warm = [&](const std::function<void()>& call) {
    call();
    return time.median(on_rig() ? 1 : 21, call);
  };
  figures[name] = warm([&] { benchmark::DoNotOptimize(yoke::reproducible_sum(pool, x)); }) /
                  warm([&] { benchmark::DoNotOptimize(yoke::reduce(pool, x)); });
}

SCENARIO(kernel, exact_sum_over_reduce) {
  exact_sum_over_reduce<float>(figures, time, "exact_floats");
  exact_sum_over_reduce<double>(figures, time, "exact_doubles");
}

} // namespace bench
