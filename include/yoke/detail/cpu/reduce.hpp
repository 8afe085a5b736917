#pragma once

#include <yoke/detail/math/operators.hpp>
#include <yoke/detail/range/backends.hpp>

#include <algorithm>
#include <array>
#include <vector>

#if YOKE_HAS_CPU
namespace yoke::detail {
inline namespace YOKE_ABI {

/// Combines items [first, last), of which there is at least one. If `op` commutes, numbers are
/// combined in several lanes at once, which a compiler vectorises.
template <bool Commutes, class T, class In, class Op>
T fold_serially(In in, std::size_t first, std::size_t last, Op op) {
  T sum = item(in, first++);
  if constexpr (Commutes && std::is_arithmetic_v<T>) {
    constexpr std::size_t lanes = 16;
    if (last - first >= 2 * lanes) {
      std::array<T, lanes> sums;
      for (T& lane : sums)
        lane = item(in, first++);
      for (; first + lanes <= last; first += lanes) {
        YOKE_UNROLL
        for (std::size_t k = 0; k < lanes; ++k)
          sums[k] = op(sums[k], static_cast<T>(item(in, first + k)));
      }
      for (const T lane : sums)
        sum = op(sum, lane);
    }
  }
  for (; first < last; ++first)
    sum = op(sum, static_cast<T>(item(in, first)));
  return sum;
}

/// It combines blocks in a tree, so that rounding error grows as slowly as on a GPU.
template <bool Commutes, class T, class In, class Op>
T fold_in_blocks(std::size_t n, In in, Op op) {
  const std::size_t block = std::clamp<std::size_t>(n / 64, 1, 1 << 14);
  std::vector<seed<T>> sums(ceil_div(n, block)); // Not a vector<T>, as T may be bool.
  cpu_for(sums.size(), [=, out = sums.data()](std::size_t b) {
    out[b].value = fold_serially<Commutes, T>(in, b * block, std::min(n, (b + 1) * block), op);
  });
  for (std::size_t step = 1; step < sums.size(); step *= 2)
    for (std::size_t b = 0; b + step < sums.size(); b += 2 * step)
      sums[b].value = op(sums[b].value, sums[b + step].value);
  return sums[0].value;
}

template <class T, class In, class Op>
void fold_items(on_cpu /*on*/, std::size_t n, In in, Op op, T* result) {
  *result = fold_in_blocks < operation_of<Op, T>() != operation::other,
  T > (n, in, returning<T>(op));
}

template <class T, class In, class Op>
void reduce_items(on_cpu /*on*/, std::size_t n, In in, seed<T> start, Op op, T* result) {
  *result = fold_in_blocks<true, T>(n, in, returning<T>(op));
  if (start.is_present) *result = returning<T>(op)(start.value, *result);
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
