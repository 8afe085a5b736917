// Connects algorithms to the memory of vectors on the devices.
#pragma once

#include <yoke/container/replicated.hpp>
#include <yoke/container/sharded_vector.hpp>
#include <yoke/range/binder.hpp>

#include <memory>
#include <type_traits>

namespace yoke::detail::inline YOKE_ABI {

/// Says where the elements of a range lie, if they are contiguous on each device.
template <class R>
struct resident_traits {};

template <sharded_container R>
struct resident_traits<R> {
  static const shards& shards_of(const R& range) { return access::inside(range); }
  static std::shared_ptr<const window> follow(const R& range) { return window_on(range); }
};

template <class R>
concept is_resident = requires(R& r) { resident_traits<std::remove_cvref_t<R>>::shards_of(r); };

template <is_resident R>
decltype(auto) shards_of(const R& range) {
  return resident_traits<R>::shards_of(range);
}

/// Returns the rows of a matrix, each as one element.
template <row_container Rows>
const shards& shards_of_rows(const Rows& rows) {
  return access::inside(rows);
}

/// Returns the copies of a replicated buffer.
template <class Buffer>
const shards& copies_of(const Buffer& g) {
  return access::inside(g);
}

/// Allocates uninitialised shards. `what` names them in a capacity_error.
inline std::unique_ptr<storage> new_storage(pool_base& pool, const partition& where,
                                            std::size_t element_bytes, std::string_view what) {
  return std::make_unique<storage>(access::inside(pool), where, element_bytes, what);
}

} // namespace yoke::detail::inline YOKE_ABI
