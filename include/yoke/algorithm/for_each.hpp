#pragma once

#include <yoke/algorithm/detail/sweep.hpp>

namespace yoke::detail {
inline namespace YOKE_ABI {

template <class In, class F>
struct apply_at {
  In in;
  F f;
  __host__ __device__ void operator()(std::size_t i) const {
    f(in[static_cast<std::ptrdiff_t>(i)]);
  }
};

} // namespace YOKE_ABI
} // namespace yoke::detail

namespace yoke {
inline namespace YOKE_ABI {

/// Calls `f` on every element, in no order. A host range that is not const is copied back.
template <detail::input_range In, detail::functor<void, detail::element_t<In>&> F>
void for_each(pool_base& pool, In&& in, F f) {
  auto elements = detail::updating(in);
  const auto call = detail::returning<void>(f);
  detail::sweep(pool, work_key::of<void(detail::value_t<In>, F)>("for_each"), {&elements})
      .run([&](detail::chunk& c) {
        detail::launch(
            c.d, c.size,
            detail::apply_at<decltype(elements.at(c)), decltype(call)>{elements.at(c), call});
      });
}

} // namespace YOKE_ABI
} // namespace yoke
