#pragma once

#include <yoke/detail/plan/cut_solver.hpp>
#include <yoke/detail/range/backends.hpp>

#include <algorithm>

#if YOKE_HAS_CPU
namespace yoke::detail {
inline namespace YOKE_ABI {

/// Writes positions [first, last) of the stable merge of the current runs [begin, middle) and
/// [middle, end) to the other buffer. It takes no branch on a comparison, and works from both ends
/// at once, since each step must wait for the one before.
template <class K, class V, class Less>
void merge_part(const sort_buffers<K, V>& b, std::size_t begin, std::size_t middle, std::size_t end,
                std::size_t first, std::size_t last, Less less) {
  const K* const keys = b.keys[b.current];
  K* const to = b.keys[b.current ^ 1];
  const auto move = [&](std::size_t from, std::size_t at) {
    to[at] = keys[from];
    if constexpr (sort_buffers<K, V>::has_values)
      b.values[b.current ^ 1][at] = b.values[b.current][from];
  };
  const auto left_at =
      [&](std::size_t at) { // Where the left run is when the merge has reached `at`.
        return last_where(
            at - std::min(at - begin, end - middle), std::min(at, middle),
            [&](std::size_t left) { return !less(keys[middle + at - left], keys[left - 1]); });
      };
  std::size_t left = left_at(first), right = middle + first - left;
  // The clamp matters only under a comparator that is no strict weak order.
  std::size_t left_end = std::clamp(left_at(last), left, left + last - first),
              right_end = middle + last - left_end;
  while (const std::size_t steps = std::min(left_end - left, right_end - right) / 2) {
    for (const std::size_t stop = first + steps; first < stop;) {
      const std::size_t takes_right = less(keys[right], keys[left]) ? 1 : 0;
      move(left ^ ((left ^ right) & -takes_right), first++);
      right += takes_right;
      left += 1 - takes_right;
      const std::size_t takes_left = less(keys[right_end - 1], keys[left_end - 1]) ? 1 : 0;
      move((right_end ^ ((left_end ^ right_end) & -takes_left)) - 1, --last);
      left_end -= takes_left;
      right_end -= 1 - takes_left;
    }
  }
  for (; first < last; ++first)
    move(left == left_end || (right < right_end && less(keys[right], keys[left])) ? right++
                                                                                  : left++,
         first);
}

template <class K, class V, class Less>
void merge_runs(on_cpu on, const sort_buffers<K, V>& b, std::size_t begin, std::size_t middle,
                std::size_t end, Less less) {
  cpu_for_blocks(end - begin, on.blocks(end - begin),
                 [=](std::size_t /*block*/, std::size_t first, std::size_t last) {
                   merge_part(b, begin, middle, end, begin + first, begin + last, less);
                 });
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
