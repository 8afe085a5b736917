// A stable merge sort for a CPU device.
//
// Thrust's and the standard library's take their temporary memory from malloc, which is outside the
// budget and is not aligned for types such as __m256d. This one uses the memory that it is given.
#pragma once

#include <yoke/detail/device/cpu_for.hpp>
#include <yoke/plan/partition.hpp>

#include <thrust/execution_policy.h>
#include <thrust/merge.h>

#include <algorithm>
#include <array>
#include <cstddef>

#if YOKE_HAS_CPU
namespace yoke::detail {
inline namespace YOKE_ABI {

/// Sorts `keys[0]` by way of the spare `keys[1]`. The values follow their keys if `HasValues`.
/// Returns which of the two holds the result.
template <bool HasValues, class K, class V, class Less>
std::size_t sort_on_cpu(std::array<K*, 2> keys, std::array<V*, 2> values, std::size_t n,
                        Less less) {
  const auto merge_pair = [=](std::size_t from, std::size_t begin, std::size_t run) {
    const std::size_t middle = std::min(begin + run, n), end = std::min(middle + run, n);
    const K* const k = keys[from];
    if constexpr (HasValues) {
      thrust::merge_by_key(thrust::seq, k + begin, k + middle, k + middle, k + end,
                           values[from] + begin, values[from] + middle, keys[from ^ 1] + begin,
                           values[from ^ 1] + begin, less);
    } else {
      std::merge(k + begin, k + middle, k + middle, k + end, keys[from ^ 1] + begin, less);
    }
  };
  constexpr std::size_t block = 1 << 12; // An even number of rounds, all in the cache.
  cpu_for(ceil_div(n, block), [=](std::size_t b) {
    for (std::size_t run = 1, from = 0; run < block; run *= 2, from ^= 1)
      for (std::size_t at = b * block; at < std::min(n, (b + 1) * block); at += 2 * run)
        merge_pair(from, at, run);
  });
  std::size_t current = 0;
  for (std::size_t run = block; run < n; run *= 2, current ^= 1)
    cpu_for(ceil_div(n, 2 * run),
            [=](std::size_t pair) { merge_pair(current, pair * 2 * run, run); });
  return current;
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
