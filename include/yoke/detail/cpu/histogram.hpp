#pragma once

#include <yoke/detail/math/atomic_add.hpp>
#include <yoke/detail/math/binning.hpp>
#include <yoke/detail/range/backends.hpp>

#include <algorithm>
#include <vector>

#if YOKE_HAS_CPU
namespace yoke::detail {
inline namespace YOKE_ABI {

template <class Bins>
void count_bins(on_cpu /*on*/, std::size_t n, Bins samples, std::size_t bins,
                std::uint64_t* totals) {
  if (bins > 1 << 16) // So many bins rarely collide.
    return cpu_for(n, [=](std::size_t i) {
      if (const std::uint32_t bin = item(samples, i); bin != no_bin) atomic_add(totals + bin, 1);
    });
  const std::size_t block = std::max(ceil_div(n, 256), 4 * bins);
  cpu_for(ceil_div(n, block), [=](std::size_t b) {
    std::vector<std::uint32_t> counts(bins);
    for (std::size_t i = b * block; i < std::min(n, (b + 1) * block); ++i)
      if (const std::uint32_t bin = item(samples, i); bin != no_bin) ++counts[bin];
    for (std::size_t k = 0; k < bins; ++k)
      atomic_add(totals + k, counts[k]);
  });
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
