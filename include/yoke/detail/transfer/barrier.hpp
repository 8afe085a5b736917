#pragma once

#include <yoke/detail/device/device_set.hpp>

#include <cstddef>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Orders streams of several devices after points in all of them, with a number of CUDA calls that
/// is linear in the devices.
class barrier {
public:
  explicit barrier(device_set& devices) : devices_(devices), arrivals_(2 * devices.size()) {}

  /// Adds the work so far in a stream of `d`. Call it on that device's thread, for at most two
  /// streams.
  const event& arrive(const device& d, stream& s) {
    return arrivals_[2 * d.index + (arrivals_[2 * d.index] ? 1 : 0)] = s.record();
  }

  /// Makes the arrivals the points to wait for. If there are many, the main stream of device `hub`
  /// merges them into one.
  void close(std::size_t hub) {
    constexpr std::size_t most_points = 4;
    points_.clear();
    for (event& arrival : arrivals_)
      if (arrival) points_.push_back(std::move(arrival));
    if (points_.size() <= most_points) return;
    devices_.on(hub, [&](device& d) {
      d.main.wait_for(points_);
      points_.assign(1, d.main.record());
    });
  }

  /// Returns what the last `close` made. Devices may arrive again while others wait for these.
  [[nodiscard]] const std::vector<event>& points() const noexcept { return points_; }

private:
  device_set& devices_;
  std::vector<event> arrivals_, points_;
};

} // namespace YOKE_ABI
} // namespace yoke::detail
