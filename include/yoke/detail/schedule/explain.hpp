// Turns the history of work into a report's reasons and advice.
#pragma once

#include <yoke/detail/plan/imbalance.hpp>
#include <yoke/detail/plan/search.hpp>
#include <yoke/detail/schedule/work_history.hpp>
#include <yoke/pool/report.hpp>

#include <algorithm>
#include <numeric>
#include <string>
#include <vector>

namespace yoke::detail {

inline std::string reason_for(const work_record& record, const work_record::share& share,
                              bool learns) {
  if (record.kind == split_kind::resident)
    return share.last.items > 0 ? "where the data lies" : "none of the data lies here";
  if (share.last.items == 0) {
    if (share.fit == 0) return "no item fits in its memory";
    return learns && share.runs > 0 ? "starting it would cost more time than it saves"
                                    : "the policy gave it none";
  }
  if (record.kind == split_kind::scheduled)
    return text({share.last.passes, " pieces, each taken when it was free"});
  if (share.last.passes > 1)
    return text({share.last.passes, " passes: ", share.fit, " items fit at a time"});
  if (share.last.items == share.fit) return "its memory is full";
  if (!learns) return "the policy's share";
  if (record.timed_calls < 2) return "a first guess, from its attributes";
  double slowest = share.rate;
  for (const work_record::share& other : record.shares)
    if (other.last.items > 0) slowest = std::min(slowest, other.rate);
  const std::string faster =
      share.rate > 1.05 * slowest ? decimal(share.rate / slowest, 1) + "x faster, " : "";
  return text({faster, "measured over ", share.runs, " runs"});
}

inline work_report explain(const work_record& record, bool learns) {
  work_report work{
      .name = record.key.label, .calls = record.calls, .total_seconds = record.total_seconds};
  double rates = 0;
  for (const work_record::share& share : record.shares) {
    work.shares.push_back({share.last.items, share.last.passes, share.last.seconds,
                           reason_for(record, share, learns)});
    work.items += share.last.items;
    work.seconds = std::max(work.seconds, share.last.seconds);
    if (share.last.items > 0) rates += share.rate;
  }
  work.efficiency =
      work.seconds > 0 ? std::min(static_cast<double>(work.items) / rates / work.seconds, 1.0) : 1;
  return work;
}

/// Returns the seconds that the work and collectives so far would take on `members` alone, if well
/// balanced.
inline double time_on(const std::vector<std::size_t>& members, const work_history& history,
                      device_span devices) {
  double seconds = 0, links = 0, slowest_link = 1e300, latency = 0;
  for (const work_record& record : history.records) {
    double rates = 0;
    for (const std::size_t i : members)
      rates += record.shares[i].rate;
    if (record.timed_calls > 0)
      seconds += rates > 0 ? record.total_items / rates : record.total_seconds;
  }
  for (const std::size_t i : members) {
    const double link = devices[i].link_bandwidth > 0 ? devices[i].link_bandwidth : 1e10;
    links += link;
    slowest_link = std::min(slowest_link, link);
    latency = std::max(latency, devices[i].latency);
  }
  const auto n = static_cast<double>(members.size());
  if (n == 1) return seconds;
  return seconds + history.collective_bytes * std::max(1 / slowest_link, 2 * (n - 1) / links) +
         static_cast<double>(history.collectives) * latency;
}

/// Returns advice to use fewer devices, if that would be faster. It tries each device alone, and
/// the pool without each device.
inline std::string advise_smaller_pool(const work_history& history, device_span devices) {
  if (history.collectives == 0 || history.records.empty() || devices.size() < 2) return "";
  std::vector<std::size_t> all(devices.size()), best;
  std::iota(all.begin(), all.end(), std::size_t{0});
  const double now = time_on(all, history, devices);
  double least = 0.9 * now;
  for (const std::size_t i : all) {
    std::vector<std::size_t> others;
    for (const std::size_t other : all)
      if (other != i) others.push_back(other);
    for (const auto& members : {std::vector{i}, others}) {
      const double seconds = time_on(members, history, devices);
      if (seconds >= least) continue;
      least = seconds;
      best = members;
    }
  }
  std::string list;
  for (const std::size_t i : best)
    list += text({list.empty() ? "" : ",", devices[i].kind == device_kind::gpu
                                               ? text({devices[i].ordinal})
                                               : text({"cpu:", devices[i].threads})});
  if (best.empty()) return "";
  return text({"A smaller pool would be faster, if the work fits: devices = \"", list,
               "\" should take ", percent_text(least / now),
               " of the time, as collectives cost more than the others save."});
}

inline std::string advise_split(const work_report& work, const work_record& record, bool learns) {
  if (record.timed_calls < 2 || work.efficiency > 0.85 || record.kind == split_kind::scheduled)
    return "";
  const std::string gain = text(
      {" would make \"", work.name, "\" up to ", decimal(1 / work.efficiency, 2), "x as fast."});
  const auto is_full = [](const work_record::share& s) {
    return s.last.items > 0 && s.last.items == s.fit;
  };
  if (any_where(record.shares, is_full)) return "workload::multi_pass" + gain;
  if (record.kind == split_kind::resident)
    return text({learns ? "" : "throughput_weighted and ", "yoke::rebalance", gain});
  return learns ? "" : "throughput_weighted" + gain;
}

/// Fills in the report's work and advice.
inline void explain(pool_report& report, const work_history& history, bool learns) {
  constexpr std::size_t most_listed = 16;
  std::vector<const work_record*> longest; // It is kept in order, by insertion.
  for (const work_record& record : history.records) {
    auto place = longest.begin();
    while (place != longest.end() && (*place)->total_seconds >= record.total_seconds)
      ++place;
    if (record.timed_calls > 0) longest.insert(place, &record);
    if (longest.size() > most_listed) longest.pop_back();
  }
  const auto advise = [&](std::string line) {
    if (!line.empty()) report.advice.push_back(std::move(line));
  };
  for (const work_record* record : longest) {
    report.work.push_back(explain(*record, learns));
    advise(advise_split(report.work.back(), *record, learns));
  }
  advise(advise_smaller_pool(history, report.devices));
}

} // namespace yoke::detail
