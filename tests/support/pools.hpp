// The pools and partitions that tests for every backend run on.
#pragma once

#include "checks.hpp"

#include <yoke/yoke.hpp>

#include <algorithm>
#include <numeric>
#include <string>
#include <vector>

namespace test {

/// `n` devices: distinct GPUs as far as there are any, with every second a CPU in a mixed program.
inline std::string device_list(std::size_t n) {
  const auto gpus = static_cast<std::size_t>(
      std::ranges::count(yoke::list_devices(), yoke::device_kind::gpu, &yoke::device_info::kind));
  std::string list;
  for (std::size_t i = 0; i < n; ++i) {
    const bool is_cpu = gpus == 0 || (yoke::detail::has_cpu && i % 2 == 1);
    list += (is_cpu ? "cpu:" + std::to_string(1 + i % 2) : std::to_string(i % gpus)) + ",";
  }
  return list;
}

inline yoke::pool_options options(std::size_t devices, std::size_t memory_limit = 8 * mib) {
  return {.devices = device_list(devices), .memory_limit = memory_limit};
}

/// Nothing, one element, 1000 against 1, and random cuts with empty shards.
inline std::vector<yoke::partition> hard_partitions(std::size_t devices, dice& random) {
  std::vector<counts> all(5, counts(devices));
  all[1][random.below(devices)] = 1;
  all[2].back() = 1;
  all[2].front() = 1000;
  for (std::size_t d = 0; d < devices; ++d) {
    all[3][d] = random.below(4);
    all[4][d] = random.below(4) == 0 ? 0 : random.below(6000);
  }
  return {all.begin(), all.end()};
}

/// Calls `check(pool, partition, dice)` on pools of 1 to 5 devices.
template <class Check>
void on_hard_partitions(Check check) {
  dice random(2026);
  for (std::size_t devices = 1; devices <= 5; ++devices) {
    yoke::device_pool pool(options(devices));
    for (const yoke::partition& cut : hard_partitions(devices, random)) {
      CAPTURE(cut);
      check(pool, cut, random);
    }
  }
}

/// x -> a x + b. Composing these is associative and does not commute.
struct affine {
  std::uint32_t a, b;
  friend bool operator==(const affine& x, const affine& y) { return x.a == y.a && x.b == y.b; }
};

struct compose {
  __host__ __device__ affine operator()(affine f, affine g) const {
    return {f.a * g.a, f.b * g.a + g.b};
  }
};

inline std::vector<affine> affines(std::size_t n, dice& random) {
  std::vector<affine> all(n);
  for (affine& f : all)
    f = {static_cast<std::uint32_t>(random.bits() | 1), static_cast<std::uint32_t>(random.bits())};
  return all;
}

struct is_odd {
  template <class T>
  __host__ __device__ bool operator()(T v) const {
    return v % 2 != 0;
  }
};

struct twice {
  __host__ __device__ int operator()(int v) const { return 2 * v; }
};

template <class T>
T sum_of(const std::vector<T>& values) {
  return std::accumulate(values.begin(), values.end(), T{});
}

/// Fills each copy with values of its own.
template <class T>
void assign_copies(yoke::pool_base& pool, yoke::replicated<T>& g,
                   const std::vector<std::vector<T>>& copies) {
  pool.each_device([&](yoke::shard& s) {
    const auto from = s.upload(copies[s.device()]);
    yoke::detail::context_of(s).copy(g.on(s).data(), from.data(), from.size_bytes());
  });
}

/// Element by element, in order, leaving out the devices with no items in `used`.
template <class T, class Op>
std::vector<T> combined(const std::vector<std::vector<T>>& copies, Op op, const counts& used = {}) {
  std::optional<std::vector<T>> all;
  for (std::size_t d = 0; d < copies.size(); ++d) {
    if (!used.empty() && used[d] == 0) continue;
    if (all) std::transform(all->begin(), all->end(), copies[d].begin(), all->begin(), op);
    if (!all) all = copies[d];
  }
  return all.value_or(std::vector<T>{});
}

} // namespace test
