#pragma once

#include <yoke/device/backend.hpp>

#include <atomic>
#include <cstdint>

namespace yoke::detail {
inline namespace YOKE_ABI {

// NOLINTNEXTLINE(readability-non-const-parameter): it is written through the atomic_ref.
__host__ __device__ inline void atomic_add(std::uint64_t* total, std::uint64_t amount) {
#ifdef __CUDA_ARCH__
  atomicAdd(reinterpret_cast<unsigned long long*>(total), static_cast<unsigned long long>(amount));
#else
  std::atomic_ref(*total).fetch_add(amount, std::memory_order_relaxed);
#endif
}

/// Makes `least` at most `value`, on the host.
inline void atomic_lower(std::size_t& least, std::size_t value) {
  const std::atomic_ref shared(least);
  for (std::size_t seen = shared; value < seen && !shared.compare_exchange_weak(seen, value);) {
  }
}

} // namespace YOKE_ABI
} // namespace yoke::detail
