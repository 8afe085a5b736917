#pragma once

#include <yoke/detail/cuda/cub_call.hpp>

#if YOKE_GPU_KERNELS
#include <cub/device/device_transform.cuh>

namespace yoke::detail {
inline namespace YOKE_ABI {

template <class Out, class F, class... In>
void transform_items(on_gpu on, std::size_t n, Out out, F f, In... in) {
  check_cub(on, cub::DeviceTransform::Transform(::cuda::std::make_tuple(in...), out, wide_count(n),
                                                f, on.s.stream()));
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
