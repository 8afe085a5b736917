#pragma once

#include <yoke/detail/device/device_set.hpp>
#include <yoke/detail/plan/compilation.hpp>
#include <yoke/detail/plan/function_ref.hpp>

#include <algorithm>
#include <cstddef>
#include <deque>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// The background work that has been issued and not yet joined. It is numbered from 1, and runs in
/// that order.
class background_queue {
public:
  explicit background_queue(device_set& devices) : devices_(devices) {}

  /// Whether background work is being issued now.
  [[nodiscard]] bool is_open() const noexcept { return is_open_; }

  /// Calls `work` while every device uses its background streams, and returns the work's number.
  YOKE_ON_DEMAND
  std::size_t issue(function_ref<void()> work);

  /// Orders the main streams after that work and all before it. Returns whether any was pending.
  bool join(std::size_t number);

  /// Blocks until all of it has ended. Call it where events may be used.
  void wait();

private:
  device_set& devices_;
  std::deque<event> ends_; // For each pending work, oldest first, an event on each device.
  std::size_t issued_ = 0, joined_ = 0;
  bool is_open_ = false;

  YOKE_ON_DEMAND
  void close();

  void drop_through(std::size_t number) noexcept;
};

} // namespace YOKE_ABI
} // namespace yoke::detail

#if YOKE_DEFINITIONS

namespace yoke::detail {
inline namespace YOKE_ABI {

YOKE_INLINE_ON_DEMAND
std::size_t background_queue::issue(function_ref<void()> work) {
  if (is_open_) { // It is part of the work around it.
    work();
    return issued_;
  }
  devices_.on(devices_.everyone(), [](device& d) { d.prepare_background(); });
  ends_.resize(ends_.size() + devices_.size());
  ++issued_;
  is_open_ = true;
  for (const std::size_t i : devices_.everyone()) {
    devices_[i].swap_streams();
    devices_[i].mem.enter_background();
  }
  try {
    work();
  } catch (...) {
    close();
    join(issued_);
    throw;
  }
  close();
  return issued_;
}

YOKE_INLINE_ON_DEMAND
void background_queue::close() {
  const std::size_t first = ends_.size() - devices_.size();
  const auto restore = [&] {
    is_open_ = false;
    for (const std::size_t i : devices_.everyone()) {
      devices_[i].swap_streams();
      devices_[i].mem.leave_background(ends_[first + i]);
    }
  };
  try {
    devices_.on(devices_.everyone(), [&](device& d) { ends_[first + d.index] = d.main.record(); });
  } catch (...) { // Every stream has been drained.
    restore();
    throw;
  }
  restore();
}

YOKE_INLINE bool background_queue::join(std::size_t number) {
  number = std::min(number, issued_);
  // Background work follows all earlier such work already, and its own ticket will join both.
  if (number <= joined_ || is_open_) return false;
  const std::size_t first = (number - joined_ - 1) * devices_.size();
  devices_.on(devices_.everyone(), [&](device& d) { d.main.wait_for(ends_[first + d.index]); });
  drop_through(number);
  return true;
}

YOKE_INLINE void background_queue::wait() {
  if (is_open_ || ends_.empty()) return; // While it is open, the main streams follow all work.
  for (std::size_t i = ends_.size() - devices_.size(); i < ends_.size(); ++i)
    ends_[i].wait();
  drop_through(issued_);
}

YOKE_INLINE void background_queue::drop_through(std::size_t number) noexcept {
  ends_.erase(ends_.begin(),
              ends_.begin() + static_cast<std::ptrdiff_t>((number - joined_) * devices_.size()));
  joined_ = number;
  for (std::size_t i = 0; ends_.empty() && i < devices_.size(); ++i)
    devices_[i].mem.forget_background();
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
