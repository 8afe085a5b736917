#pragma once

#include <yoke/detail/plan/function_ref.hpp>
#include <yoke/plan/partition.hpp>

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

namespace yoke::detail {

/// The seconds that each device took for its share of a partition.
struct observation {
  partition rows;
  std::vector<double> seconds;

  [[nodiscard]] double longest() const { return *std::max_element(seconds.begin(), seconds.end()); }
};

/// What a policy expects of a device for rows [first, last), beyond its fixed cost.
using expected_time = function_ref<double(std::size_t device, std::size_t first, std::size_t last)>;

/// Corrects a policy's expectation by a factor for each device, and one for each stretch of rows
/// between cuts that have been tried. They are fitted by iterative proportional scaling.
class row_costs {
public:
  row_costs(std::span<const observation> seen, std::span<const double> fixed,
            expected_time expected)
      : fixed_(fixed), expected_(expected), slowness_(fixed.size(), 1.0) {
    for (const observation& o : seen)
      for (std::size_t d = 0; d <= fixed.size(); ++d)
        if (const auto at = std::lower_bound(cuts_.begin(), cuts_.end(), o.rows.offset(d));
            at == cuts_.end() || *at != o.rows.offset(d))
          cuts_.insert(at, o.rows.offset(d));
    density_.assign(cuts_.size() - 1, 1.0);
    for (std::size_t d = 0; d < fixed.size();
         ++d) { // Until that fails, all rows are taken to be alike.
      double least = 1e300;
      for (const observation& o : seen)
        if (const double ratio = error(o, d); ratio > 0) least = std::min(least, ratio);
      if (least < 1e300) slowness_[d] = least;
    }
    for (int sweep = 0; sweep < 400; ++sweep) {
      double worst = 0;
      for (const observation& o : seen)
        for (std::size_t d = 0; d < fixed.size(); ++d)
          worst = std::max(worst, fit(o, d));
      if (worst < 1e-3) break;
    }
  }

  [[nodiscard]] double seconds(std::size_t device, std::size_t first, std::size_t last) const {
    double sum = 0;
    for (std::size_t k = stretch_of(first); cuts_[k] < last; ++k)
      sum +=
          density_[k] * expected_(device, std::max(first, cuts_[k]), std::min(last, cuts_[k + 1]));
    return fixed_[device] + slowness_[device] * sum;
  }

private:
  std::span<const double> fixed_;
  expected_time expected_;
  std::vector<double> slowness_, density_;
  std::vector<std::size_t> cuts_;

  [[nodiscard]] std::size_t stretch_of(std::size_t row) const {
    return static_cast<std::size_t>(std::upper_bound(cuts_.begin(), cuts_.end(), row) -
                                    cuts_.begin()) -
           1;
  }

  /// Returns a share's measured time over the fitted one, or 0 if it has no rows that cost
  /// anything.
  [[nodiscard]] double error(const observation& o, std::size_t device) const {
    const std::size_t first = o.rows.offset(device), last = o.rows.offset(device + 1);
    const double fitted = first < last ? seconds(device, first, last) - fixed_[device] : 0;
    return fitted > 0
               ? std::max(o.seconds[device] - fixed_[device], o.seconds[device] / 10) / fitted
               : 0;
  }

  /// Makes one share's time come out right, and returns the error that it had.
  double fit(const observation& o, std::size_t device) {
    constexpr double devices_part = 0.1;
    const double ratio = error(o, device);
    if (ratio == 0 || o.seconds[device] < 8 * fixed_[device])
      return 0; // It says little of its rows.
    const double of_device = std::pow(ratio, devices_part);
    slowness_[device] *= of_device;
    for (std::size_t k = stretch_of(o.rows.offset(device)); cuts_[k] < o.rows.offset(device + 1);
         ++k)
      density_[k] = std::clamp(density_[k] * ratio / of_device, 1e-9, 1e9);
    return std::abs(ratio - 1);
  }
};

} // namespace yoke::detail
