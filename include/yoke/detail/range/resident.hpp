// Connects algorithms to the memory of vectors on the devices.
#pragma once

#include <yoke/container/sharded_vector.hpp>
#include <yoke/range/binder.hpp>

#include <memory>
#include <type_traits>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Says where the elements of a range lie, if they are contiguous on each device.
template <class R>
struct resident_traits {};

template <sharded_container R>
struct resident_traits<R> {
  static const shards& shards_of(const R& range) { return access::inside(range); }
};

/// A sharded_vector, a sharded_view, or a slice of one.
template <class R>
concept sharded_range = requires(R& r) { resident_traits<std::remove_cvref_t<R>>::shards_of(r); };

template <sharded_range R>
decltype(auto) shards_of(const R& range) {
  return resident_traits<R>::shards_of(range);
}

/// Allocates uninitialised shards. `what` names them in a capacity_error.
inline std::unique_ptr<storage> new_storage(pool_base& pool, const partition& where,
                                            std::size_t element_bytes, std::string_view what) {
  return std::make_unique<storage>(access::inside(pool), where, element_bytes, what);
}

/// Returns a vector that owns `elements`.
template <class T>
sharded_vector<T> vector_of(std::unique_ptr<storage> elements) {
  return access::make<sharded_vector<T>>(std::move(elements));
}

} // namespace YOKE_ABI
} // namespace yoke::detail
