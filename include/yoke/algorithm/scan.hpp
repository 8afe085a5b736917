#pragma once

#include <yoke/algorithm/detail/scan.hpp>

namespace yoke {
inline namespace YOKE_ABI {

/// out[i] combines in[0] to in[i], in order. `op` need only be associative; `out` may be `in`.
template <detail::input_range In, detail::output_range Out,
          detail::functor<detail::value_t<In>, detail::value_t<In>, detail::value_t<In>> Op =
              ::cuda::std::plus<>>
void inclusive_scan(pool_base& pool, const In& in, Out&& out, Op op = {}) {
  detail::scan<true, detail::value_t<In>>(pool, in, out, {}, op);
}

/// out[i] combines `init` and in[0] to in[i], in order and in the type of `init`. So an `init` of
/// `0L` sums narrow elements without overflow.
template <detail::input_range In, detail::output_range Out, detail::element T,
          detail::functor<T, T, T> Op = ::cuda::std::plus<>>
  requires(!detail::functor<T, detail::value_t<In>, detail::value_t<In>, detail::value_t<In>>)
void inclusive_scan(pool_base& pool, const In& in, Out&& out, T init, Op op = {}) {
  detail::scan<true, T>(pool, in, out, init, op);
}

/// out[i] combines `init` and in[0] to in[i - 1], in order and in the type of `init`.
template <detail::input_range In, detail::output_range Out, detail::element T = detail::value_t<In>,
          detail::functor<T, T, T> Op = ::cuda::std::plus<>>
void exclusive_scan(pool_base& pool, const In& in, Out&& out, T init = {}, Op op = {}) {
  detail::scan<false, T>(pool, in, out, init, op);
}

} // namespace YOKE_ABI
} // namespace yoke
