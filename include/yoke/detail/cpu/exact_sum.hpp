#pragma once

#include <yoke/detail/math/exact_sum.hpp>
#include <yoke/detail/range/backends.hpp>

#if YOKE_HAS_CPU
namespace yoke::detail {
inline namespace YOKE_ABI {

template <class T, class In>
void sum_items_exactly(on_cpu /*on*/, std::size_t n, In in, exact_sum<T>* result) {
  constexpr std::size_t each = exact_sum<T>::most_each;
  *result = {};
  cpu_for(ceil_div(n, each), add_exactly<T, In>{in, n, each, 1, each, result->limbs.data(), 1});
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
