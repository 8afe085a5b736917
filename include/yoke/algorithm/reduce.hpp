#pragma once

#include <yoke/algorithm/detail/reduce_chunk.hpp>

namespace yoke {
inline namespace YOKE_ABI {

/// Combines `init` and every element, in no order: `op` must be associative and commute.
/// The type of `init` is that of the sum.
template <detail::input_range In, detail::element T = detail::value_t<In>,
          detail::functor<T, T, T> Op = ::cuda::std::plus<>>
[[nodiscard]] T reduce(pool_base& pool, const In& in, T init = {}, Op op = {}) {
  return T(*detail::reduce_range<T>(pool, "reduce", in, detail::unchanged{}, init, op));
}

} // namespace YOKE_ABI
} // namespace yoke
