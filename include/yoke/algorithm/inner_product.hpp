#pragma once

#include <yoke/algorithm/detail/reduce_chunk.hpp>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// A product in which 16-bit floats are multiplied as floats.
struct widening_product {
  template <class A, class B>
  __host__ __device__ auto operator()(const A& a, const B& b) const {
    return convert<widened_t<A>>(a) * convert<widened_t<B>>(b);
  }
};

template <class A, class B, class Multiply>
auto product_for([[maybe_unused]] Multiply multiply) {
  if constexpr ((is_half<A> || is_half<B>) && is_standard<Multiply, ::cuda::std::multiplies, A>) {
    return widening_product{};
  } else {
    return multiply;
  }
}

template <class T, class In1, class In2, class F>
struct product_at {
  In1 a;
  In2 b;
  F f;
  __host__ __device__ T operator()(std::size_t i) const {
    return f(a[static_cast<std::ptrdiff_t>(i)], b[static_cast<std::ptrdiff_t>(i)]);
  }
};

} // namespace YOKE_ABI
} // namespace yoke::detail

namespace yoke {
inline namespace YOKE_ABI {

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
  sweep items(pool,
              work_key::of<void(value_t<In1>, value_t<In2>, T, Add, Multiply)>("inner_product"),
              {&left, &right});
  using A = accumulator_t<T, Add>;
  const auto times = returning<A>(product_for<value_t<In1>, value_t<In2>>(multiply));
  return T(*reduce_sweep<A>(items, A(init), accumulating<T>(add), [&](chunk& c) {
    using product = product_at<A, decltype(left.at(c)), decltype(right.at(c)),
                               std::remove_const_t<decltype(times)>>;
    return tabulated(product{left.at(c), right.at(c), times});
  }));
}

} // namespace YOKE_ABI
} // namespace yoke
