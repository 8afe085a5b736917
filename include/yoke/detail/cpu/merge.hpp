#pragma once

#include <yoke/detail/plan/cut_solver.hpp>
#include <yoke/detail/range/backends.hpp>

#include <algorithm>
#include <vector>

#if YOKE_HAS_CPU
namespace yoke::detail::inline YOKE_ABI {

/// Merges the current runs [left, left_end) and [right, right_end) stably, into the other buffer
/// from `first` on. It takes no branch on a comparison, and works from both ends at once, since
/// each step must wait for the one before. Whatever `less` answers, it writes each element once.
template <class K, class V, class Less>
void merge_part(const sort_buffers<K, V>& b, std::size_t left, std::size_t left_end,
                std::size_t right, std::size_t right_end, std::size_t first, Less less) {
  const K* const keys = b.keys[b.current];
  K* const to = b.keys[b.current ^ 1];
  const auto move = [&](std::size_t from, std::size_t at) {
    to[at] = keys[from];
    if constexpr (sort_buffers<K, V>::has_values)
      b.values[b.current ^ 1][at] = b.values[b.current][from];
  };
  std::size_t last = first + (left_end - left) + (right_end - right);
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
  const K* const keys = b.keys[b.current];
  const std::size_t blocks = on.blocks(end - begin);
  const auto start = [=](std::size_t block) {
    return begin + block_start(end - begin, blocks, block);
  };
  std::vector<std::size_t> lefts{begin}; // Where the left run is at the start of each block.
  for (std::size_t block = 1; block <= blocks; ++block) {
    // Each search goes on from the last, so that the blocks meet even under a broken comparator.
    const std::size_t at = start(block), before = lefts.back();
    lefts.push_back(last_where(
        std::max(before, at - std::min(at, end - middle)),
        std::min(before + at - start(block - 1), middle),
        [&](std::size_t left) { return !less(keys[middle + at - left], keys[left - 1]); }));
  }
  cpu_for(blocks, [=, &lefts](std::size_t i) {
    merge_part(b, lefts[i], lefts[i + 1], middle + start(i) - lefts[i],
               middle + start(i + 1) - lefts[i + 1], start(i), less);
  });
}

} // namespace yoke::detail::inline YOKE_ABI
#endif
