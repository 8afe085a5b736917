#pragma once

#include <yoke/detail/plan/compilation.hpp>
#include <yoke/detail/plan/speed_curve.hpp>
#include <yoke/plan/partition.hpp>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <utility>
#include <vector>

namespace yoke::detail {

struct piece {
  std::size_t begin = 0, size = 0;
};

/// Hands out consecutive pieces of a job to whichever device asks. Not thread-safe.
///
/// A device's pieces start tiny and grow eightfold. They level off at a part of its share, which is
/// as fine as the cost of starting a piece allows, and halve towards the end.
class chunk_scheduler {
public:
  static constexpr double no_watchdog = 1e9;

  struct device_limits {
    double prior = 0;             ///< Relative speed before any timing; 0 to stay out.
    double latency = 0;           ///< Seconds.
    double longest = no_watchdog; ///< Seconds that one piece may take.
    std::size_t limit = 0;        ///< Items that fit at one time.
  };

  /// Items of `uneven` cost come in finer pieces.
  chunk_scheduler(const std::vector<device_limits>& limits, std::size_t items, std::size_t grain,
                  bool uneven)
      : items_(items), grain_(grain), uneven_(uneven) {
    for (const device_limits& p : limits)
      states_.push_back({.is = p, .active = p.prior > 0 && p.limit > 0});
  }

  [[nodiscard]] bool finished() const { return next_ == items_; }
  [[nodiscard]] bool is_active(std::size_t device) const { return states_[device].active; }

  /// The next piece for `device`. It is empty if the others would finish sooner without it: the
  /// device should ask again once a piece of its own has ended, and is out if it has none.
  piece take(std::size_t device);

  /// Tells what the oldest piece of `device` took.
  void ended(std::size_t device, std::size_t items, double seconds);

private:
  struct device_state {
    device_limits is;
    bool active = false, is_full = false;
    std::size_t pieces = 0;
    double clock = 0;               // Seconds that its ended pieces took.
    double rate = 0;                // Items a second, in the last of them.
    double done = 0, busy = 0;      // Items and seconds of those that filled it, or else the last.
    double fixed = no_watchdog;     // Seconds that a piece of no items would take, at most.
    double queued = 0, largest = 0; // Items.
    double unfilled = 0;            // The most items that took hardly longer than none.

    /// The first piece may have loaded a module, so it says nothing of speed.
    [[nodiscard]] bool is_timed() const { return pieces > 1; }
    /// What any piece costs, however small. Kernels may add much to the launch.
    [[nodiscard]] double overhead() const { return std::max(is.latency, is_timed() ? fixed : 0); }
    /// A mean over the job so far, which unlike `rate` can be compared between devices.
    [[nodiscard]] double speed(double scale) const {
      return is_timed() ? done / busy : is.prior * scale;
    }
  };

  /// The devices that are in, taken together.
  struct table {
    double scale = 1;           // What turns a prior into items a second.
    double speed = 0, rate = 0; // The sums of the seats'.
    double left = 0;            // Items, dealt or not, that have still to be done.
    double overhead = 0;        // The mean, weighted by speed.
  };

  std::vector<device_state> states_;
  std::size_t items_, grain_, next_ = 0;
  bool uneven_;

  [[nodiscard]] table table_at(double clock) const;

  [[nodiscard]] double size_for(const device_state& me, const table& all) const;
};

} // namespace yoke::detail

#if YOKE_DEFINITIONS

namespace yoke::detail {

YOKE_INLINE piece chunk_scheduler::take(std::size_t device) {
  device_state& me = states_[device];
  if (finished() || !me.active) return {};
  const table all = table_at(me.clock);
  const double wanted = std::min(size_for(me, all), static_cast<double>(items_ - next_));
  const std::size_t grains = std::max<std::size_t>(static_cast<std::size_t>(wanted) / grain_, 1);
  const std::size_t size = std::min({grains * grain_, me.is.limit, items_ - next_});

  const double mine = me.queued + static_cast<double>(size), speed = me.speed(all.scale);
  if (me.is_timed() && mine * (all.speed - speed) > (all.left - me.queued) * speed) {
    me.active = me.queued > 0;
    return {};
  }
  me.queued = mine;
  return {std::exchange(next_, next_ + size), size};
}

YOKE_INLINE void chunk_scheduler::ended(std::size_t device, std::size_t items, double seconds) {
  device_state& me = states_[device];
  const auto n = static_cast<double>(items);
  seconds = std::max(seconds, 1e-9);
  me.queued = std::max(me.queued - n, 0.0);
  me.largest = std::max(me.largest, n);
  me.rate = n / seconds;
  me.clock += seconds;
  if (++me.pieces == 1) return;
  me.fixed = std::min(me.fixed, seconds);
  if (!me.is_full) {
    me.is_full = seconds > 1.5 * me.overhead();
    if (!me.is_full && me.pieces > 2) me.unfilled = n;
    if (me.is_full && n > me.done)
      me.fixed = std::min(me.fixed, intercept(me.done, me.busy, n, seconds));
    me.done = me.busy = 0;
  }
  me.done += n;
  me.busy += seconds;
}

YOKE_INLINE chunk_scheduler::table chunk_scheduler::table_at(double clock) const {
  table all{.left = static_cast<double>(items_ - next_)};
  double speeds = 0, priors = 0;
  for (const device_state& s : states_) {
    if (!s.is_timed()) continue;
    speeds += s.speed(0);
    priors += s.is.prior;
  }
  if (priors > 0) all.scale = speeds / priors;
  for (const device_state& s : states_) {
    if (!s.active) continue;
    all.speed += s.speed(all.scale);
    all.rate += s.rate;
    all.left += std::max(s.queued - std::max(clock - s.clock, 0.0) * s.rate, 0.0);
    all.overhead += s.speed(all.scale) * s.overhead();
  }
  all.overhead /= all.speed;
  return all;
}

YOKE_INLINE double chunk_scheduler::size_for(const device_state& me, const table& all) const {
  // Either measure can flatter a device that has had cheaper items than the others.
  const double share =
      std::min(me.speed(all.scale) / all.speed, me.is_timed() ? me.rate / all.rate : 1);
  const double whole = static_cast<double>(items_) * share;
  if (me.pieces == 0) // With a watchdog, nothing may be assumed of what an item costs.
    return me.is.longest < no_watchdog ? 1 : whole / (uneven_ ? 4096 : 512);
  // A slow device starts pieces as often as the rest, though that costs it more: its time is worth
  // little, and one long piece of costly items would hold up the job.
  const double level =
      uneven_ ? std::clamp(100 * all.overhead * me.rate, whole / 256, whole / 24) : whole / 4;
  const double due = all.left * share - me.queued;
  const double worth_starting = me.rate * std::max(3 * me.overhead(), me.busy / 256);
  const double size = std::max(std::min(std::max(level, me.unfilled), due / 2), worth_starting);
  return std::min({size, 8 * me.largest, me.rate * me.is.longest});
}

} // namespace yoke::detail
#endif
