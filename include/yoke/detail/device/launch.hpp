// Starts work on a device of either kind.
#pragma once

#include <yoke/detail/device/callable.hpp>
#include <yoke/detail/device/cccl.hpp>
#include <yoke/detail/device/cpu_for.hpp>
#include <yoke/detail/device/device.hpp>
#include <yoke/detail/device/kernel_images.hpp>
#include <yoke/detail/plan/compilation.hpp>

#if YOKE_GPU_KERNELS
#include <cub/device/device_for.cuh>
#endif

#include <cstddef>

namespace yoke::detail {
inline namespace YOKE_ABI {

#if YOKE_HAS_GPU
void check_cub(device& d, cudaError_t code);
#endif

/// f(i) for i in [0, n), in the main stream of the selected device. F is `__host__ __device__`.
template <class F>
void launch([[maybe_unused]] device& d, std::size_t n, [[maybe_unused]] F f) {
  static_assert(!has_gpu || YOKE_GPU_KERNELS || sizeof(F) == 0,
                "yoke: this call launches kernels, so compile its file with nvcc, as a .cu file");
  if (n == 0) return;
#if YOKE_GPU_KERNELS
  if (d.is_gpu()) return check_cub(d, cub::DeviceFor::Bulk(n, f, d.main.handle()));
#endif
#if YOKE_HAS_CPU
  cpu_for(n, f);
#endif
}

} // namespace YOKE_ABI
} // namespace yoke::detail

#if YOKE_DEFINITIONS
#include <yoke/detail/device/gpu_backend.hpp>

namespace yoke::detail {
inline namespace YOKE_ABI {

#if YOKE_HAS_GPU
YOKE_INLINE void check_cub(device& d, cudaError_t code) {
  if (code == cudaSuccess) return;
  static_cast<gpu_backend&>(d.api).check(code, "launching a kernel");
}
#endif

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
