// Finds the keys for which a user's comparator has no place, as `a < b` has none for NaN.
//
// In a strict weak order no key ties with two that differ. So one pass finds two keys that differ,
// and a second looks for a key that ties with both.
#pragma once

#include <yoke/detail/algorithm/reduce.hpp>

#include <algorithm>
#include <cstdint>

namespace yoke::detail::inline YOKE_ABI {

/// Two of some keys. They differ if any that have no NaN do.
template <class K>
struct key_pair {
  K low, high;
  bool differs, has_any_nan;
};

struct pair_of_one {
  template <class K>
  __host__ __device__ key_pair<K> operator()(const K& key) const {
    return {key, key, false, has_nan(key)};
  }
};

template <class Less>
struct join_pairs {
  Less less;
  template <class Pair>
  __host__ __device__ Pair operator()(const Pair& a, const Pair& b) const {
    const bool has_any_nan = a.has_any_nan || b.has_any_nan;
    if (a.differs || has_nan(b.low)) return {a.low, a.high, a.differs, has_any_nan};
    if (b.differs || has_nan(a.low)) return {b.low, b.high, b.differs, has_any_nan};
    if (less(b.low, a.low)) return {b.low, a.low, true, has_any_nan};
    return {a.low, b.low, less(a.low, b.low), has_any_nan};
  }
};

/// A NaN has no place either if it is less than itself, as under `!(a >= b)`.
template <class K, class Less>
struct is_unordered {
  key_pair<K> pair;
  Less less;
  __host__ __device__ bool operator()(const K& key) const {
    return (has_nan(key) && less(key, key)) ||
           (pair.differs && !less(pair.low, key) && !less(key, pair.high));
  }
};

/// Returns whether `less` was found to have no place for some of the keys. It waits.
template <class K, class Less>
bool has_unordered_keys(pool_base& pool, chunk_loop& loop, const shards& keys, Less less) {
  const auto own = [&](const chunk& c) { return chunk_of<K>(keys, c); };
  const join_pairs<Less> join{less};
  const auto pairs = [&](chunk& c) { return mapped<key_pair<K>>(own(c), pair_of_one{}); };
  auto [parts, device] = reduce_chunks<key_pair<K>>(loop, {}, join, pairs, untimed_pass());
  if (parts.empty()) return false;
  if (has_floats<K> &&
      std::ranges::none_of(parts, [](const auto& part) { return part.value.has_any_nan; }))
    return false;
  if (!parts.back().value.differs) accumulate(pool, device, parts, join);
  const is_unordered<K, Less> test{parts.back().value, less};
  return sum_over_chunks(loop, [&](chunk& c) { return mapped<std::uint64_t>(own(c), test); }) > 0;
}

template <class Less>
struct mended_order {
  Less less;
  bool puts_nan_last;
  template <class K>
  __host__ __device__ bool operator()(const K& a, const K& b) const {
    return puts_nan_last && (has_nan(a) || has_nan(b)) ? !has_nan(a) : less(a, b);
  }
};

/// Returns `less`, with NaN put last if it has no place for it. Throws invalid_argument if it has
/// none for keys of another kind. A strict weak order stays as it is.
template <class K, class Less>
auto mend_order(pool_base& pool, chunk_loop& loop, const shards& keys, Less less) {
  const bool is_broken = has_unordered_keys<K>(pool, loop, keys, less);
  if constexpr (has_floats<K>) {
    return mended_order<Less>{less, is_broken};
  } else {
    if (is_broken)
      throw invalid_argument("the comparator is no strict weak order: a key ties with two that "
                             "differ, as NaN does under `a.x < b.x`. Give such keys a place in the "
                             "order, or remove them. Nothing has changed.");
    return less;
  }
}

} // namespace yoke::detail::inline YOKE_ABI
