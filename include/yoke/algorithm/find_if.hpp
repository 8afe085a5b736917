#pragma once

#include <yoke/detail/algorithm/reduce.hpp>
#include <yoke/views/transform.hpp>
#include <yoke/views/zip.hpp>

namespace yoke::detail {
inline namespace YOKE_ABI {

struct index_if {
  bool wanted;
  __host__ __device__ std::size_t operator()(std::size_t index, bool found) const {
    return found == wanted ? index : SIZE_MAX;
  }
};

/// The first index at which `pred` is `wanted`, or the size.
template <class In, class Predicate>
std::size_t find_first(pool_base& pool, const char* label, const In& in, Predicate pred,
                       bool wanted) {
  const std::size_t n = std::size(in);
  const auto tested = views::zip(indices(n), views::transform<bool>(in, pred));
  return *reduce_range<std::size_t>(pool, work_key::of<void(model_t<In>, Predicate)>(label),
                                    views::transform(tested, index_if{wanted}), n,
                                    ::cuda::minimum<>{});
}

} // namespace YOKE_ABI
} // namespace yoke::detail

namespace yoke {
inline namespace YOKE_ABI {

/// Returns the index of the first element that satisfies `pred`, or the size if none does.
///
/// It reads every element, and streams a host range through the devices. Waits for the result.
/// Throws what chunk_loop::run throws.
template <input_range In, detail::element_functor<bool, In> Predicate>
[[nodiscard]] std::size_t find_if(pool_base& pool, const In& in, Predicate pred) {
  return detail::find_first(pool, "find_if", in, pred, true);
}

/// Returns whether any element satisfies `pred`. It reads, waits and throws as find_if does.
template <input_range In, detail::element_functor<bool, In> Predicate>
[[nodiscard]] bool any_of(pool_base& pool, const In& in, Predicate pred) {
  return detail::find_first(pool, "any_of", in, pred, true) != std::size(in);
}

/// Returns whether every element satisfies `pred`. It reads, waits and throws as find_if does.
template <input_range In, detail::element_functor<bool, In> Predicate>
[[nodiscard]] bool all_of(pool_base& pool, const In& in, Predicate pred) {
  return detail::find_first(pool, "all_of", in, pred, false) == std::size(in);
}

YOKE_ACCEPTS(find_if, YOKE_RANGE_AND_PREDICATE);
YOKE_ACCEPTS(any_of, YOKE_RANGE_AND_PREDICATE);
YOKE_ACCEPTS(all_of, YOKE_RANGE_AND_PREDICATE);

} // namespace YOKE_ABI
} // namespace yoke
