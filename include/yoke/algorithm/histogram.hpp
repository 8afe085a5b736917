#pragma once

#include <yoke/algorithm/detail/atomic_add.hpp>
#include <yoke/algorithm/detail/reduce_chunk.hpp>

#if YOKE_GPU_KERNELS
#include <cub/device/device_histogram.cuh>
#endif

#include <cmath>
#include <cstdint>
#include <vector>

namespace yoke::detail::inline YOKE_ABI {

inline constexpr std::size_t most_bins = std::size_t{1} << 24;

/// A sample's bin, or -1. Every backend bins by this, so that all agree at the edges.
/// The result is a float, which is exact here, because CUB would divide an integer again.
template <class Level>
struct bin_of {
  Level lower, upper;
  std::conditional_t<std::is_integral_v<Level>, double, Level> scale;
  std::uint32_t bins;

  template <class T>
  __host__ __device__ float operator()(T sample) const {
    const auto x = static_cast<Level>(sample);
    if (!(x >= lower && x < upper)) return -1;
    if constexpr (std::is_integral_v<Level>) { // The quotient by `scale` is off by one at most.
      const std::uint64_t offset =
          static_cast<std::uint64_t>(x) - static_cast<std::uint64_t>(lower);
      const std::uint64_t range =
          static_cast<std::uint64_t>(upper) - static_cast<std::uint64_t>(lower);
      const auto guess = static_cast<std::uint32_t>(static_cast<double>(offset) * scale);
      const auto rest =
          static_cast<std::int64_t>(offset * bins - range * guess); // Exact, though both wrap.
      return static_cast<float>(rest < 0 ? guess - 1
                                         : guess + (static_cast<std::uint64_t>(rest) >= range));
    } else {
      const auto bin = static_cast<std::uint32_t>((x - lower) * scale);
      return static_cast<float>(bin < bins ? bin : bins - 1);
    }
  }
};

template <class Bins>
struct count_sample {
  Bins bins;
  std::uint64_t* totals;
  __host__ __device__ void operator()(std::size_t i) const {
    const float bin = bins[static_cast<std::ptrdiff_t>(i)];
    if (bin >= 0) atomic_add(totals + static_cast<std::uint32_t>(bin), 1);
  }
};

struct add_counts {
  const std::uint32_t* counts;
  std::uint64_t* totals;
  __host__ __device__ void operator()(std::size_t b) const { totals[b] += counts[b]; }
};

/// Adds a chunk to the device's totals. Few bins are counted privately first; many rarely collide.
template <class Bins>
void histogram_chunk(chunk& c, Bins samples, std::size_t bins, std::uint64_t* totals) {
#if YOKE_GPU_KERNELS
  if (c.d.is_gpu() && bins <= 256) {
    std::uint32_t* const counts = c.s.scratch<std::uint32_t>(bins).data();
    cub_call(c.s, [&](void* storage, std::size_t& bytes) {
      return cub::DeviceHistogram::HistogramEven(
          storage, bytes, samples, counts, static_cast<int>(bins) + 1, 0.0F,
          static_cast<float>(bins), static_cast<int>(c.size), c.s.stream());
    });
    return launch(c.d, bins, add_counts{counts, totals});
  }
#endif
#if YOKE_HAS_CPU
  if (!c.d.is_gpu() && bins <= 1 << 16) {
    const std::size_t block = std::max(ceil_div(c.size, 256), 4 * bins), n = c.size;
    return cpu_for(ceil_div(n, block), [=](std::size_t b) {
      std::vector<std::uint32_t> counts(bins);
      for (std::size_t i = b * block; i < std::min(n, (b + 1) * block); ++i)
        if (const float bin = samples[static_cast<std::ptrdiff_t>(i)]; bin >= 0)
          ++counts[static_cast<std::size_t>(bin)];
      for (std::size_t k = 0; k < bins; ++k)
        atomic_add(totals + k, counts[k]);
    });
  }
#endif
  launch(c.d, c.size, count_sample<Bins>{samples, totals});
}

} // namespace yoke::detail::inline YOKE_ABI

namespace yoke::inline YOKE_ABI {

/// Counts the elements in each of `bins` equal parts of [lower, upper). Others, and NaN, are left
/// out. `bins` is at most 2^24, and is one less than CUB's number of levels.
template <detail::input_range In, class Lower, class Upper>
  requires std::is_arithmetic_v<detail::value_t<In>> && std::is_arithmetic_v<Lower> &&
           std::is_arithmetic_v<Upper>
[[nodiscard]] std::vector<std::uint64_t>
histogram_even(pool_base& pool, const In& in, std::size_t bins, Lower lower, Upper upper) {
  using namespace detail;
  using common = std::common_type_t<value_t<In>, Lower, Upper>;
  using level =
      std::conditional_t<std::is_integral_v<common> && sizeof(common) < 8, std::int64_t, common>;
  bin_of<level> binner{static_cast<level>(lower), static_cast<level>(upper), 0,
                       static_cast<std::uint32_t>(bins)};
  using real = decltype(binner.scale);
  if constexpr (std::is_integral_v<level>) {
    binner.scale =
        static_cast<real>(bins) / static_cast<real>(static_cast<std::uint64_t>(binner.upper) -
                                                    static_cast<std::uint64_t>(binner.lower));
  } else {
    binner.scale = static_cast<real>(bins) / (binner.upper - binner.lower);
  }
  const bool is_too_wide =
      std::is_integral_v<level> && static_cast<double>(upper) - static_cast<double>(lower) > 0x1p62;
  if (is_too_wide || bins == 0 || bins > most_bins || !(binner.lower < binner.upper) ||
      !std::isnormal(binner.scale))
    throw invalid_argument(text({"histogram_even was given ", bins, " bins from ",
                                 static_cast<double>(lower), " to ", static_cast<double>(upper),
                                 ". It needs 1 to 2^24 bins, and lower below upper by a finite "
                                 "amount in the samples' type: for integers, at most 2^62."}));
  auto source = reading(in);
  sweep items(pool, model_name<void(value_t<In>, level)>("histogram_even"), {&source});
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
    histogram_chunk(c, mapped<float>(source.at(c), binner), bins, totals_on(c.d));
  });
  std::vector<std::uint64_t> counts(bins);
  for (const std::vector<std::uint64_t>& some : fetched)
    std::ranges::transform(some, counts, counts.begin(), std::plus{});
  return counts;
}

} // namespace yoke::inline YOKE_ABI
