// CUB partitions into three parts at most, and its radix sort cannot write to several buffers.
#pragma once

#include <yoke/detail/cuda/cub_call.hpp>

#include <algorithm>

#if YOKE_GPU_KERNELS
namespace yoke::detail::inline YOKE_ABI {

inline constexpr unsigned rank_warps = 8; ///< In a block. Each warp takes one segment.

/// That many warps fill the largest cards.
inline std::size_t bin_segments(on_gpu /*on*/, std::size_t n) {
  return std::min<std::size_t>(ceil_div(n, 128), 4096);
}

template <class BinAt, class Visit>
__global__ void __launch_bounds__(32 * rank_warps)
    rank_by_bin_kernel(std::size_t n, std::size_t segment_items, BinAt bin_at, bin_table table,
                       Visit visit) {
  const std::size_t segment = std::size_t{blockIdx.x} * rank_warps + threadIdx.x / 32;
  if (segment >= table.segments) return;
  const unsigned lane = threadIdx.x % 32, none = ~0U;
  std::size_t* const counters = table.counters + segment;
  for (std::size_t bin = lane; bin < table.bins && table.clears; bin += 32)
    counters[bin * table.segments] = 0;
  const std::size_t end = (segment + 1) * segment_items < n ? (segment + 1) * segment_items : n;
  for (std::size_t i = segment * segment_items + lane; i - lane < end; i += 32) {
    const unsigned bin = i < end ? static_cast<unsigned>(bin_at(i)) : none;
    unsigned alike = 0; // The lanes of this bin. Pascal has no instruction that finds them.
    for (unsigned left = ~0U; left != 0;) {
      const bool is_same = bin == __shfl_sync(~0U, bin, __ffs(static_cast<int>(left)) - 1);
      const unsigned found = __ballot_sync(~0U, is_same);
      alike = is_same ? found : alike;
      left &= ~found;
    }
    const auto rank = static_cast<unsigned>(__popc(alike & ((1U << lane) - 1)));
    std::size_t first = 0;
    __syncwarp(); // Another lane may have written the counter last.
    if (rank == 0 && bin != none) {
      first = counters[bin * table.segments];
      counters[bin * table.segments] = first + static_cast<unsigned>(__popc(alike));
    }
    first = __shfl_sync(~0U, first, __ffs(static_cast<int>(alike)) - 1);
    if (bin != none) visit(i, bin, first + rank);
  }
}

template <class BinAt, class Visit>
void rank_by_bin(on_gpu on, std::size_t n, BinAt bin_at, bin_table table, Visit visit) {
  rank_by_bin_kernel<<<static_cast<unsigned>(ceil_div(table.segments, rank_warps)), 32 * rank_warps,
                       0, on.s.stream()>>>(n, ceil_div(n, 32 * table.segments) * 32, bin_at, table,
                                           visit);
}

} // namespace yoke::detail::inline YOKE_ABI
#endif
