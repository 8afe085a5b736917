#pragma once

#include <yoke/detail/range/backends.hpp>

#include <algorithm>
#include <numeric>
#include <vector>

#if YOKE_HAS_CPU
namespace yoke::detail {
inline namespace YOKE_ABI {

/// It counts each block and then copies it, and so needs no memory in proportion to n.
template <class In, class Flags, class Out>
void select_flagged(on_cpu /*on*/, std::size_t n, In in, Flags flags, Out out, std::size_t* kept) {
  const std::size_t block = ceil_div(n, 256), blocks = ceil_div(n, block);
  std::vector<std::size_t> starts(blocks + 1);
  cpu_for(blocks, [&starts, flags, block, n](std::size_t b) {
    std::size_t count = 0;
    for (std::size_t i = b * block; i < std::min(n, (b + 1) * block); ++i)
      count += item(flags, i) ? 1U : 0U;
    starts[b + 1] = count;
  });
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  cpu_for(blocks, [=, &starts](std::size_t b) {
    std::size_t next = starts[b];
    for (std::size_t i = b * block; i < std::min(n, (b + 1) * block); ++i)
      if (item(flags, i)) store(out, next++, item(in, i));
  });
  *kept = starts.back();
}

template <class In, class Predicate, class Out>
void select_items(on_cpu on, std::size_t n, In in, Predicate pred, Out out, std::size_t* kept) {
  select_flagged(on, n, in, thrust::transform_iterator<Predicate, In, bool, bool>(in, pred), out,
                 kept);
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
