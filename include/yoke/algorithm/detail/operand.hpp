// One description for every kind of range that an algorithm takes.
#pragma once

#include <yoke/algorithm/detail/overlap.hpp>
#include <yoke/container/indices.hpp>
#include <yoke/container/sharded_vector.hpp>
#include <yoke/container/sharded_view.hpp>

#include <thrust/iterator/counting_iterator.h>

#include <array>
#include <cstddef>
#include <type_traits>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// The elements of a range, const if they cannot be written.
template <class R>
struct elements_of {};
template <host_range R>
struct elements_of<R> : std::type_identity<pointee_t<R>> {};
template <class R>
  requires requires(R& r, const shard& s) {
    r.partition();
    r.on(s);
  }
struct elements_of<R> : std::type_identity<typename decltype(std::declval<R&>().on(
                            std::declval<shard&>()))::element_type> {};

template <class R>
concept numbered = std::is_same_v<std::remove_cvref_t<R>, indices> ||
                   std::is_same_v<std::remove_cvref_t<R>, placed_indices>;
template <numbered R>
struct elements_of<R> : std::type_identity<const std::size_t> {};

template <class R>
using element_t = typename elements_of<std::remove_reference_t<R>>::type;
template <class R>
using value_t = std::remove_const_t<element_t<R>>;

/// A sharded_vector, a sharded_view, yoke::indices or a contiguous host range.
template <class R>
concept input_range = requires { typename element_t<R>; };
template <class R>
concept stored_range = input_range<R> && !numbered<R>;
template <class R>
concept sharded_range = stored_range<R> && !host_range<std::remove_reference_t<R>>;
template <class R>
concept output_range = input_range<R> && !std::is_const_v<element_t<R>>;

template <class F, class R>
concept comparator = functor<F, bool, const value_t<R>&, const value_t<R>&>;

/// A range with its type erased.
struct column {
  std::size_t size = 0, element_bytes = 0;
  const shards* resident = nullptr;
  std::byte* host = nullptr;
  const workload* work = nullptr; ///< Of indices.
  const placed_indices* partition = nullptr;
  bool reads = true, writes = false;
  std::size_t slot = 0; ///< Its place among the columns of a sweep.

  [[nodiscard]] bool is_on_host() const { return resident == nullptr && work == nullptr; }
  [[nodiscard]] memory_extent extent() const {
    return resident != nullptr ? memory_extent(*resident)
                               : memory_extent(host, size, element_bytes);
  }
};

/// Consecutive items that are on one device now.
struct chunk {
  shard& s;
  device& d;
  std::size_t first, size;
  bool is_last; ///< Of this piece.
  std::array<std::byte*, 3> data;
};

template <class T>
struct stored_column : column {
  [[nodiscard]] T* at(const chunk& c) const { return reinterpret_cast<T*>(c.data[slot]); }
};

using index_iterator = thrust::counting_iterator<std::size_t, thrust::use_default,
                                                 thrust::use_default, std::ptrdiff_t>;

struct index_column : column {
  [[nodiscard]] static index_iterator at(const chunk& c) { return index_iterator(c.first); }
};

/// `T` is the range's element type, const if it is only read.
template <class T, class R>
auto column_of(R& range, bool reads) {
  if constexpr (std::is_same_v<std::remove_const_t<R>, placed_indices>) {
    return index_column{{.size = range.split.total(), .work = &range.work, .partition = &range}};
  } else if constexpr (numbered<R>) {
    return index_column{{.size = range.size(), .work = &range.work()}};
  } else {
    stored_column<T> c;
    c.size = std::size(range);
    c.element_bytes = sizeof(T);
    c.reads = reads;
    c.writes = !std::is_const_v<T>;
    if constexpr (host_range<R>) {
      c.host = reinterpret_cast<std::byte*>(const_cast<std::remove_const_t<T>*>(std::data(range)));
    } else {
      c.resident = &access::inside(range);
    }
    return c;
  }
}

template <class R>
auto reading(const R& range) {
  return column_of<const value_t<const R>>(range, true);
}
template <class R>
auto writing(R& range) {
  return column_of<element_t<R>>(range, false);
}
template <class R>
auto updating(R& range) {
  return column_of<element_t<R>>(range, true);
}

} // namespace YOKE_ABI
} // namespace yoke::detail
