// Finds out whether the program has code for a GPU, before a launch would.
#pragma once

#include <yoke/detail/plan/compilation.hpp>
#include <yoke/device/backend.hpp>
#include <yoke/plan/device_info.hpp>

#include <string>

#if YOKE_HAS_GPU
namespace yoke::detail {
inline namespace YOKE_ABI {

/// One empty kernel from each .cu file that includes yoke, since each may have its own
/// architectures. The list is complete before main, and a pool may be made in a .cpp file.
struct kernel_image {
  static inline constinit kernel_image* newest = nullptr;

  const void* kernel;
  kernel_image* older = newest;

  explicit kernel_image(const void* empty_kernel) noexcept : kernel(empty_kernel) { newest = this; }
  kernel_image(const kernel_image&) = delete;
  kernel_image& operator=(const kernel_image&) = delete;
  ~kernel_image();
};

#if YOKE_GPU_KERNELS
static __global__ void empty_kernel() {}
static kernel_image this_file_image(reinterpret_cast<const void*>(&empty_kernel));
#endif

/// Returns why the program's kernels cannot run on `gpu`, or an empty string if they can. That GPU
/// must be current.
std::string missing_kernels(const device_info& gpu);

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif

#if YOKE_DEFINITIONS
#include <yoke/detail/device/gpu_backend.hpp>

namespace yoke::detail {
inline namespace YOKE_ABI {

#if YOKE_HAS_GPU
YOKE_INLINE kernel_image::~kernel_image() { // A shared library may be unloaded in any order.
  for (kernel_image** link = &newest; *link != nullptr; link = &(*link)->older) {
    if (*link != this) continue;
    *link = older;
    break;
  }
}

YOKE_INLINE std::string missing_kernels(const device_info& gpu) {
  for (kernel_image* image = kernel_image::newest; image != nullptr; image = image->older) {
    cudaFuncAttributes attributes{};
    const cudaError_t code = tolerate(cudaFuncGetAttributes(&attributes, image->kernel));
    if (code == cudaErrorUnsupportedPtxVersion)
      return "the driver is older than this program's PTX: update the driver";
    if (code == cudaErrorNoKernelImageForDevice || code == cudaErrorInvalidDeviceFunction)
      return text({"the program has no code for sm_", gpu.compute_capability, ": add ",
                   gpu.compute_capability, " to CMAKE_CUDA_ARCHITECTURES",
                   gpu.compute_capability < 75 ? ", and build with CUDA 12" : ""});
    if (code != cudaSuccess) return "the program's kernels cannot be loaded: " + cuda_text(code);
  }
  return "";
}
#endif

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
