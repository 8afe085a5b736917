#pragma once

#include <yoke/algorithm/detail/reduce_chunk.hpp>

namespace yoke::detail::inline YOKE_ABI {

template <class T, class In1, class In2, class F>
struct product_at {
  In1 a;
  In2 b;
  F f;
  __host__ __device__ T operator()(std::size_t i) const {
    return f(a[static_cast<std::ptrdiff_t>(i)], b[static_cast<std::ptrdiff_t>(i)]);
  }
};

} // namespace yoke::detail::inline YOKE_ABI

namespace yoke::inline YOKE_ABI {

/// Combines `init` and every multiply(a[i], b[i]) by `add`, which must be associative and commute.
template <detail::input_range In1, detail::input_range In2, detail::element T,
          detail::functor<T, T, T> Add = ::cuda::std::plus<>,
          detail::functor<T, const detail::value_t<In1>&, const detail::value_t<In2>&> Multiply =
              ::cuda::std::multiplies<>>
[[nodiscard]] T inner_product(pool_base& pool, const In1& a, const In2& b, T init, Add add = {},
                              Multiply multiply = {}) {
  using namespace detail;
  auto left = reading(a);
  auto right = reading(b);
  sweep items(pool, model_name<void(value_t<In1>, value_t<In2>, T, Add, Multiply)>("inner_product"),
              {&left, &right});
  return reduce_sweep<T>(
             items, init, add,
             [&](chunk& c) {
               using product = product_at<T, decltype(left.at(c)), decltype(right.at(c)),
                                          callable<T, portable_t<Multiply>>>;
               return tabulated(product{left.at(c), right.at(c), returning<T>(multiply)});
             })
      .value_or(init);
}

} // namespace yoke::inline YOKE_ABI
