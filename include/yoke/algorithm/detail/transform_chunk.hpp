#pragma once

#include <yoke/algorithm/detail/sweep.hpp>

#if YOKE_GPU_KERNELS
#include <cub/device/device_transform.cuh>
#endif

namespace yoke::detail {
inline namespace YOKE_ABI {

template <class T, class F, class... In>
void transform_chunk(chunk& c, T* out, F f, In... in) {
#if YOKE_GPU_KERNELS
  if (c.d.is_gpu())
    return check_cub(c.d, cub::DeviceTransform::Transform(::cuda::std::make_tuple(in...), out,
                                                          wide_count(c.size), f, c.s.stream()));
#endif
#if YOKE_HAS_CPU
  cpu_for(c.size, [=](std::size_t i) { out[i] = f(in[static_cast<std::ptrdiff_t>(i)]...); });
#endif
}

template <class Out, class F, class... Columns>
void transform_columns(pool_base& pool, const char* label, Out& out, F f, Columns... sources) {
  auto target = writing(out);
  sweep(pool, work_key::of<void(value_t<Out>, F, Columns...)>(label), {&sources..., &target})
      .run([&](chunk& c) {
        transform_chunk(c, target.at(c), returning<value_t<Out>>(f), sources.at(c)...);
      });
}

} // namespace YOKE_ABI
} // namespace yoke::detail
