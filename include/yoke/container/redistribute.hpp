#pragma once

#include <yoke/container/sharded_vector.hpp>
#include <yoke/detail/container/all_to_all.hpp>
#include <yoke/detail/container/ragged_storage.hpp>
#include <yoke/detail/util/compilation.hpp>

#include <memory>
#include <span>
#include <vector>

namespace yoke::detail::inline YOKE_ABI {

/// Moves each vector to its `next` partition. If it throws, none has moved.
void move_vectors(runtime& pool, std::span<storage* const> vectors,
                  std::span<const partition> next);

} // namespace yoke::detail::inline YOKE_ABI

namespace yoke::inline YOKE_ABI {

/// A sharded_vector, a sharded_matrix or a ragged_vector.
template <class X>
concept owning_container = detail::access::owns_shards<X>;

/// A sharded_matrix or a ragged_vector.
template <class X>
concept row_container = detail::access::has_rows<std::remove_cvref_t<X>>;

/// Moves a vector's elements, or the rows of a matrix or a ragged vector, to the partition `where`,
/// keeping their order. It does not wait.
///
/// A device whose shard changes needs memory for the old and the new at once, or this throws
/// capacity_error. Throws invalid_argument if `where` does not suit the pool and the vector's
/// length, or if the vector belongs to another pool. The vector is then unchanged.
template <class T, template <class...> class Container, class... Rest>
  requires owning_container<Container<T, Rest...>>
void redistribute(pool_base& pool, Container<T, Rest...>& x, const partition& where) {
  detail::runtime& runtime = detail::runtime_of(pool);
  const auto lock = runtime.lock();
  detail::storage* const vector = &detail::access::inside(x);
  vector->require_pool(runtime);
  detail::require_devices(where, runtime.size());
  if (where.total() != x.size())
    throw invalid_argument(
        detail::text({"the partition ", detail::partition_text(where), " has ", where.total(),
                      " items, but the vector has ", x.size(), "."}));
  detail::move_vectors(runtime, {&vector, 1}, {&where, 1});
}

} // namespace yoke::inline YOKE_ABI

#if YOKE_DEFINITIONS

namespace yoke::detail::inline YOKE_ABI {

/// Returns `next` with a count of 0 for the devices that keep exactly the elements they have.
inline partition changed_shards(const partition& now, const partition& next) {
  std::vector<std::size_t> counts = next.counts();
  for (std::size_t d = 0; d < counts.size(); ++d)
    if (now.offset(d) == next.offset(d) && now.counts()[d] == counts[d]) counts[d] = 0;
  return partition(std::move(counts));
}

YOKE_INLINE void move_vectors(runtime& pool, std::span<storage* const> vectors,
                              std::span<const partition> next) {
  std::vector<std::unique_ptr<storage>> fresh;
  exchange copies;
  for (std::size_t v = 0; v < vectors.size(); ++v) {
    const storage& old = *vectors[v];
    const partition changed = changed_shards(old.partition, next[v]);
    constexpr const char* what =
        "redistributing, which keeps the old shards until the new are full,";
    if (old.values) {
      const storage& values = *old.values;
      storage& made =
          *fresh.emplace_back(ragged_storage(old.owner, old.row_offsets, next[v], changed,
                                             old.element_bytes, values.element_bytes, what));
      made.next_values = values_of_rows(old.row_offsets, next[v]);
      gather_shards(copies, values, *made.values, made.next_values);
    } else {
      gather_shards(copies, old,
                    *fresh.emplace_back(
                        std::make_unique<storage>(old.owner, changed, old.element_bytes, what)),
                    next[v]);
    }
    fresh.back()->join_layout(old, next[v]);
  }
  pool.send("redistribute", copies);
  for (std::size_t v = 0; v < vectors.size(); ++v)
    vectors[v]->adopt(*fresh[v], next[v]);
}

} // namespace yoke::detail::inline YOKE_ABI
#endif
