#pragma once

#include <yoke/device/backend.hpp>

#include <cstddef>

#if YOKE_HAS_CPU
namespace yoke::detail {
inline namespace YOKE_ABI {

/// Calls f(i) for i in [0, n) on the threads of the selected CPU device.
template <class F>
void cpu_for(std::size_t n, F f) {
#pragma omp parallel for schedule(static) firstprivate(f) if (n > 1)
  for (std::size_t i = 0; i < n; ++i)
    f(i);
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
