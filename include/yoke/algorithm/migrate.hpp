#pragma once

#include <yoke/detail/algorithm/migrate.hpp>

#include <cstdint>

namespace yoke::inline YOKE_ABI {

/// A views::zip of sharded_vectors that have names and are not const.
template <class R>
concept zip_of_vectors = detail::is_vector_zip<R>;

/// Sends each element `e` to the device that has position `position_of(e)` in the partition
/// `cells`, which changes the vector's own partition. Each device ends with its elements in the
/// order that they had in the vector.
///
/// Only the elements that change device cross a link. A shard that changes needs room for the old
/// and the new, for what leaves, and for two bytes an element. It waits once, for the counts.
///
/// Throws invalid_argument if a position lies outside `cells`, and capacity_error if a device has
/// no room. The vector is then unchanged.
template <class T, element_function<std::int64_t, sharded_vector<T>> F>
void migrate(pool_base& pool, sharded_vector<T>& x, const partition& cells, F position_of) {
  detail::migrate_vectors(pool, x, cells, position_of, x);
}

/// Moves several vectors together. It also throws invalid_argument unless they line up.
template <zip_of_vectors Zip, element_function<std::int64_t, Zip> F>
void migrate(pool_base& pool, const Zip& zip, const partition& cells, F position_of) {
  zip.apply([&](auto&... vectors) {
    detail::migrate_vectors(pool, zip, cells, position_of, vectors...);
  });
}

YOKE_ACCEPTS(migrate,
             "(pool, writable sharded_vector or a zip of them, partition, f), where f takes "
             "an element, or each member of a zip, and returns a position.");

} // namespace yoke::inline YOKE_ABI
