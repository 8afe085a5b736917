#pragma once

#include <yoke/detail/plan/compilation.hpp>
#include <yoke/plan/policy.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <optional>
#include <string>
#include <utility>

namespace yoke::detail {

/// Jobs within a factor of two share a class.
inline int size_class(std::size_t items) { return static_cast<int>(std::bit_width(items)); }

inline int size_class(const workload& work) {
  return size_class(work.cost_prefix.empty()
                        ? work.items
                        : static_cast<std::size_t>(std::max(cost_of(work, 0, work.items), 1.0)));
}

/// Returns the fixed cost that two timings imply, which is the time at which the line through them
/// reaches zero items.
inline double intercept(double items, double seconds, double other_items, double other_seconds) {
  const double slope = (other_seconds - seconds) / (other_items - items);
  return std::clamp(seconds - slope * items, 0.0, std::min(seconds, other_seconds));
}

/// What one device takes for its share of jobs of one kind and size class.
class speed_point {
public:
  double items = 0, seconds = 0; ///< The last share's cost, and the time that such a share takes.
  double fixed = -1;             ///< The fitted fixed cost; negative until there is one.
  bool warm = false;
  std::size_t samples = 0;
  std::size_t idle = 0; ///< Calls since the device last had items.

  /// Returns whether a device that is left out should be timed again. A retry would add `loss`
  /// times a call's time. Its first few are early, since a stall looks the same as a slow device.
  [[nodiscard]] bool is_due(double loss) const;

  /// Counts a timing, whether or not it is believed.
  void count(const timing& sample);

  [[nodiscard]] double last_seconds() const {
    return std::max(last_seconds_, samples == 0 ? seconds : 0);
  }

  /// Whether `fixed` may still be taken from another size class.
  [[nodiscard]] bool is_young() const { return samples <= fit_life; }

  /// Returns the cost line through this point. Its slope is always positive, since a share would
  /// otherwise have no bound.
  [[nodiscard]] cost line(double latency) const;

  [[nodiscard]] bool spans_with(double other_items) const {
    return std::max(items, other_items) >= 2 * std::min(items, other_items);
  }

  /// Whether a share of that size joins the median, and does not replace it.
  [[nodiscard]] bool is_comparable(double other_items) const {
    return std::max(items, other_items) <= 1.25 * std::min(items, other_items);
  }

  /// Keeps the median of recent samples, which ignores noise. Two samples in a row that are far
  /// off on one side are a real change, and replace the rest.
  void add(const timing& sample, double latency);

private:
  /// Too low a fixed cost only slows learning, but too high a one can rule a device out. So it is
  /// forgotten after this many samples.
  static constexpr std::size_t fit_life = 16;

  std::array<double, 5> recent_{}; // Newest first.
  std::size_t kept_ = 0, cold_in_a_row_ = 0, fitted_at_ = 0, used_in_a_row_ = 0, retries_ = 0;
  std::size_t early_retries_ = 1;
  double last_seconds_ = 0;
};

/// One device's speed at one kind of work. Caches and occupancy bend the true curve, so it is a
/// line for each size class rather than one line.
struct speed_curve {
  static constexpr int reach = 2; ///< A line is trusted this many size classes away.

  std::map<int, speed_point> points;
  bool has_doubted = false; ///< Whether the last sample was ignored as a stall.

  void add(int size, const timing& sample, double latency);

  /// Returns the size class nearest to `size` that has been timed.
  [[nodiscard]] std::optional<int> nearest(int size) const;

  [[nodiscard]] std::optional<cost> line(int size, double latency) const;
};

struct work_speeds {
  std::map<std::string, speed_curve> devices; ///< By lower-case UUID.
  std::uint64_t last_use = 0;
};

using speed_table = std::map<std::string, work_speeds>; ///< By the work's name.

} // namespace yoke::detail

#if YOKE_DEFINITIONS

namespace yoke::detail {

YOKE_INLINE cost speed_point::line(double latency) const {
  const double start = std::min(fixed < 0 ? latency : fixed, 0.9 * seconds);
  return {start, (seconds - start) / items};
}

YOKE_INLINE bool speed_point::is_due(double loss) const {
  constexpr double budget = 0.03;
  constexpr std::size_t least_wait = 16;
  if (items == 0 && samples == 0) return idle >= 2;
  if (samples == 1 && !warm) return idle > 0; // It may only have been loading its kernels.
  if (retries_ < early_retries_ && idle >= least_wait << std::max<std::size_t>(retries_, 1))
    return true;
  return idle >= least_wait && static_cast<double>(idle) * budget >= loss;
}

YOKE_INLINE void speed_point::count(const timing& sample) {
  constexpr std::size_t proves_use = 8;
  if (idle >= proves_use) { // What was known is out of date.
    ++retries_;
    kept_ = 0;
    // The fixed cost is wrong if the retry was quick, and untested if its share was large.
    const double variable = fixed > 0 ? line(0).per_item * sample.cost : 0;
    if (sample.seconds < 0.8 * (fixed + variable) || variable > fixed) fixed = -1;
  }
  used_in_a_row_ = std::exchange(idle, 0) > 0 ? 1 : used_in_a_row_ + 1;
  if (used_in_a_row_ == proves_use) {
    retries_ = 0;
    early_retries_ = 3;
  }
  ++samples;
  last_seconds_ = sample.seconds;
}

YOKE_INLINE void speed_point::add(const timing& sample, double latency) {
  const auto n = sample.cost;
  if (warm && !sample.warm && ++cold_in_a_row_ < 3) return; // Some bodies always allocate.
  if (sample.warm) cold_in_a_row_ = 0;
  if (warm && spans_with(n) && (kept_ > 0 || fixed >= 0)) {
    fixed = intercept(items, seconds, n, sample.seconds);
    fitted_at_ = samples;
  } else if (samples > fitted_at_ + fit_life) {
    fixed = std::min(fixed, latency);
  }

  if (!warm || !is_comparable(n)) {
    kept_ = 0;
  } else {
    const cost known = line(latency);
    const double expected = known.fixed + known.per_item * n;
    for (double& earlier : recent_)
      earlier *= expected / seconds;
    const double newest = sample.seconds / expected, previous = recent_[0] / expected;
    if (std::min(newest, previous) > 1.1 || std::max(newest, previous) < 0.9)
      kept_ = std::min<std::size_t>(kept_, 1);
  }
  std::copy_backward(recent_.begin(), recent_.end() - 1, recent_.end());
  recent_[0] = sample.seconds;
  kept_ = std::min(kept_ + 1, recent_.size());

  auto sorted = recent_;
  for (std::size_t i = 1; i < kept_; ++i)
    for (std::size_t j = i; j > 0 && sorted[j] < sorted[j - 1]; --j)
      std::swap(sorted[j], sorted[j - 1]);
  seconds = sorted[(kept_ - 1) / 2];
  items = n;
  warm = warm || sample.warm;
}

YOKE_INLINE void speed_curve::add(int size, const timing& sample, double latency) {
  speed_point& point = points[size];
  point.count(sample);
  const std::optional<int> known = nearest(size);
  const std::optional<cost> expected = line(size, latency);
  has_doubted = !has_doubted && !point.is_comparable(sample.cost) && expected &&
                points.at(*known).samples > 3 &&
                sample.seconds > 2 * (expected->fixed + expected->per_item * sample.cost);
  if (has_doubted) return;
  point.add(sample, latency);
  auto first = points.begin();
  while (first->second.items == 0)
    ++first;
  const speed_point& smallest = first->second;
  if (point.warm && point.is_young() && smallest.warm && point.items >= 2 * smallest.items)
    point.fixed = intercept(smallest.items, smallest.seconds, point.items, point.seconds);
}

YOKE_INLINE std::optional<int> speed_curve::nearest(int size) const {
  std::optional<int> best;
  for (const auto& [other, point] : points)
    if (point.items > 0 && (!best || std::abs(other - size) <= std::abs(*best - size)))
      best = other;
  return best;
}

YOKE_INLINE std::optional<cost> speed_curve::line(int size, double latency) const {
  const std::optional<int> from = nearest(size);
  if (!from) return {};
  const speed_point& point = points.at(*from);
  cost line = point.line(latency);
  // Tiny jobs say nothing of the cost of an item, nor large ones of the cost of starting.
  if (size > *from + reach && line.fixed > point.seconds / 2) return {};
  if (size < *from - reach) line.fixed = std::min(line.fixed, latency);
  return line;
}

} // namespace yoke::detail
#endif
