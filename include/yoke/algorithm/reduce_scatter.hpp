#pragma once

#include <yoke/algorithm/detail/collective.hpp>
#include <yoke/algorithm/detail/operand.hpp>

#include <yoke/plan/throughput_weighted.hpp>

#include <optional>

namespace yoke::detail {
inline namespace YOKE_ABI {

template <class T, class Op>
void scatter_reduction(collective_call& call, const shards& copies, const shards& pieces, Op op) {
  require_one_length("reduce_scatter", copies.partition.counts()[0], pieces.partition.total());
  check_overlap("reduce_scatter", pieces, {copies, true});
  for (std::size_t d = 0; d < pieces.data.size(); ++d)
    call.add_reduction<T>(copies, pieces.partition.offset(d), pieces.partition.counts()[d],
                          {{d, pieces.at(d)}}, op);
  call.run("reduce_scatter");
}

/// Reduces a window at a time, into the memory that each device keeps back for temporaries.
template <class G, class Op>
void reduce_to_memory(pool_base& pool, const G& g, Op op, const partition* used, void* result) {
  using T = copy_value_t<G>;
  collective_call whole(pool, used);
  const shards& copies = whole.own(g);
  if (pool.size() == 1 && (used == nullptr || used->total() > 0))
    return copies.download(result, copies.partition, memory_kind::pageable);
  runtime& owner = *copies.owner;
  const device_span devices = owner.infos();
  std::size_t most = g.size();
  for (std::size_t d = 0; d < owner.size(); ++d)
    most =
        std::min(most, std::max<std::size_t>(owner.properties(d).staging_bytes / 4 / sizeof(T), 1));
  workload window;
  window.streamed = true; // So that a card on a slow link downloads little.
  const std::vector<buffer> rooms = owner.allocate_scratch(most * sizeof(T));
  shards pieces{copies.owner, {}, sizeof(T), std::vector<std::byte*>(devices.size())};
  for (std::size_t d = 0; d < rooms.size(); ++d)
    pieces.data[d] = rooms[d].get();
  for (std::size_t first = 0; first < g.size(); first += most) {
    window.items = std::min(most, g.size() - first);
    pieces.partition = plan(throughput_weighted{}, devices, window);
    collective_call call(pool, used);
    for (std::size_t d = 0; d < devices.size(); ++d)
      call.add_reduction<T>(copies, first + pieces.partition.offset(d),
                            pieces.partition.counts()[d], {{d, pieces.at(d)}}, op);
    call.run("reduce_to_host");
    pieces.download(static_cast<T*>(result) + first, pieces.partition, memory_kind::pageable);
  }
}

} // namespace YOKE_ABI
} // namespace yoke::detail

namespace yoke {
inline namespace YOKE_ABI {

/// Combines the copies of `g` element by element into `x`, whose shards may be uneven.
/// With `used`, only the devices that had items are read. Stream-ordered.
template <detail::replicated_range G, detail::output_range X, detail::combines<G> Op>
  requires detail::sharded_range<X> && std::is_same_v<detail::value_t<X>, detail::copy_value_t<G>>
void reduce_scatter(pool_base& pool, const G& g, X&& x, Op op,
                    const std::optional<partition>& used = {}) {
  detail::collective_call call(pool, used ? &*used : nullptr);
  detail::scatter_reduction<detail::value_t<X>>(call, call.own(g), call.own(x), op);
}

/// Combines the copies into that of device `root`, and leaves the others. Stream-ordered.
template <detail::writable_copies G, detail::combines<G> Op>
void reduce(pool_base& pool, G&& g, Op op, std::size_t root,
            const std::optional<partition>& used = {}) {
  detail::collective_call call(pool, used ? &*used : nullptr);
  const detail::shards& copies = call.written("reduce", g);
  detail::require_device(root, pool.size());
  call.add_reduction<detail::copy_value_t<G>>(copies, 0, g.size(), {{root, copies.at(root)}}, op);
  call.run("reduce");
}

/// Combines the copies, on the devices, into a vector on the host. They stay as they are.
template <detail::replicated_range G, detail::combines<G> Op>
[[nodiscard]] std::vector<detail::copy_value_t<G>>
reduce_to_host(pool_base& pool, const G& g, Op op, const std::optional<partition>& used = {}) {
  return detail::filled_vector<detail::copy_value_t<G>>(g.size(), [&](void* result) {
    detail::reduce_to_memory(pool, g, op, used ? &*used : nullptr, result);
  });
}

} // namespace YOKE_ABI
} // namespace yoke
