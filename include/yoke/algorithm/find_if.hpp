#pragma once

#include <yoke/algorithm/detail/reduce_chunk.hpp>

namespace yoke::detail {
inline namespace YOKE_ABI {

template <class In, class Predicate>
struct index_if {
  In in;
  std::size_t first;
  Predicate pred;
  bool wanted;
  __host__ __device__ std::size_t operator()(std::size_t i) const {
    return pred(in[static_cast<std::ptrdiff_t>(i)]) == wanted ? first + i : SIZE_MAX;
  }
};

/// The first index at which `pred` is `wanted`, or the size.
template <class In, class Predicate>
std::size_t find_first(pool_base& pool, const char* label, const In& in, Predicate pred,
                       bool wanted) {
  auto source = reading(in);
  const auto test = returning<bool>(pred);
  sweep items(pool, work_key::of<void(value_t<In>, Predicate)>(label), {&source});
  return reduce_sweep<std::size_t>(
             items, source.size, ::cuda::minimum<>{},
             [&](chunk& c) {
               return tabulated(
                   index_if<decltype(source.at(c)), std::remove_const_t<decltype(test)>>{
                       source.at(c), c.first, test, wanted});
             })
      .value_or(0);
}

} // namespace YOKE_ABI
} // namespace yoke::detail

namespace yoke {
inline namespace YOKE_ABI {

/// The index of the first element that satisfies `pred`, or the size. It reads every element.
template <detail::input_range In, detail::functor<bool, const detail::value_t<In>&> Predicate>
[[nodiscard]] std::size_t find_if(pool_base& pool, const In& in, Predicate pred) {
  return detail::find_first(pool, "find_if", in, pred, true);
}

template <detail::input_range In, detail::functor<bool, const detail::value_t<In>&> Predicate>
[[nodiscard]] bool any_of(pool_base& pool, const In& in, Predicate pred) {
  return detail::find_first(pool, "any_of", in, pred, true) != std::size(in);
}

template <detail::input_range In, detail::functor<bool, const detail::value_t<In>&> Predicate>
[[nodiscard]] bool all_of(pool_base& pool, const In& in, Predicate pred) {
  return detail::find_first(pool, "all_of", in, pred, false) == std::size(in);
}

} // namespace YOKE_ABI
} // namespace yoke
