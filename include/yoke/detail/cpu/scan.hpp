#pragma once

#include <yoke/detail/cpu/reduce.hpp>

#if YOKE_HAS_CPU
namespace yoke::detail {
inline namespace YOKE_ABI {

/// It runs on one thread. `carry` is null at the start of an inclusive scan with no initial value.
template <bool Inclusive, class T, class In, class Out, class Op>
void scan_items(on_cpu /*on*/, std::size_t n, In in, Out out, T* carry, Op op, bool dry_run) {
  if (dry_run) return;
  T sum = carry != nullptr ? *carry : static_cast<T>(item(in, 0));
  if (carry == nullptr) store(out, 0, sum);
  for (std::size_t i = carry == nullptr; i < n; ++i) {
    const T next = op(sum, static_cast<T>(item(in, i))); // The output may be the input.
    store(out, i, Inclusive ? next : sum);
    sum = next;
  }
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
