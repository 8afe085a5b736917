#pragma once

#include <yoke/algorithm/detail/reduce_chunk.hpp>

namespace yoke {
inline namespace YOKE_ABI {

/// Combines `init` and f of every element, in no order: `op` must be associative and commute.
template <detail::input_range In, detail::element T,
          detail::functor<T, const detail::value_t<In>&> F, detail::functor<T, T, T> Op>
[[nodiscard]] T transform_reduce(pool_base& pool, const In& in, F f, T init, Op op) {
  return T(*detail::reduce_range<T>(pool, "transform_reduce", in, f, init, op));
}

} // namespace YOKE_ABI
} // namespace yoke
