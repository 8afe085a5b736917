#pragma once

#include <yoke/detail/cuda/cub_call.hpp>
#include <yoke/detail/math/atomic_add.hpp>
#include <yoke/detail/math/binning.hpp>

#if YOKE_GPU_KERNELS
namespace yoke::detail {
inline namespace YOKE_ABI {

inline constexpr std::uint32_t histogram_threads = 256;

/// Each block counts `tile` samples, and if `IsPrivate` does so in shared memory first. CUB's
/// histogram has private bins only up to 256, and would round the edges in its own way.
template <bool IsPrivate, class Bins>
__global__ void __launch_bounds__(histogram_threads)
    histogram_kernel(Bins samples, std::uint32_t n, std::uint32_t tile, std::uint32_t bins,
                     std::uint64_t* totals) {
  extern __shared__ std::uint32_t yoke_bin_counts[]; // NOLINT(*-avoid-c-arrays)
  for (std::uint32_t b = threadIdx.x; IsPrivate && b < bins; b += histogram_threads)
    yoke_bin_counts[b] = 0;
  __syncthreads();
  const std::uint32_t first = blockIdx.x * tile, end = first + tile < n ? first + tile : n;
#pragma unroll 4
  for (std::uint32_t i = first + threadIdx.x; i < end; i += histogram_threads) {
    const std::uint32_t bin = item(samples, i);
    if (bin == no_bin) continue;
    IsPrivate ? static_cast<void>(atomicAdd(&yoke_bin_counts[bin], 1U))
              : atomic_add(totals + bin, 1);
  }
  __syncthreads();
  for (std::uint32_t b = threadIdx.x; IsPrivate && b < bins; b += histogram_threads)
    if (yoke_bin_counts[b] != 0) atomic_add(totals + b, yoke_bin_counts[b]);
}

template <class Bins>
void count_bins(on_gpu on, std::size_t n, Bins samples, std::size_t bins, std::uint64_t* totals) {
  const std::size_t private_bins = bins <= 8192 ? bins : 0; // More than that rarely collide.
  const std::size_t tile =
      ceil_div(std::max({n / 4096, 8 * private_bins, std::size_t{8192}}), 256) * 256;
  const auto kernel =
      private_bins > 0 ? histogram_kernel<true, Bins> : histogram_kernel<false, Bins>;
  kernel<<<chunk_count(ceil_div(n, tile)), histogram_threads, private_bins * sizeof(std::uint32_t),
           on.s.stream()>>>(samples, chunk_count(n), chunk_count(tile), chunk_count(bins), totals);
  check_cub(on, cudaGetLastError());
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
