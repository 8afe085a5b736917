#pragma once

#include <yoke/detail/range/backends.hpp>

#include <algorithm>
#include <vector>

#if YOKE_HAS_CPU
namespace yoke::detail {
inline namespace YOKE_ABI {

/// It combines blocks in a tree, so that rounding error grows as slowly as on a GPU.
template <class T, class In, class Op>
void fold_items(on_cpu /*on*/, std::size_t n, In in, Op given, T* result) {
  const auto op = returning<T>(given);
  const std::size_t block = std::clamp<std::size_t>(n / 1024, 1, 1 << 14);
  std::vector<seed<T>> sums(ceil_div(n, block)); // Not a vector<T>, as T may be bool.
  cpu_for(sums.size(), [=, out = sums.data()](std::size_t b) {
    T sum = item(in, b * block);
    for (std::size_t i = b * block + 1, end = std::min(n, (b + 1) * block); i < end; ++i)
      sum = op(sum, static_cast<T>(item(in, i)));
    out[b].value = sum;
  });
  for (std::size_t step = 1; step < sums.size(); step *= 2)
    for (std::size_t b = 0; b + step < sums.size(); b += 2 * step)
      sums[b].value = op(sums[b].value, sums[b + step].value);
  *result = sums[0].value;
}

template <class T, class In, class Op>
void reduce_items(on_cpu on, std::size_t n, In in, seed<T> start, Op op, T* result) {
  fold_items(on, n, in, op, result);
  if (start.is_present) *result = returning<T>(op)(start.value, *result);
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
