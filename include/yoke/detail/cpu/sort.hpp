// A stable merge sort for a CPU device.
//
// Thrust's and the standard library's take their temporary memory from malloc, which is outside the
// budget and is not aligned for types such as __m256d. This one uses the spare that it is given.
#pragma once

#include <yoke/detail/range/backends.hpp>

#include <algorithm>
#include <cstddef>

#if YOKE_HAS_CPU
#include <thrust/execution_policy.h>
#include <thrust/merge.h>

namespace yoke::detail {
inline namespace YOKE_ABI {

template <class K, class V, class Less>
std::size_t sort_workspace_bytes(on_cpu /*on*/, sort_buffers<K, V>& b, Less /*less*/) {
  return b.spare_bytes();
}

template <class K, class V, class Less>
void sort_items(on_cpu /*on*/, sort_buffers<K, V>& b, std::byte* /*workspace*/,
                std::size_t /*bytes*/, Less less) {
  const std::size_t n = b.count;
  const auto merge_pair = [&b, n, less](std::size_t from, std::size_t begin, std::size_t run) {
    const std::size_t middle = std::min(begin + run, n), end = std::min(middle + run, n);
    const K* const k = b.keys[from];
    if constexpr (sort_buffers<K, V>::has_values) {
      thrust::merge_by_key(thrust::seq, k + begin, k + middle, k + middle, k + end,
                           b.values[from] + begin, b.values[from] + middle,
                           b.keys[from ^ 1] + begin, b.values[from ^ 1] + begin, less);
    } else {
      std::merge(k + begin, k + middle, k + middle, k + end, b.keys[from ^ 1] + begin, less);
    }
  };
  constexpr std::size_t block = 1 << 12; // An even number of rounds, all in the cache.
  cpu_for(ceil_div(n, block), [=](std::size_t i) {
    for (std::size_t run = 1, from = 0; run < block; run *= 2, from ^= 1)
      for (std::size_t at = i * block; at < std::min(n, (i + 1) * block); at += 2 * run)
        merge_pair(from, at, run);
  });
  for (std::size_t run = block; run < n; run *= 2, b.current ^= 1)
    cpu_for(ceil_div(n, 2 * run),
            [=, from = b.current](std::size_t pair) { merge_pair(from, pair * 2 * run, run); });
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
