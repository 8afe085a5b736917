#pragma once

#include <yoke/detail/device/atomics.hpp>
#include <yoke/detail/range/backends.hpp>

#include <algorithm>
#include <atomic>

#if YOKE_HAS_CPU
namespace yoke::detail {
inline namespace YOKE_ABI {

template <class Flags>
// NOLINTNEXTLINE(readability-non-const-parameter): it is written through the atomic_ref.
void find_flagged(on_cpu /*on*/, std::size_t n, Flags flags, bool wanted, std::size_t base,
                  std::size_t* first) {
  constexpr std::size_t block = 1 << 12;
  cpu_for(ceil_div(n, block), [=](std::size_t b) {
    const std::atomic_ref least(*first);
    if (least.load(std::memory_order_relaxed) < base + b * block) return;
    for (std::size_t i = b * block; i < std::min(n, (b + 1) * block); ++i)
      if (static_cast<bool>(item(flags, i)) == wanted) return atomic_lower(*first, base + i);
  });
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
