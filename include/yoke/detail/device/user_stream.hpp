#pragma once

#include <yoke/detail/device/backend_interface.hpp>
#include <yoke/detail/plan/compilation.hpp>
#include <yoke/plan/device_info.hpp>
#include <yoke/plan/error.hpp>

namespace yoke::detail {
inline namespace YOKE_ABI {

#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
constexpr bool null_stream_is_per_thread = true;
#else
constexpr bool null_stream_is_per_thread = false;
#endif

/// Returns the handle that names a default stream in every file.
inline stream_handle default_stream([[maybe_unused]] bool is_per_thread) {
#if YOKE_HAS_GPU
  return is_per_thread ? cudaStreamPerThread
                       : cudaStreamLegacy; // NOLINT(performance-no-int-to-ptr)
#else
  return nullptr;
#endif
}

/// Orders `later` after the work that is now in `earlier`, through `event` of the latter's GPU.
///
/// It runs on the user's thread, since a default stream means something else on any other. It
/// selects no device.
void order_streams(stream_handle earlier, stream_handle later, void* event, backend& api,
                   const device_info& gpu);

} // namespace YOKE_ABI
} // namespace yoke::detail

#if YOKE_DEFINITIONS
#include <yoke/detail/device/gpu_backend.hpp>

namespace yoke::detail {
inline namespace YOKE_ABI {

YOKE_INLINE void order_streams([[maybe_unused]] stream_handle earlier,
                               [[maybe_unused]] stream_handle later, [[maybe_unused]] void* event,
                               [[maybe_unused]] backend& api,
                               [[maybe_unused]] const device_info& gpu) {
#if YOKE_HAS_GPU
  const cudaError_t code = tolerate(cudaEventRecord(static_cast<cudaEvent_t>(event), earlier));
  if (code == cudaErrorInvalidResourceHandle)
    throw invalid_argument("the stream does not belong to " + gpu_text(gpu) +
                           ". Pass the index in the pool of the stream's device.");
  static_cast<gpu_backend&>(api).check(code, "recording an event");
  api.order(later, event);
#endif
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
