#pragma once

#include <yoke/detail/algorithm/reduce.hpp>
#include <yoke/views/transform.hpp>

namespace yoke {
inline namespace YOKE_ABI {

/// Combines `init` and f of every element, in no order, so `op` must be associative and commute.
///
/// A host range is streamed through the devices. Waits for the result. Throws what chunk_loop::run
/// throws.
template <input_range In, detail::element T, detail::element_functor<T, In> F,
          detail::binary_operator<T> Op>
[[nodiscard]] T transform_reduce(pool_base& pool, const In& in, F f, T init, Op op) {
  using namespace detail;
  return T(*reduce_range<T>(pool, reduction_key<In, F, T, Op>("transform_reduce"),
                            views::transform<accumulator_t<T, Op>>(in, f), init, op));
}

YOKE_ACCEPTS(transform_reduce,
             "(pool, range, f, init, op), where f takes an element, or each member of a zip, and "
             "op combines two values of the type of init." YOKE_RANGES);

} // namespace YOKE_ABI
} // namespace yoke
