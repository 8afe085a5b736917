#pragma once

#include <yoke/algorithm/all_gather.hpp>
#include <yoke/detail/algorithm/copy.hpp>
#include <yoke/detail/algorithm/transform.hpp>

#include <concepts>

namespace yoke {
inline namespace YOKE_ABI {

/// Copies between the host and the devices, either way, or between vectors of any two partitions.
/// Elements of another type are converted, and then vectors must line up, as views must.
///
/// It waits only if `out` is on the host. Throws invalid_argument if the lengths differ or the
/// ranges overlap, and what chunk_loop::run throws.
template <input_range In, output_range Out>
  requires std::convertible_to<range_value_t<In>, range_value_t<Out>> ||
           (detail::is_number<range_value_t<In>> && detail::is_number<range_value_t<Out>>)
void copy(pool_base& pool, const In& in, Out&& out) {
  using namespace detail;
  using target = std::remove_reference_t<Out>;
  constexpr bool is_one_type = std::is_same_v<value_t<In>, value_t<Out>>;
  if constexpr (is_one_type && sharded_range<In> && sharded_range<target>) {
    copy_shards(pool, shards_of(in), shards_of(out));
  } else if constexpr (is_one_type && host_range<const In> && sharded_range<target>) {
    copy_from_host(pool, std::data(in), std::size(in), shards_of(out), false);
  } else if constexpr (is_one_type && sharded_range<In> && host_range<target>) {
    copy_into_host(pool, shards_of(in), std::data(out), std::size(out), false);
  } else {
    transform_range(pool, "copy", in, out, unchanged{});
  }
}

/// Writes every copy of `g` from a host range, from a vector on the devices as all_gather does, or
/// from each device's own copy of another replicated buffer. The elements have one type.
///
/// It does not wait. Throws invalid_argument if the lengths differ or the buffers overlap.
template <class In, detail::writable_copies G>
  requires detail::contiguous_of<const In, detail::copy_value_t<G>>
void copy(pool_base& pool, const In& in, G&& g) {
  using namespace detail;
  if constexpr (host_range<const In>) {
    copy_from_host(pool, std::data(in), std::size(in), copies_of(g), true);
  } else if constexpr (sharded_range<In>) {
    all_gather(pool, in, g);
  } else {
    copy_own_parts(pool, copies_of(in), copies_of(g), true);
  }
}

/// Copies a replicated buffer to a host range, from device 0's copy, or to a vector on the devices,
/// each of which takes its shard from its own copy. The elements have one type.
///
/// It waits only if `out` is on the host. Throws invalid_argument if the lengths differ or the
/// buffers overlap.
template <detail::replicated_range G, output_range Out>
  requires detail::contiguous_of<std::remove_reference_t<Out>, detail::copy_value_t<G>>
void copy(pool_base& pool, const G& g, Out&& out) {
  using namespace detail;
  if constexpr (sharded_range<Out>) {
    copy_own_parts(pool, copies_of(g), shards_of(out), false);
  } else {
    copy_into_host(pool, copies_of(g), std::data(out), std::size(out), true);
  }
}

YOKE_ACCEPTS(copy, "(pool, range, writable range) with elements that convert, or a replicated on "
                   "either side with elements of one type." YOKE_RANGES);

} // namespace YOKE_ABI
} // namespace yoke
