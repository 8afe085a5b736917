#pragma once

#include <yoke/device/backend.hpp>

#include <string>

#if YOKE_HAS_GPU && __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#define YOKE_NVTX(call) call
#else
#define YOKE_NVTX(call)
#endif

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Names a stretch of the calling thread in Nsight Systems. With no tool attached it does nothing.
class nvtx_range {
public:
  explicit nvtx_range([[maybe_unused]] const std::string& name) {
    YOKE_NVTX(nvtxRangePushA(name.c_str()));
  }
  nvtx_range(const nvtx_range&) = delete;
  nvtx_range& operator=(const nvtx_range&) = delete;
  ~nvtx_range() { YOKE_NVTX(nvtxRangePop()); }
};

} // namespace YOKE_ABI
} // namespace yoke::detail

#undef YOKE_NVTX
