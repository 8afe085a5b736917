#pragma once

#include <yoke/detail/device/device_set.hpp>
#include <yoke/detail/plan/compilation.hpp>
#include <yoke/detail/schedule/policy_interface.hpp>
#include <yoke/detail/schedule/timeline.hpp>
#include <yoke/detail/schedule/work_history.hpp>

#include <algorithm>
#include <deque>
#include <optional>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// One body's time in its device's stream.
struct timed_span {
  std::size_t items = 0;
  event start{}, stop{};
  bool warm = true;
  double seconds = -1, at = 0; ///< Negative until read; `at` is for the timeline.
};

/// The laps of one call, by device.
struct run_log {
  workload work;
  split_kind kind = split_kind::planned;
  bool counts = true;  ///< False if only the timeline wants it.
  bool teaches = true; ///< Whether the policy sees it.
  std::vector<std::deque<timed_span>> spans{};
  clock::time_point issued = clock::now();

  [[nodiscard]] bool is_read() const;
};

/// Turns laps into timings as their events are reached, without waiting for them.
class timing_collector {
public:
  work_history history;
  std::optional<timeline> trace;
  std::vector<timing> last_timings;

  timing_collector(device_set& devices, any_policy& policy) : devices_(devices), policy_(policy) {}

  /// Null if the caller is so far ahead of the devices that this call can go untimed.
  run_log* open(const workload& work, split_kind kind, bool counts);

  /// Forgets the newest log, whose call threw.
  void discard() { pending_.pop_back(); }

  [[nodiscard]] const run_log* oldest() const {
    return pending_.empty() ? nullptr : &pending_.front();
  }

  /// On the device's own thread. Its stop has been reached.
  void read(const device& d, timed_span& l) const;

  /// Reads the device's laps that have ended, on a thread of the pool.
  void read_ended(const device& d);

  /// Passes on the calls whose laps have all been read. On the caller's thread.
  void learn(device_span infos);

  /// The devices are idle.
  void start_trace();

private:
  struct origin {
    event place;
    double offset = 0; // From the start of the trace.
  };

  device_set& devices_;
  any_policy& policy_;
  std::deque<run_log> pending_;
  std::vector<origin> origins_;

  void add_spans(const run_log& log);

  void record(const run_log& log);
};

} // namespace YOKE_ABI
} // namespace yoke::detail

#if YOKE_DEFINITIONS

namespace yoke::detail {
inline namespace YOKE_ABI {

YOKE_INLINE bool run_log::is_read() const {
  return std::ranges::all_of(spans,
                             [](const auto& l) { return l.empty() || l.back().seconds >= 0; });
}

YOKE_INLINE run_log* timing_collector::open(const workload& work, split_kind kind, bool counts) {
  const bool is_needed = kind == split_kind::dealt || (trace && pending_.size() < 4096);
  if (!is_needed && (!counts || pending_.size() >= 64)) return nullptr;
  run_log& log = pending_.emplace_back(work, kind, counts);
  log.spans.resize(devices_.size());
  return &log;
}

YOKE_INLINE void timing_collector::read(const device& d, timed_span& l) const {
  l.seconds = std::max(l.stop.seconds_after(l.start), 0.0);
  if (trace) l.at = origins_[d.index].offset + l.start.seconds_after(origins_[d.index].place);
  l.start = {};
  l.stop = {};
}

YOKE_INLINE void timing_collector::read_ended(const device& d) {
  for (run_log& log : pending_)
    for (timed_span& l : log.spans[d.index]) {
      if (l.seconds >= 0) continue;
      if (!l.stop.reached()) return;
      read(d, l);
    }
}

YOKE_INLINE void timing_collector::learn(device_span infos) {
  while (!pending_.empty() && pending_.front().is_read()) {
    const run_log log = std::move(pending_.front());
    pending_.pop_front();
    if (trace) add_spans(log);
    if (!log.counts) continue;
    record(log);
    if (log.teaches) policy_.observe(infos, log.work, last_timings);
  }
}

YOKE_INLINE void timing_collector::start_trace() {
  const clock::time_point zero = clock::now();
  origins_.resize(devices_.size());
  devices_.on(devices_.everyone(),
              [&](device& d) { origins_[d.index] = {d.main.record_timed(), seconds_since(zero)}; });
  trace.emplace();
}

YOKE_INLINE void timing_collector::add_spans(const run_log& log) {
  for (std::size_t d = 0; d < log.spans.size(); ++d)
    for (const timed_span& l : log.spans[d])
      trace->add(d, log.work.name, l.items, l.at, l.seconds);
}

YOKE_INLINE void timing_collector::record(const run_log& log) {
  work_record& entry = history.touch(log.work.name, log.spans.size());
  last_timings.clear();
  double longest = 0;
  for (std::size_t d = 0; d < log.spans.size(); ++d) {
    timing all{d}, warm{d};
    for (const timed_span& l : log.spans[d]) {
      all.items += l.items;
      all.seconds += l.seconds;
      warm.items += l.warm ? l.items : 0;
      warm.seconds += l.warm ? l.seconds : 0;
    }
    work_history::note_share(entry.shares[d], all.items, log.spans[d].size(), all.seconds);
    longest = std::max(longest, all.seconds);
    if (all.items == 0) continue;
    // Cold pieces count at the pace of the warm. Pieces dealt to calibrate cost more than a
    // share.
    const bool is_mostly_warm = warm.items > all.items / 2;
    if (is_mostly_warm)
      all.seconds = warm.seconds * static_cast<double>(all.items) / static_cast<double>(warm.items);
    all.warm = is_mostly_warm && (log.kind != split_kind::dealt || log.work.dynamic);
    last_timings.push_back(all);
  }
  work_history::note_call(entry, log.kind, log.work.items, longest);
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
