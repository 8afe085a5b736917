#pragma once

#include <yoke/algorithm/detail/compaction.hpp>

namespace yoke {
inline namespace YOKE_ABI {

/// The first element of each run of equal neighbours, in order, as a new vector.
template <detail::stored_range In, detail::comparator<In> Equal = ::cuda::std::equal_to<>>
[[nodiscard]] sharded_vector<detail::value_t<In>> unique(pool_base& pool, const In& in,
                                                         Equal equal = {}) {
  using namespace detail;
  using T = value_t<In>;
  const auto& resident = made_resident(pool, in, in);
  auto source = reading(resident);
  sweep items(pool, work_key::of<void(T, Equal)>("unique"), {&source});
  const partition& split = items.fix_split();
  growing_result<T> result(pool, split, "the result of unique");
  items.waits = true;
  items.longest_chunk = item_limit;

  std::vector<seed<T>> before(pool.size() + 1); // The element ahead of each shard.
  items.prepares = true;
  items.run([&](chunk& c) {
    before[c.d.index + 1].is_present = true;
    fetch(c.d, &before[c.d.index + 1].value, source.at(c) + c.size - 1);
  });
  for (std::size_t d = 1; d < pool.size(); ++d)
    if (!before[d].is_present) before[d] = before[d - 1];

  std::vector<std::size_t> counts(pool.size());
  items.prepares = false;
  items.run([&](chunk& c) {
    const std::size_t d = c.d.index;
    counts[d] = select_run_starts<T, callable<bool, portable_t<Equal>>>(
        c, {source.at(c), before[d], returning<bool>(equal)}, result.on(d));
  });
  return result.finish(counts);
}

} // namespace YOKE_ABI
} // namespace yoke
