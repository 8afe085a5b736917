#pragma once

#include <yoke/detail/range/backends.hpp>

#include <cuda/atomic>

#include <algorithm>

#if YOKE_HAS_CPU
namespace yoke::detail::inline YOKE_ABI {

template <class Flags>
// NOLINTNEXTLINE(readability-non-const-parameter): it is written through the atomic_ref.
void find_flagged(on_cpu /*on*/, std::size_t n, Flags flags, bool wanted, std::size_t base,
                  std::size_t* first) {
  constexpr std::size_t block = 1 << 12;
  cpu_for(ceil_div(n, block), [=](std::size_t b) {
    const ::cuda::atomic_ref<std::size_t> least(*first);
    if (least.load(::cuda::std::memory_order_relaxed) < base + b * block) return;
    for (std::size_t i = b * block; i < std::min(n, (b + 1) * block); ++i)
      if (static_cast<bool>(item(flags, i)) == wanted) return void(least.fetch_min(base + i));
  });
}

} // namespace yoke::detail::inline YOKE_ABI
#endif
