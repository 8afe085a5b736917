// Finds out whether the program has code for a GPU, before a launch would.
#pragma once

#include <yoke/detail/device/gpu_backend.hpp>
#include <yoke/detail/plan/compilation.hpp>

#include <mutex>
#include <string>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Its address tells apart the program and each of its shared libraries.
YOKE_PER_LIBRARY inline const char this_library = 0;

#if YOKE_HAS_GPU
/// One empty kernel from each .cu file that includes yoke, since each may have its own
/// architectures. A pool may be made in a .cpp file.
struct kernel_image {
  YOKE_PER_PROCESS static inline constinit kernel_image* newest = nullptr;
  YOKE_PER_PROCESS static inline constinit std::mutex mutex;

  const void *kernel, *library;
  kernel_image* older = nullptr;

  kernel_image(const void* empty_kernel, const void* owner) noexcept
      : kernel(empty_kernel), library(owner) {
    const std::lock_guard lock(mutex);
    older = newest;
    newest = this;
  }
  kernel_image(const kernel_image&) = delete;
  kernel_image& operator=(const kernel_image&) = delete;
  ~kernel_image();
};

#if YOKE_GPU_KERNELS
static __global__ void empty_kernel() {}
static kernel_image this_file_image(reinterpret_cast<const void*>(&empty_kernel), &this_library);
#endif

/// Returns why the kernels of `library` cannot run on `gpu`, or an empty string if they can. If it
/// has none, those of the whole process count. That GPU must be current.
std::string missing_kernels(const device_info& gpu, const void* library);

#if YOKE_DEFINITIONS
YOKE_INLINE kernel_image::~kernel_image() { // A shared library may be unloaded in any order.
  const std::lock_guard lock(mutex);
  for (kernel_image** link = &newest; *link != nullptr; link = &(*link)->older) {
    if (*link != this) continue;
    *link = older;
    break;
  }
}

YOKE_INLINE std::string missing_kernels(const device_info& gpu, const void* library) {
  std::vector<const void*> own, all;
  {
    const std::lock_guard lock(kernel_image::mutex);
    for (kernel_image* image = kernel_image::newest; image != nullptr; image = image->older)
      (image->library == library ? own : all).push_back(image->kernel);
  }
  for (const void* kernel : own.empty() ? all : own) {
    cudaFuncAttributes attributes{};
    const cudaError_t code = tolerate(cudaFuncGetAttributes(&attributes, kernel));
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
#endif

} // namespace YOKE_ABI
} // namespace yoke::detail
