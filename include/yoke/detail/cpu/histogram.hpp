#pragma once

#include <yoke/detail/device/atomics.hpp>
#include <yoke/detail/math/binning.hpp>
#include <yoke/detail/range/backends.hpp>

#include <algorithm>
#include <array>
#include <vector>

#if YOKE_HAS_CPU
namespace yoke::detail {
inline namespace YOKE_ABI {

/// Calls `add(bin)` for each of samples [first, last) that has one. Real numbers' bins are guessed
/// a batch at a time, in a loop that has no branch and so is vectorised.
template <class In, class BinOf, class Add>
void for_each_bin(In in, std::size_t first, std::size_t last, BinOf bin_of, Add add) {
  constexpr std::size_t batch = 64;
  if constexpr (requires { bin_of.guess(iter_value<In>{}); })
    for (; first + batch <= last; first += batch) {
      std::array<iter_value<In>, batch> copies;
      const iter_value<In>* samples = copies.data();
      if constexpr (std::is_pointer_v<In>) {
        samples = in + first;
      } else {
        std::copy_n(in + static_cast<std::ptrdiff_t>(first), batch, copies.begin());
      }
      std::array<std::uint32_t, batch> guesses;
      for (std::size_t i = 0; i < batch; ++i)
        guesses[i] = bin_of.guess(samples[i]);
      for (std::size_t i = 0; i < batch; ++i)
        if (guesses[i] != no_bin) [[likely]] {
          add(guesses[i]);
        } else if (const std::uint32_t bin = bin_of(samples[i]); bin != no_bin) {
          add(bin);
        }
    }
  for (; first < last; ++first)
    if (const std::uint32_t bin = bin_of(static_cast<iter_value<In>>(item(in, first)));
        bin != no_bin)
      add(bin);
}

template <class In, class BinOf>
void count_bins(on_cpu on, std::size_t n, In in, BinOf bin_of, std::size_t bins,
                std::uint64_t* totals) {
  using T = iter_value<In>;
  cpu_for_blocks(n, on.blocks(n), [=](std::size_t /*block*/, std::size_t first, std::size_t last) {
    if constexpr (sizeof(T) == 1) { // Bytes are counted by value, and binned afterwards.
      std::array<std::uint32_t, 256> counts{};
      for (std::size_t i = first; i < last; ++i)
        ++counts[static_cast<std::uint8_t>(item(in, i))];
      for (std::size_t k = 0; k < counts.size(); ++k)
        if (const std::uint32_t bin = bin_of(static_cast<T>(k)); bin != no_bin)
          atomic_add(totals + bin, counts[k]);
    } else if (bins > 1 << 16) { // So many bins rarely collide.
      for_each_bin(in, first, last, bin_of,
                   [=](std::uint32_t bin) { atomic_add(totals + bin, 1); });
    } else {
      std::vector<std::uint32_t> counts(bins);
      for_each_bin(in, first, last, bin_of,
                   [own = counts.data()](std::uint32_t bin) { ++own[bin]; });
      for (std::size_t k = 0; k < bins; ++k)
        if (counts[k] != 0) atomic_add(totals + k, counts[k]);
    }
  });
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
