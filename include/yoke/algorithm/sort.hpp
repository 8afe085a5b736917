#pragma once

#include <yoke/algorithm/copy.hpp>
#include <yoke/detail/algorithm/sort.hpp>

#include <utility>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Calls `sort(vector)` with the range itself if it is contiguous on the devices. Any other is
/// copied to a vector that is split as `split`, and back afterwards.
template <class Range, class Sort>
void as_vector(pool_base& pool, Range& range, [[maybe_unused]] const partition& split, Sort sort) {
  if constexpr (sharded_range<Range>) {
    sort(range);
  } else {
    sharded_vector<value_t<Range>> packed(pool, split, no_init);
    yoke::copy(pool, range, packed);
    sort(packed);
    yoke::copy(pool, packed, range);
  }
}

template <class K, class Less, class... V>
work_key sort_key(const char* label) {
  return work_key::of<void(K, V..., Less)>(label);
}

/// Sorts `keys`, and with them `values` if there are any.
template <class Less, class Keys, class... Values>
void sort_ranges(pool_base& pool, const char* label, Less less, Keys& keys, Values&... values) {
  using K = value_t<Keys>;
  builtin_loop loop(pool, sort_key<K, Less, value_t<Values>...>(label));
  static_cast<void>(loop.updates(keys));
  (static_cast<void>(loop.updates(values)), ...);
  const partition& split = loop.fixed_partition();
  if constexpr (!sharded_range<Keys>) {
    as_vector(pool, keys, split, [&](auto& k) { sort_ranges(pool, label, less, k, values...); });
  } else if constexpr (!(sharded_range<Values> && ...)) {
    as_vector(pool, values..., split, [&](auto& v) { sort_ranges(pool, label, less, keys, v); });
  } else if constexpr (auto order = order_for<K>(less); sizeof...(Values) == 0) {
    sorter<K, void, decltype(order)>(pool, loop, shards_of(keys), shards_of(keys), order).run();
  } else {
    if (overlap_of(shards_of(keys), shards_of(values)...) != overlap::none)
      throw invalid_argument(
          text({label, " was given one vector as keys and values. Use yoke::sort."}));
    sorter<K, value_t<Values>..., decltype(order)>(pool, loop, shards_of(keys),
                                                   shards_of(values)..., order)
        .run();
  }
}

} // namespace YOKE_ABI
} // namespace yoke::detail

namespace yoke {
inline namespace YOKE_ABI {

/// Sorts in place, stably, and keeps the partition. A zip is sorted by its first member, then its
/// second, and so on.
///
/// Numbers under std::less or std::greater get a radix sort, and anything else a merge sort. Any
/// other comparator must be a strict weak order, or elements may be lost. `a < b` is none if a key
/// is NaN.
///
/// It needs room for a second copy. A zip or a host range is first packed into a vector on the
/// devices, and so needs room for two. With items on several devices it waits while it finds where
/// they go, and it waits for its result if that is on the host. Throws capacity_error, before it
/// changes anything, if there is no room.
template <output_range Keys, detail::comparator<Keys> Less = ::cuda::std::less<>>
void sort(pool_base& pool, Keys&& keys, Less less = {}) {
  detail::sort_ranges(pool, "sort", less, keys);
}

/// The same, with each value following its key. Throws invalid_argument if the two differ in
/// length, do not line up, or overlap.
template <output_range Keys, output_range Values,
          detail::comparator<Keys> Less = ::cuda::std::less<>>
void stable_sort_by_key(pool_base& pool, Keys&& keys, Values&& values, Less less = {}) {
  detail::sort_ranges(pool, "stable_sort_by_key", less, keys, values);
}

/// Thrust's other name for stable_sort_by_key. It is stable too.
template <output_range Keys, output_range Values,
          detail::comparator<Keys> Less = ::cuda::std::less<>>
void sort_by_key(pool_base& pool, Keys&& keys, Values&& values, Less less = {}) {
  detail::sort_ranges(pool, "sort_by_key", less, keys, values);
}

YOKE_ACCEPTS(sort, "(pool, writable range, less), where less compares two elements." YOKE_RANGES);
YOKE_ACCEPTS(
    sort_by_key,
    "(pool, writable keys, writable values, less), where less compares two keys." YOKE_RANGES);
YOKE_ACCEPTS(
    stable_sort_by_key,
    "(pool, writable keys, writable values, less), where less compares two keys." YOKE_RANGES);

} // namespace YOKE_ABI
} // namespace yoke
