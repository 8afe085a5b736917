// Estimates which of a pool's devices would run its work soonest.
#pragma once

#include <yoke/detail/plan/search.hpp>
#include <yoke/detail/schedule/work_history.hpp>
#include <yoke/pool/report.hpp>

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <span>
#include <string>
#include <vector>

namespace yoke::detail {

using device_subset = std::vector<std::size_t>;

/// Predicts the time of the work and the collectives so far on a subset of the devices.
class subset_model {
public:
  /// `used_bytes` is what containers hold on each device.
  subset_model(const pool_report& report, const work_history& history,
               std::span<const work_record* const> work, std::span<const std::size_t> used_bytes)
      : report_(report), history_(history), work_(work), used_bytes_(used_bytes) {}

  /// Returns a huge time if they could not hold the containers or have never run some of the work.
  [[nodiscard]] double seconds_on(const device_subset& members) const {
    if (!holds_data(members)) return impossible;
    double seconds = 0;
    for (const work_record* record : work_)
      seconds += static_cast<double>(record->calls) * call_seconds(*record, members);
    const auto [in_turn, in_background] = collective_seconds(members);
    return in_turn + std::max(seconds, in_background);
  }

  static constexpr double impossible = 1e200;

private:
  const pool_report& report_;
  const work_history& history_;
  std::span<const work_record* const> work_;
  std::span<const std::size_t> used_bytes_;

  /// What every device holds is taken to be replicated, and the rest must move to the members.
  [[nodiscard]] bool holds_data(const device_subset& members) const {
    const std::size_t replicated = *std::min_element(used_bytes_.begin(), used_bytes_.end());
    std::size_t moving = 0, room = 0;
    for (std::size_t i = 0; i < used_bytes_.size(); ++i) {
      if (contains(members, i)) {
        room += report_.devices[i].available_memory;
      } else {
        moving += used_bytes_[i] - (is_all_replicated() ? replicated : 0);
      }
    }
    return moving <= room;
  }

  [[nodiscard]] bool is_all_replicated() const {
    return !any_where(work_, [](const work_record* r) { return r->kind == split_kind::resident; });
  }

  /// One call, if the members finish together. A part of each share's time is that of starting.
  [[nodiscard]] double call_seconds(const work_record& record, const device_subset& members) const {
    double items = 0, rates = 0;
    for (const work_record::share& share : record.shares)
      items += share.last.cost;
    for (const std::size_t i : members) {
      const work_record::share& share = record.shares[i];
      const double start = std::min(report_.devices[i].latency, share.last.seconds / 2);
      const double rate = share.last.items == 0 || share.last.seconds <= 0
                              ? share.rate
                              : share.last.cost / (share.last.seconds - start);
      items += start * rate;
      rates += rate;
    }
    return rates > 0 ? items / rates : impossible;
  }

  /// Every link carries a buffer at least once, and all together carry it 2 (n - 1) times.
  /// Returns the time of the collectives in the main streams, and of those in the background.
  [[nodiscard]] std::pair<double, double> collective_seconds(const device_subset& members) const {
    if (members.size() == 1) return {};
    std::vector<double> direct(report_.devices.size());
    bool is_direct = true;
    for (const link_info& link : report_.links) {
      if (!contains(members, link.a) || !contains(members, link.b)) continue;
      is_direct = is_direct && link.bandwidth > 0;
      for (const std::size_t end : {link.a, link.b})
        direct[end] = std::max(direct[end], link.bandwidth);
    }
    double rates = 0, slowest = impossible, latency = 0;
    for (const std::size_t i : members) {
      const device_info& d = report_.devices[i];
      const double rate = is_direct ? direct[i] : d.link_bandwidth > 0 ? d.link_bandwidth : 1e10;
      rates += rate;
      slowest = std::min(slowest, rate);
      latency = std::max(latency, d.latency);
    }
    const double per_byte =
        std::max(1 / slowest, 2 * static_cast<double>(members.size() - 1) / rates);
    std::pair<double, double> seconds;
    for (const auto& [calls, bytes, in_background] : history_.collectives) {
      if (calls == 0) continue;
      // A staged pipeline fills and drains, which costs about the root of its length.
      const double once = bytes / calls / slowest;
      const double fill = is_direct ? 0 : std::min(once, std::sqrt(2 * once * latency));
      const double each = bytes / calls * per_byte + 2 * latency + fill;
      seconds.first += (calls - in_background) * each;
      seconds.second += in_background * each;
    }
    return seconds;
  }
};

/// Returns the subset with the least time. It tries them all for up to 12 devices. With more, it
/// drops the least useful device until that many are left.
inline device_subset fastest_subset(const subset_model& model, std::size_t devices) {
  constexpr std::size_t most_searched = 12;
  device_subset candidates(devices);
  std::iota(candidates.begin(), candidates.end(), std::size_t{0});
  device_subset best = candidates;
  double least = model.seconds_on(best);
  const auto consider = [&](const device_subset& members) {
    const double seconds = model.seconds_on(members);
    if (seconds < least) best = members;
    least = std::min(least, seconds);
    return seconds;
  };
  while (candidates.size() > most_searched) {
    device_subset kept;
    double kept_seconds = 0;
    for (std::size_t left_out = 0; left_out < candidates.size(); ++left_out) {
      device_subset others = candidates;
      others.erase(others.begin() + static_cast<std::ptrdiff_t>(left_out));
      const double seconds = consider(others);
      if (!kept.empty() && seconds >= kept_seconds) continue;
      kept = others;
      kept_seconds = seconds;
    }
    candidates = kept;
  }
  device_subset members;
  for (std::size_t set = 1; set < std::size_t{1} << candidates.size(); ++set) {
    members.clear();
    for (std::size_t i = 0; i < candidates.size(); ++i)
      if ((set >> i & 1) != 0) members.push_back(candidates[i]);
    consider(members);
  }
  return best;
}

/// Returns the subset as pool_options::devices takes it.
inline std::string device_list_text(const device_subset& members, device_span devices) {
  std::string list;
  for (const std::size_t i : members)
    list += text({list.empty() ? "" : ",", devices[i].kind == device_kind::gpu
                                               ? text({devices[i].ordinal})
                                               : text({"cpu:", devices[i].threads})});
  return list;
}

/// Sets the report's `best_devices`, and adds advice if they are much faster than the whole pool.
inline void choose_best_devices(pool_report& report, const work_history& history,
                                std::span<const work_record* const> work,
                                std::span<const std::size_t> used_bytes) {
  constexpr double worth_choosing = 0.97, worth_advice = 0.9;
  device_subset all(report.devices.size());
  std::iota(all.begin(), all.end(), std::size_t{0});
  report.best_devices = device_list_text(all, report.devices);
  if (work.empty() || !any_where(history.collectives, [](const auto& c) { return c.calls > 0; }))
    return;
  const subset_model model(report, history, work, used_bytes);
  const device_subset best = fastest_subset(model, all.size());
  const double fraction = model.seconds_on(best) / model.seconds_on(all);
  if (fraction < worth_choosing) report.best_devices = device_list_text(best, report.devices);
  if (fraction < worth_advice)
    report.advice.push_back(text({"A smaller pool would be faster, if the work fits: devices = \"",
                                  report.best_devices, "\" should take ", percent_text(fraction),
                                  " of the time, as collectives cost more than the others save."}));
}

} // namespace yoke::detail
