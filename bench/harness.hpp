// What the GPU benchmarks share: sizes, clocks, and the same work written by hand.
#pragma once

#include "../tests/vrig/vrig.h"

#include <yoke/yoke.hpp>

#include <benchmark/benchmark.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

namespace bench {

inline bool on_rig() { return vrig_set != nullptr; }

/// The items that a job of about `seconds` has, at `rate(device)` items a second, up to 2^28.
template <class Rate>
std::size_t large(Rate rate, double seconds = 0.02) {
  double sum = 0;
  for (const yoke::device_info& d : yoke::list_devices())
    sum += rate(d);
  return static_cast<std::size_t>(std::min(sum * seconds, 0x1p28));
}

inline std::string size_text(std::size_t bytes) {
  return bytes >= 1 << 20 ? std::to_string(bytes >> 20) + "M" : std::to_string(bytes >> 10) + "K";
}

/// Evenly spread over [0, 1), in no order.
struct scrambled {
  __host__ __device__ float operator()(std::size_t i) const {
    auto z = static_cast<std::uint32_t>(i) * 0x9e3779b9U;
    z = (z ^ z >> 15) * 0x85ebca6bU;
    return static_cast<float>((z ^ z >> 13) >> 8) * 0x1p-24F;
  }
};

/// Times things, and notes how far a paced rig fell behind its model meanwhile.
class stopwatch {
public:
  explicit stopwatch(benchmark::State& state) : state_(state) {}
  stopwatch(const stopwatch&) = delete;
  stopwatch& operator=(const stopwatch&) = delete;
  ~stopwatch() {
    if (on_rig())
      state_.counters["overrun"] =
          overrun_ / total_ / static_cast<double>(yoke::list_devices().size());
  }

  double operator()(const std::function<void()>& work) {
    const double behind = on_rig() ? vrig_count(-1, "overrun_seconds") : 0;
    const auto start = std::chrono::steady_clock::now();
    work();
    const double seconds =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    total_ += seconds;
    overrun_ += on_rig() ? vrig_count(-1, "overrun_seconds") - behind : 0;
    return seconds;
  }

  /// Until the pool is idle.
  double operator()(yoke::pool_base& pool, const std::function<void()>& work) {
    return (*this)([&] {
      work();
      pool.wait();
    });
  }

  /// `before` precedes each run, and is not timed.
  double median(
      int times, const std::function<void()>& work, const std::function<void()>& before = [] {}) {
    std::vector<double> all;
    for (int i = 0; i < times; ++i) {
      before();
      all.push_back((*this)(work));
    }
    std::ranges::sort(all);
    return all[all.size() / 2];
  }

private:
  benchmark::State& state_;
  double total_ = 1e-9, overrun_ = 0;
};

inline void check(cudaError_t code) {
  if (code != cudaSuccess) throw std::runtime_error(cudaGetErrorString(code));
}

/// One GPU, as a program without yoke would drive it.
struct card {
  int ordinal;
  cudaStream_t stream{}, copies{};
  cudaEvent_t event{};
  float *in = nullptr, *out = nullptr, *result = nullptr;
  void* temp = nullptr;
  std::size_t temp_bytes;

  card(int device, std::size_t items) : ordinal(device), temp_bytes(items * 5 + (8 << 20)) {
    check(cudaSetDevice(ordinal));
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    check(cudaStreamCreateWithFlags(&copies, cudaStreamNonBlocking));
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    check(cudaMalloc(&in, (items + 1) * sizeof(float)));
    check(cudaMalloc(&out, (items + 1) * sizeof(float)));
    check(cudaMalloc(&result, 4096));
    check(cudaMalloc(&temp, temp_bytes));
  }
  card(const card&) = delete;
  card& operator=(const card&) = delete;
  ~card() {
    cudaSetDevice(ordinal);
    cudaDeviceSynchronize();
    for (void* block : std::initializer_list<void*>{in, out, result, temp})
      cudaFree(block);
    cudaEventDestroy(event);
    cudaStreamDestroy(stream);
    cudaStreamDestroy(copies);
    cudaSetDevice(0);
  }
};

/// Enqueues `n` items of some work on a card, which is current.
using kernel = std::function<void(card&, std::size_t n)>;

/// Every GPU, driven by one loop over cudaSetDevice.
class by_hand {
public:
  std::deque<card> cards;

  /// Each card has room for `items`, and its input is filled by `fill`.
  by_hand(stopwatch& time, std::size_t items, const kernel& fill = {}) : time_(time) {
    for (const yoke::device_info& d : yoke::list_devices()) {
      card& c = cards.emplace_back(d.ordinal, items);
      fill ? fill(c, items) : check(cudaMemsetAsync(c.in, 0, items * sizeof(float), c.stream));
    }
    wait();
    check(cudaSetDevice(0));
  }

  void each(const std::function<void(card&)>& work) {
    for (card& c : cards) {
      check(cudaSetDevice(c.ordinal));
      work(c);
    }
  }

  void wait() {
    for (const card& c : cards)
      check(cudaStreamSynchronize(c.stream));
  }

  /// The seconds that `n` items take, split by `weights`.
  double run(const kernel& work, std::size_t n, const std::vector<double>& weights) {
    const double sum = std::reduce(weights.begin(), weights.end());
    return time_([&] {
      for (card& c : cards) {
        if (weights[c.ordinal] == 0) continue;
        check(cudaSetDevice(c.ordinal));
        work(c, static_cast<std::size_t>(static_cast<double>(n) * weights[c.ordinal] / sum));
      }
      for (const card& c : cards)
        if (weights[c.ordinal] > 0) check(cudaStreamSynchronize(c.stream));
    });
  }

  /// Items a second of each card alone. A short trial tells what its share of `n` would be, and it
  /// is then timed on that share.
  std::vector<double> solo_rates(const kernel& work, std::size_t n) {
    std::vector<double> rates(cards.size(), 1.0);
    for (const std::size_t items : {n / 64, n / 16, n}) {
      const std::vector<double> guess = rates;
      for (std::size_t i = 0; i < cards.size(); ++i) {
        std::vector<double> only(cards.size());
        only[i] = 1;
        const auto share = static_cast<std::size_t>(static_cast<double>(items) * guess[i] /
                                                    std::reduce(guess.begin(), guess.end()));
        const double seconds = run(work, share, only);
        if (items > n / 64)
          rates[i] = static_cast<double>(share) / seconds; // The first loads the kernels.
      }
    }
    return rates;
  }

  double ideal(const kernel& work, std::size_t n) { return ideal(solo_rates(work, n), n); }
  static double ideal(const std::vector<double>& rates, std::size_t n) {
    return static_cast<double>(n) / std::reduce(rates.begin(), rates.end());
  }

private:
  stopwatch& time_;
};

/// A chain of multiply-adds. Its length depends on where the item lies, as `shape` says.
struct arithmetic {
  enum class cost : std::uint8_t { even, rising, falling, hot };

  cost shape = cost::even;
  std::size_t items = 1;

  __host__ __device__ float operator()(std::size_t i) const {
    const float place = static_cast<float>(i) / static_cast<float>(items),
                far = shape == cost::falling ? 1 - place : place;
    int rounds = 16;
    if (shape == cost::rising || shape == cost::falling)
      rounds = 1 + static_cast<int>(48 * far * far);
    if (shape == cost::hot) rounds = place > 0.6F && place < 0.7F ? 128 : 4;
    float x = place;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int round = 0; round < rounds; ++round)
      for (int k = 0; k < 32; ++k)
        x = x * 0.999F + 0.25F;
    return x;
  }
};

inline double arithmetic_rate(const yoke::device_info& d) { return d.flops / 2 / 600; }

inline kernel arithmetic_by_hand(arithmetic::cost shape) {
  return [shape](card& c, std::size_t n) {
    check(cub::DeviceReduce::TransformReduce(
        c.temp, c.temp_bytes, thrust::counting_iterator<std::size_t>(0), c.result,
        static_cast<int>(n), cuda::std::plus<>{}, arithmetic{shape, n}, 0.0F, c.stream));
  };
}

inline void sum_by_hand(card& c, std::size_t n) {
  check(
      cub::DeviceReduce::Sum(c.temp, c.temp_bytes, c.in, c.result, static_cast<int>(n), c.stream));
}

/// Registers a scenario, which times itself and reports through counters.
inline int scenario(const char* name, void (*body)(benchmark::UserCounters&, stopwatch&)) {
  benchmark::RegisterBenchmark(name,
                               [body](benchmark::State& state) {
                                 stopwatch time(state);
                                 for (auto _ : state)
                                   body(state.counters, time);
                               })
      ->Iterations(1)
      ->Unit(benchmark::kSecond);
  return 0;
}

#define SCENARIO(group, name)                                                                      \
  void name(benchmark::UserCounters& figures, stopwatch& time);                                    \
  const int name##_is_registered = scenario(#group "/" #name, name);                               \
  void name(benchmark::UserCounters& figures, stopwatch& time)

} // namespace bench
