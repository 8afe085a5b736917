#pragma once

#include <yoke/detail/range/runs.hpp>

#if YOKE_HAS_CPU
namespace yoke::detail {
inline namespace YOKE_ABI {

/// It runs on one thread. Thrust's parallel version needs several temporaries of length n.
template <class Sum, class Keys, class Values, class Equal, class Op, class RunKeys, class Sums>
void reduce_runs(on_cpu /*on*/, std::size_t n, Keys keys, Values values, Equal equal, Op op,
                 RunKeys run_keys, Sums sums, std::size_t* runs) {
  const auto starts = run_starts(keys, {}, returning<bool>(equal));
  std::size_t count = 0;
  for (std::size_t i = 0; i < n; ++count) {
    store(run_keys, count, item(keys, i));
    Sum sum = item(values, i);
    for (++i; i < n && !item(starts, i); ++i)
      sum = op(sum, item(values, i));
    store(sums, count, sum);
  }
  *runs = count;
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
