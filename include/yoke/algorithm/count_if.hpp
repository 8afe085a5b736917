#pragma once

#include <yoke/algorithm/detail/reduce_chunk.hpp>

namespace yoke {
inline namespace YOKE_ABI {

template <detail::input_range In, detail::functor<bool, const detail::value_t<In>&> Predicate>
[[nodiscard]] std::size_t count_if(pool_base& pool, const In& in, Predicate pred) {
  return detail::reduce_range<std::size_t>(pool, "count_if", in, detail::returning<bool>(pred), 0,
                                           std::plus{})
      .value_or(0);
}

} // namespace YOKE_ABI
} // namespace yoke
