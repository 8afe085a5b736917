#pragma once

#include <yoke/algorithm/detail/transform_chunk.hpp>

namespace yoke {
inline namespace YOKE_ABI {

/// out[i] = f(in[i]). The two may be one range.
template <detail::input_range In, detail::output_range Out,
          detail::functor<detail::value_t<Out>, const detail::value_t<In>&> F>
void transform(pool_base& pool, const In& in, Out&& out, F f) {
  detail::transform_columns(pool, "transform", out, f, detail::reading(in));
}

/// out[i] = f(in1[i], in2[i]).
template <
    detail::input_range In1, detail::input_range In2, detail::output_range Out,
    detail::functor<detail::value_t<Out>, const detail::value_t<In1>&, const detail::value_t<In2>&>
        F>
void transform(pool_base& pool, const In1& in1, const In2& in2, Out&& out, F f) {
  detail::transform_columns(pool, "transform", out, f, detail::reading(in1), detail::reading(in2));
}

} // namespace YOKE_ABI
} // namespace yoke
