#pragma once

#include <yoke/detail/runtime/exchange.hpp>
#include <yoke/detail/transfer/link_table.hpp>

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace yoke::detail::inline YOKE_ABI {

/// Carries out plain copies between peers, which need neither rounds nor staging. Each device's
/// thread issues the copies to it, so an all-to-all takes the host as long as one device's part.
class direct_copies {
public:
  std::vector<event> starts, ends; ///< By device, in its main stream and in its incoming one.

  /// Whether each flow is one copy, within a device or over a direct link.
  static bool apply(const exchange& e, link_table& links) {
    return e.wave_ends.empty() && std::ranges::all_of(e.flows, [&](const flow& f) {
             const std::size_t from = f.sources[0].device, to = f.targets[0].device;
             return f.sources.size() == 1 && f.targets.size() == 1 &&
                    (from == to || links.is_direct(from, to));
           });
  }

  /// Issues the copies, which start after the work that is in the main streams now. Those of at
  /// least `long_bytes` arrive in lanes, so that a busy sender does not hold up the rest.
  direct_copies(device_set& devices, link_table& links, std::span<const flow> flows,
                double long_bytes)
      : starts(devices.size()), ends(devices.size()), devices_(devices), flows_(flows) {
    devices.on(devices.everyone(), [&](device& d) { starts[d.index] = d.main().record(); });
    devices.on(devices.everyone(), [&](device& d) { receive(d, long_bytes); });
    for (const flow& f : flows)
      if (f.sources[0].device != f.targets[0].device)
        links.between(f.sources[0].device, f.targets[0].device).bytes += f.count * f.element_bytes;
  }

  /// Orders each main stream after the copies that read or write its device's memory.
  void join() {
    devices_.on(devices_.everyone(), [&](device& d) {
      for (const std::size_t other : devices_.everyone())
        if (other == d.index || std::ranges::any_of(flows_, between{d.index, other}))
          d.main().wait_for(ends[other]);
    });
  }

private:
  device_set& devices_;
  std::span<const flow> flows_;

  struct between {
    std::size_t from, to;
    bool operator()(const flow& f) const {
      return f.sources[0].device == from && f.targets[0].device == to;
    }
  };

  /// Each device starts with the sender after it, so that no two start with the same one.
  void receive(device& d, double long_bytes) {
    stream in = d.in();
    in.wait_for(starts[d.index]);
    std::size_t lanes = 0;
    for (std::size_t step = 0; step < devices_.size(); ++step) {
      const device& source = devices_[(d.index + step) % devices_.size()];
      bool has_waited = step == 0;
      for (const flow& f : flows_) {
        if (!between{source.index, d.index}(f)) continue;
        const std::size_t bytes = f.count * f.element_bytes;
        const bool has_lane = step > 0 && static_cast<double>(bytes) >= long_bytes;
        stream way = has_lane ? lane(d, lanes++) : in;
        if (has_lane || !std::exchange(has_waited, true)) way.wait_for(starts[source.index]);
        if (step > 0) {
          d.api.copy_from_peer(f.targets[0].data, source.info.ordinal, f.sources[0].data, bytes,
                               way.handle());
        } else if (f.targets[0].data != f.sources[0].data) {
          d.main().copy(f.targets[0].data, f.sources[0].data, bytes);
        }
      }
    }
    for (std::size_t k = 0; k < std::min(lanes, d.lanes.size()); ++k)
      in.wait_for(d.lanes[k]->record());
    ends[d.index] = in.record();
  }

  stream lane(device& d, std::size_t k) {
    std::optional<owned_stream>& own = d.lanes[k % d.lanes.size()];
    if (!own) own.emplace(d.events);
    if (k < d.lanes.size()) own->wait_for(starts[d.index]);
    return *own;
  }
};

} // namespace yoke::detail::inline YOKE_ABI
