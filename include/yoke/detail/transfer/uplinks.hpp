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

/// Returns the seconds that a few uploads take on the slowest of some GPUs, which all run at once.
YOKE_ON_DEMAND
double upload_seconds(std::initializer_list<device*> gpus, std::size_t bytes) {
  constexpr int copies = 4;
  std::vector<const std::byte*> sources;
  for (device* d : gpus) {
    sources.push_back(d->link.outgoing(d->main).data);
    static_cast<void>(d->mem.staging());
    d->main.synchronize();
  }
  std::vector<event> starts, stops;
  for (device* d : gpus)
    starts.push_back(d->main.record_timed());
  for (std::size_t i = 0; i < copies * gpus.size(); ++i) {
    device& d = *gpus.begin()[i % gpus.size()];
    d.main.copy(d.mem.staging(), sources[i % gpus.size()], bytes);
  }
  for (device* d : gpus)
    stops.push_back(d->main.record_timed());
  double longest = 0;
  for (std::size_t i = 0; i < stops.size(); ++i) {
    stops[i].wait();
    longest = std::max(longest, stops[i].seconds_after(starts[i]));
  }
  return longest;
}

/// Returns whether uploads to both GPUs at once take much longer than to each alone. The pool's own
/// measurements cannot tell, since it makes them all at once.
YOKE_ON_DEMAND
bool slow_each_other(device& a, device& b) {
  const std::size_t bytes = std::min(a.probe_bytes, b.probe_bytes);
  for (int tries = 0; tries < 3; ++tries) { // A stall on the host looks the same, but only once.
    const double alone = std::max(upload_seconds({&a}, bytes), upload_seconds({&b}, bytes));
    if (upload_seconds({&a, &b}, bytes) < 1.4 * alone) return false;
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
