#pragma once

#include <yoke/plan/compilation.hpp>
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
/// A device's pieces double until its time grows with their size, which shows that it is full.
/// Then they stay a small part of the job, in items and in time, and shrink towards the end.
class dealer {
public:
  static constexpr double no_watchdog = 1e9;

  struct player {
    double prior = 0;             ///< Relative speed before any timing; 0 to stay out.
    double latency = 0;           ///< Seconds.
    double longest = no_watchdog; ///< Seconds that one piece may take.
    std::size_t limit = 0;        ///< Items that fit at one time.
  };

  /// Items of `uneven` cost come in finer pieces.
  dealer(const std::vector<player>& players, std::size_t items, std::size_t grain, bool uneven)
      : items_(items), grain_(grain), uneven_(uneven) {
    for (const player& p : players)
      seats_.push_back({.is = p, .active = p.prior > 0 && p.limit > 0});
  }

  [[nodiscard]] bool finished() const { return next_ == items_; }
  [[nodiscard]] bool is_in(std::size_t device) const { return seats_[device].active; }

  /// The next piece for `device`. It is empty if the others would finish sooner without it: the
  /// device should ask again once a piece of its own has ended, and is out if it has none.
  piece take(std::size_t device);

  /// Tells what the oldest piece of `device` took.
  void ended(std::size_t device, std::size_t items, double seconds);

private:
  struct seat {
    player is;
    bool active = false;
    std::size_t pieces = 0;
    double rate = 0, busy = 0;                         // Items a second; seconds so far.
    double queued = 0, last_taken = 0, last_ended = 0; // Items.
    double smallest = 0;                               // Items below which it is not full.
    double flat = 0;   // Seconds of the first piece whose time did not grow with its size.
    double growth = 2; // 1 once it is known to be full.

    /// What any piece costs, however small. Kernels may add much to the launch.
    [[nodiscard]] double overhead() const { return std::max(is.latency, flat); }
    [[nodiscard]] double speed(double scale) const { return pieces > 1 ? rate : is.prior * scale; }
  };

  std::vector<seat> seats_;
  std::size_t items_, grain_, next_ = 0;
  bool uneven_;

  /// What turns a prior into items a second.
  [[nodiscard]] double timed_scale() const;

  [[nodiscard]] double size_for(const seat& me, double share, double left) const;
};

} // namespace yoke::detail

#if YOKE_DEFINITIONS

namespace yoke::detail {

YOKE_INLINE piece dealer::take(std::size_t device) {
  seat& me = seats_[device];
  if (finished() || !me.active) return {};
  const double scale = timed_scale();
  double others = 0, others_queued = 0;
  for (const seat& other : seats_) {
    if (!other.active || &other == &me) continue;
    others += other.speed(scale);
    others_queued += other.queued;
  }
  const auto left = static_cast<double>(items_ - next_);
  const double share = me.speed(scale) / (me.speed(scale) + others);
  const double wanted = std::min(size_for(me, share, left), left);
  const std::size_t grains = std::max<std::size_t>(static_cast<std::size_t>(wanted) / grain_, 1);
  const std::size_t size = std::min({grains * grain_, me.is.limit, items_ - next_});

  const double mine = me.queued + static_cast<double>(size);
  if (me.pieces > 1 && mine * others > (left + others_queued) * me.rate) {
    me.active = me.queued > 0;
    return {};
  }
  me.queued = mine;
  me.last_taken = static_cast<double>(size);
  return {std::exchange(next_, next_ + size), size};
}

YOKE_INLINE void dealer::ended(std::size_t device, std::size_t items, double seconds) {
  seat& me = seats_[device];
  const auto n = static_cast<double>(items);
  const double rate = n / std::max(seconds, 1e-9);
  // The first piece may have loaded a module, so it is compared with nothing.
  if (++me.pieces > 2 && me.growth > 1) {
    const double grew = n / me.last_ended, gain = rate / me.rate;
    if (grew > 1 && gain > std::sqrt(grew)) {
      if (me.flat == 0) me.flat = seconds;
      me.smallest = n;
      me.growth = 4;
    } else {
      me.growth = 1;
    }
  }
  if (me.pieces > 1) me.busy += seconds;
  me.queued = std::max(me.queued - n, 0.0);
  me.last_ended = n;
  me.rate = rate;
}

YOKE_INLINE double dealer::timed_scale() const {
  double rates = 0, priors = 0;
  for (const seat& s : seats_) {
    if (s.pieces < 2) continue;
    rates += s.rate;
    priors += s.is.prior;
  }
  return priors > 0 ? rates / priors : 1;
}

YOKE_INLINE double dealer::size_for(const seat& me, double share, double left) const {
  const double whole_share = static_cast<double>(items_) * share;
  // With a watchdog, nothing may be assumed of what an item costs.
  if (me.last_taken == 0)
    return me.is.longest < no_watchdog ? 1 : whole_share / (uneven_ ? 8192 : 1024);
  double size = me.last_taken * me.growth;
  if (me.growth == 1) {
    size = uneven_ ? std::min(whole_share / 128, me.rate * me.busy / 16) : whole_share / 16;
    size = std::min(std::max(size, 16 * me.rate * me.overhead()), 4 * me.last_taken);
  }
  const double shortest =
      std::max(2 * me.overhead(), me.busy / 128); // Finer would only add starts.
  size = std::min(size, std::max(left * share / 3, me.rate * shortest));
  size = std::max(size, me.smallest);
  return me.rate > 0 ? std::min(size, me.rate * me.is.longest) : size;
}

} // namespace yoke::detail
#endif
