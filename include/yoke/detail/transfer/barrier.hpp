#pragma once

#include <yoke/detail/device/device.hpp>

#include <cstddef>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Orders streams of several devices after points in all of them, with a number of CUDA calls that
/// is linear in the devices.
class barrier {
public:
  explicit barrier(std::size_t devices) : arrivals_(2 * devices) {}

  /// Adds the work so far in a stream of `d`. Call it on that device's thread, for at most two
  /// streams.
  const event& arrive(const device& d, stream& s) {
    return arrivals_[2 * d.index + (arrivals_[2 * d.index] ? 1 : 0)] = s.record();
  }

  /// Makes the arrivals the points to wait for. Returns whether there are so many that they should
  /// be merged.
  bool close() {
    constexpr std::size_t most_points = 4;
    points_.clear();
    for (event& arrival : arrivals_)
      if (arrival) points_.push_back(std::move(arrival));
    return points_.size() > most_points;
  }

  /// Replaces the points with one in `s`, which follows them all. Call it on that device's thread.
  void merge(stream& s) {
    s.wait_for(points_);
    points_.assign(1, s.record());
  }

  /// Returns what the last `close` made. Devices may arrive again while others wait for these.
  [[nodiscard]] const std::vector<event>& points() const noexcept { return points_; }

private:
  std::vector<event> arrivals_, points_;
};

} // namespace YOKE_ABI
} // namespace yoke::detail
