// Finds the cards that share one link to the host, as those behind a PCIe switch do.
#pragma once

#include <yoke/detail/device/device_set.hpp>
#include <yoke/detail/plan/compilation.hpp>

#include <algorithm>
#include <array>
#include <cstddef>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Returns whether uploads to both GPUs at once take much longer than to each alone.
YOKE_ON_DEMAND
bool slow_each_other(device& a, device& b) {
  constexpr int copies = 4;
  const std::array pair{&a, &b};
  std::array<const std::byte*, 2> sources{};
  for (std::size_t i = 0; i < 2; ++i) {
    sources[i] = pair[i]->link.outgoing(pair[i]->main).data;
    static_cast<void>(pair[i]->mem.staging());
    pair[i]->main.synchronize();
  }
  for (int tries = 0; tries < 3; ++tries) { // A stall on the host looks the same, but only once.
    const std::array starts{a.main.record_timed(), b.main.record_timed()};
    for (std::size_t i = 0; i < 2 * std::size_t{copies}; ++i)
      pair[i % 2]->main.copy(pair[i % 2]->mem.staging(), sources[i % 2], pair[i % 2]->probe_bytes);
    const std::array stops{a.main.record_timed(), b.main.record_timed()};
    double slowdown = 0;
    for (std::size_t i = 0; i < 2; ++i) {
      stops[i].wait();
      slowdown =
          std::max(slowdown, stops[i].seconds_after(starts[i]) / (copies * pair[i]->probe_seconds));
    }
    if (slowdown < 1.4) return false;
  }
  return true;
}

/// Returns, for each device, the lowest device that shares its uplink. It waits. A card that is
/// much slower than another takes little from it, so such pairs are not tried.
YOKE_ON_DEMAND
std::vector<std::size_t> find_uplinks(device_set& devices) {
  std::vector<std::size_t> lowest(devices.everyone().begin(), devices.everyone().end());
  devices.on_coordinator([&](device&) {
    for (std::size_t b = 0; b < devices.size(); ++b)
      for (std::size_t a = 0; a < b && lowest[b] == b; ++a) {
        const auto [slow, fast] =
            std::minmax(devices[a].info.link_bandwidth, devices[b].info.link_bandwidth);
        if (lowest[a] == a && devices[a].is_link_measured() && devices[b].is_link_measured() &&
            fast < 2.5 * slow && slow_each_other(devices[a], devices[b]))
          lowest[b] = a;
      }
  });
  return lowest;
}

} // namespace YOKE_ABI
} // namespace yoke::detail
