#pragma once

#include <yoke/detail/cpu/reduce.hpp>

#include <vector>

#if YOKE_HAS_CPU
namespace yoke::detail {
inline namespace YOKE_ABI {

template <bool Inclusive, class T, class In, class Out, class Op>
void scan_serially(In in, Out out, std::size_t first, std::size_t last, seed<T> before, Op op) {
  T sum = before.is_present ? before.value : static_cast<T>(item(in, first));
  if (!before.is_present) store(out, first++, sum);
  for (std::size_t i = first; i < last; ++i) {
    const T next = op(sum, static_cast<T>(item(in, i))); // The output may be the input.
    store(out, i, Inclusive ? next : sum);
    sum = next;
  }
}

/// All threads total the blocks but the last, and then each scans one. `carry` is null at the start
/// of an inclusive scan with no initial value.
template <bool Inclusive, class T, class In, class Out, class Op>
void scan_items(on_cpu on, std::size_t n, In in, Out out, T* carry, Op op, bool dry_run) {
  if (dry_run) return;
  constexpr bool commutes = operation_of<decltype(op.f), T>() != operation::other;
  const std::size_t blocks = on.blocks(n);
  std::vector<seed<T>> before(blocks, {carry != nullptr ? *carry : T{}, carry != nullptr});
  for (std::size_t b = 1; b < blocks; ++b) {
    const std::size_t first = block_start(n, blocks, b - 1);
    const T total = fold_in_blocks<commutes, T>(block_start(n, blocks, b) - first,
                                                in + static_cast<std::ptrdiff_t>(first), op);
    before[b] = {before[b - 1].is_present ? op(before[b - 1].value, total) : total, true};
  }
  cpu_for_blocks(n, blocks, [=, &before](std::size_t b, std::size_t first, std::size_t last) {
    scan_serially<Inclusive>(in, out, first, last, before[b], op);
  });
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
