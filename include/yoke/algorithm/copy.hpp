#pragma once

#include <yoke/algorithm/detail/transform_chunk.hpp>
#include <yoke/container/redistribute.hpp>

#include <concepts>

namespace yoke {
inline namespace YOKE_ABI {

/// Copies between the host and the devices, either way, or between vectors of any two partitions.
/// Elements of another type are converted, and then vectors must line up.
template <detail::input_range In, detail::output_range Out>
  requires std::convertible_to<detail::value_t<In>, detail::value_t<Out>> ||
           (detail::is_number<detail::value_t<In>> && detail::is_number<detail::value_t<Out>>)
void copy(pool_base& pool, const In& in, Out&& out) {
  using namespace detail;
  if constexpr (!std::is_same_v<value_t<In>, value_t<Out>> || !stored_range<In> ||
                !(sharded_range<In> || sharded_range<Out>)) {
    transform_columns(pool, "copy", out, unchanged{}, reading(in));
  } else {
    const column from = reading(in), to = writing(out);
    runtime& devices = runtime_of(pool);
    const auto lock = devices.lock();
    require_one_length("copy", from.size, to.size);
    for (const shards* side : {from.resident, to.resident})
      if (side != nullptr) side->require_pool(devices);
    check_overlap("copy", to.extent(), from.extent());
    if constexpr (!sharded_range<In>) {
      to.resident->upload(from.host, false);
    } else if constexpr (!sharded_range<Out>) {
      from.resident->download(to.host, from.resident->partition,
                              devices.host_kind(to.host, to.size * to.element_bytes));
    } else {
      exchange copies;
      for (std::size_t d = 0; d < devices.size(); ++d)
        gather_range(copies, *from.resident, to.resident->partition.offset(d),
                     to.resident->partition.counts()[d], {d, to.resident->at(d)});
      devices.send("copy", copies);
    }
  }
}

} // namespace YOKE_ABI
} // namespace yoke
