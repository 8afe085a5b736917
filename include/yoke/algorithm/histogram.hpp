#pragma once

#include <yoke/algorithm/detail/atomic_add.hpp>
#include <yoke/algorithm/detail/binning.hpp>
#include <yoke/algorithm/detail/reduce_chunk.hpp>

#include <cstdint>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

template <class Bins>
struct count_sample {
  Bins bins;
  std::uint64_t* totals;
  __host__ __device__ void operator()(std::size_t i) const {
    const std::uint32_t bin = bins[static_cast<std::ptrdiff_t>(i)];
    if (bin != no_bin) atomic_add(totals + bin, 1);
  }
};

#if YOKE_GPU_KERNELS
inline constexpr std::uint32_t histogram_threads = 256;

/// Each block counts `tile` samples in shared memory, and adds its counts to the totals. CUB's
/// histogram does so only up to 256 bins, and would round the edges in its own way.
template <class Bins>
__global__ void __launch_bounds__(histogram_threads)
    histogram_kernel(Bins samples, std::uint32_t n, std::uint32_t tile, std::uint32_t bins,
                     std::uint64_t* totals) {
  extern __shared__ std::uint32_t yoke_bin_counts[]; // NOLINT(*-avoid-c-arrays)
  for (std::uint32_t b = threadIdx.x; b < bins; b += histogram_threads)
    yoke_bin_counts[b] = 0;
  __syncthreads();
  const std::uint32_t first = blockIdx.x * tile, end = first + tile < n ? first + tile : n;
#pragma unroll 4
  for (std::uint32_t i = first + threadIdx.x; i < end; i += histogram_threads)
    if (const std::uint32_t bin = samples[i]; bin != no_bin) atomicAdd(&yoke_bin_counts[bin], 1U);
  __syncthreads();
  for (std::uint32_t b = threadIdx.x; b < bins; b += histogram_threads)
    if (yoke_bin_counts[b] != 0) atomic_add(totals + b, yoke_bin_counts[b]);
}
#endif

/// Adds a chunk to the device's totals. Few bins are counted privately first; many rarely collide.
template <class Bins>
void histogram_chunk(chunk& c, Bins samples, std::size_t bins, std::uint64_t* totals) {
#if YOKE_GPU_KERNELS
  if (c.d.is_gpu() && bins <= 8192) {
    const std::size_t tile =
        ceil_div(std::max({c.size / 4096, 8 * bins, std::size_t{8192}}), 256) * 256;
    histogram_kernel<<<chunk_count(ceil_div(c.size, tile)), histogram_threads,
                       bins * sizeof(std::uint32_t), c.s.stream()>>>(
        samples, chunk_count(c.size), chunk_count(tile), chunk_count(bins), totals);
    return c.d.api.check_launches();
  }
#endif
#if YOKE_HAS_CPU
  if (!c.d.is_gpu() && bins <= 1 << 16) {
    const std::size_t block = std::max(ceil_div(c.size, 256), 4 * bins), n = c.size;
    return cpu_for(ceil_div(n, block), [=](std::size_t b) {
      std::vector<std::uint32_t> counts(bins);
      for (std::size_t i = b * block; i < std::min(n, (b + 1) * block); ++i)
        if (const std::uint32_t bin = samples[static_cast<std::ptrdiff_t>(i)]; bin != no_bin)
          ++counts[bin];
      for (std::size_t k = 0; k < bins; ++k)
        atomic_add(totals + k, counts[k]);
    });
  }
#endif
  launch(c.d, c.size, count_sample<Bins>{samples, totals});
}

template <class T>
concept sample_type = std::is_arithmetic_v<T> || is_half<T>;

} // namespace YOKE_ABI
} // namespace yoke::detail

namespace yoke {
inline namespace YOKE_ABI {

/// Counts the elements in each of `bins` equal parts of [lower, upper). Others, and NaN, are left
/// out. `bins` is at most 2^24, and is one less than CUB's number of levels.
template <detail::input_range In, detail::sample_type Lower, detail::sample_type Upper>
  requires detail::sample_type<detail::value_t<In>>
[[nodiscard]] std::vector<std::uint64_t>
histogram_even(pool_base& pool, const In& in, std::size_t bins, Lower lower, Upper upper) {
  using namespace detail;
  const auto binner = make_bins<value_t<In>>(bins, lower, upper);
  auto source = reading(in);
  sweep items(pool, work_key::of<void(value_t<In>, decltype(binner))>("histogram_even"), {&source});
  std::vector<buffer> totals(pool.size());
  std::vector<std::vector<std::uint64_t>> fetched(pool.size());
  const auto totals_on = [&](const device& d) {
    return reinterpret_cast<std::uint64_t*>(totals[d.index].get());
  };
  items.waits = true;
  items.finish = [&](device& d) {
    fetched[d.index].resize(bins);
    fetch(d, fetched[d.index].data(), totals_on(d), bins);
  };
  items.run([&](chunk& c) {
    if (std::size_t slack = 0; !totals[c.d.index]) {
      totals[c.d.index] = c.d.mem.scratch(bins * sizeof(std::uint64_t), slack);
      c.d.main.fill(totals_on(c.d), std::byte{0}, bins * sizeof(std::uint64_t));
    }
    histogram_chunk(c, mapped<std::uint32_t>(source.at(c), binner), bins, totals_on(c.d));
  });
  std::vector<std::uint64_t> counts(bins);
  for (const std::vector<std::uint64_t>& some : fetched)
    std::ranges::transform(some, counts, counts.begin(), std::plus{});
  return counts;
}

} // namespace YOKE_ABI
} // namespace yoke
