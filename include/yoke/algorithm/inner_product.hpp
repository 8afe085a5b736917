#pragma once

#include <yoke/detail/algorithm/reduce.hpp>
#include <yoke/views/transform.hpp>
#include <yoke/views/zip.hpp>

namespace yoke {
inline namespace YOKE_ABI {

/// Combines `init` and every multiply(a[i], b[i]) by `add`, which must be associative and commute.
///
/// Host ranges are streamed through the devices. Waits for the result. Throws invalid_argument if
/// the lengths differ, and what chunk_loop::run throws.
template <input_range In1, input_range In2, detail::element T,
          detail::binary_operator<T> Add = ::cuda::std::plus<>,
          detail::element_functor<T, detail::zip_view<const In1&, const In2&>> Multiply =
              ::cuda::std::multiplies<>>
[[nodiscard]] T inner_product(pool_base& pool, const In1& a, const In2& b, T init, Add add = {},
                              Multiply multiply = {}) {
  using namespace detail;
  const auto key =
      work_key::of<void(model_t<In1>, model_t<In2>, T, Add, Multiply)>("inner_product");
  const auto products = views::transform<accumulator_t<T, Add>>(
      views::zip(a, b), product_for<value_t<In1>, value_t<In2>>(multiply));
  return T(*reduce_range<T>(pool, key, products, init, add));
}

YOKE_ACCEPTS(inner_product,
             "(pool, range, range, init, add, multiply), where multiply takes an element of each "
             "range, and add combines two values of the type of init." YOKE_RANGES);

} // namespace YOKE_ABI
} // namespace yoke
