#pragma once

#include <yoke/detail/device/device_set.hpp>
#include <yoke/detail/plan/compilation.hpp>
#include <yoke/detail/plan/policy_interface.hpp>
#include <yoke/detail/schedule/timeline.hpp>
#include <yoke/detail/schedule/work_history.hpp>

#include <algorithm>
#include <list>
#include <optional>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// The time that one call of a body takes in its device's stream.
struct timed_span {
  std::size_t items = 0, first = 0;
  event start{}, stop{};
  bool warm = true;
  double seconds = -1; ///< Negative until the events have been read.
  double at = 0;       ///< Seconds from the start of the trace.
};

/// The sums of some spans of one device, and of those among them that ran warm.
struct span_totals {
  share_timing all, warm;

  void add(const timed_span& span, const workload& work) {
    ++all.passes;
    all.items += span.items;
    all.cost += cost_of(work, span.first, span.first + span.items);
    all.seconds += span.seconds;
    warm.items += span.warm ? span.items : 0;
    warm.seconds += span.warm ? span.seconds : 0;
  }
};

/// The spans of one call.
struct run_log {
  work_key key;
  workload work; ///< As the policy sees it.
  split_kind kind = split_kind::planned;
  bool is_timed = true;                         ///< False if it is kept only for the timeline.
  bool teaches = true;                          ///< Whether the policy observes it.
  std::vector<std::vector<timed_span>> spans{}; ///< By device.
  std::size_t calls = 1;                        ///< Those since the last that was timed.
  bool is_retry = false;              ///< Whether it tries a device that had been left out.
  std::vector<span_totals> retired{}; ///< By device, the spans that are no longer kept.
  clock::time_point issued = clock::now();

  [[nodiscard]] bool is_read() const;

  /// Sums each device's spans, which have all been read.
  [[nodiscard]] std::vector<share_timing> timings() const;
};

/// Reads the events of timed calls once they have been reached, so that timing never waits.
class timing_collector {
public:
  work_history history;
  std::optional<timeline> trace;

  explicit timing_collector(device_set& devices) : devices_(devices) {}

  /// Adds the log of a call that is about to run. Returns null if nothing needs the log, or if the
  /// caller is so far ahead of the devices that the call is better left untimed.
  run_log* open(run_log log);

  /// Forgets the newest log, whose call threw.
  void discard() { pending_.pop_back(); }

  /// Returns the oldest log that has not been learned from, or null.
  [[nodiscard]] const run_log* oldest() const {
    return pending_.empty() ? nullptr : &pending_.front();
  }

  /// Whether a call of that work which retries a device has yet to be learned from.
  [[nodiscard]] bool awaits_retry(const work_key& key) const {
    return any_where(pending_, [&](const run_log& log) { return log.is_retry && log.key == key; });
  }

  /// Reads a span that has ended, and releases its events. Call it on a thread of the pool.
  void read(const device& d, timed_span& span) const;

  /// Reads a span that has ended, and returns its seconds. Unless a trace has room for it, only its
  /// sums are kept, so that a job of many pieces takes no more memory than one of a few.
  double retire(const device& d, run_log& log, std::size_t index);

  /// Reads all of the device's spans that have ended. Call it on a thread of the pool.
  void read_ended(const device& d);

  /// Passes the calls that have been read to the history, the trace and the policy, in order. Call
  /// it on the caller's thread. Returns the timings of the newest call, if it was among them.
  std::vector<share_timing> learn(policy_interface& policy, device_span infos);

  /// Starts a timeline. The devices must be idle.
  void start_trace();

private:
  device_set& devices_;
  std::list<run_log> pending_;
  std::vector<timed_span> origins_; // By device: an event, and its time in the trace.
};

} // namespace YOKE_ABI
} // namespace yoke::detail

#if YOKE_DEFINITIONS

namespace yoke::detail {
inline namespace YOKE_ABI {

YOKE_INLINE bool run_log::is_read() const {
  for (const std::vector<timed_span>& on_device : spans)
    if (!on_device.empty() && on_device.back().seconds < 0) return false;
  return true;
}

YOKE_INLINE std::vector<share_timing> run_log::timings() const {
  std::vector<share_timing> shares(spans.size());
  for (std::size_t d = 0; d < spans.size(); ++d) {
    span_totals totals = retired[d];
    for (const timed_span& span : spans[d])
      totals.add(span, work);
    share_timing& all = shares[d] = totals.all;
    const share_timing& warm = totals.warm;
    // If most items ran warm, the others are counted at the same pace.
    const bool is_mostly_warm = warm.items > all.items / 2;
    all.steady_seconds = is_mostly_warm ? warm.seconds * static_cast<double>(all.items) /
                                              static_cast<double>(warm.items)
                                        : all.seconds;
    // The small pieces of a calibration take longer than one whole share will.
    all.warm = is_mostly_warm && (kind != split_kind::scheduled || work.dynamic);
  }
  return shares;
}

YOKE_INLINE run_log* timing_collector::open(run_log log) {
  const bool is_needed =
      log.kind == split_kind::scheduled || !log.teaches || (trace && pending_.size() < 4096);
  if (!is_needed && (!log.is_timed || pending_.size() >= 64)) return nullptr;
  log.spans = decltype(log.spans)(devices_.size());
  log.retired.resize(devices_.size());
  pending_.push_back(std::move(log));
  return &pending_.back();
}

YOKE_INLINE void timing_collector::read(const device& d, timed_span& span) const {
  span.seconds = std::max(span.stop.seconds_after(span.start), 0.0);
  if (trace) span.at = origins_[d.index].at + span.start.seconds_after(origins_[d.index].start);
  span.start = {};
  span.stop = {};
}

YOKE_INLINE double timing_collector::retire(const device& d, run_log& log, std::size_t index) {
  std::vector<timed_span>& spans = log.spans[d.index];
  read(d, spans[index]);
  const double seconds = spans[index].seconds;
  if (trace && index < timeline::most_spans) return seconds;
  log.retired[d.index].add(spans[index], log.work);
  spans.erase(spans.begin() + static_cast<std::ptrdiff_t>(index));
  return seconds;
}

YOKE_INLINE void timing_collector::read_ended(const device& d) {
  for (run_log& log : pending_)
    for (timed_span& span : log.spans[d.index]) {
      if (span.seconds >= 0) continue;
      if (!span.stop.reached()) return;
      read(d, span);
    }
}

YOKE_INLINE std::vector<share_timing> timing_collector::learn(policy_interface& policy,
                                                              device_span infos) {
  std::vector<share_timing> timings;
  while (!pending_.empty()) {
    if (!pending_.front().is_read()) return {};
    const run_log log = std::move(pending_.front());
    pending_.pop_front();
    for (std::size_t d = 0; trace && d < log.spans.size(); ++d)
      for (const timed_span& span : log.spans[d])
        trace->add(d, log.key.label, span.items, span.at, span.seconds);
    for (std::size_t d = 0; trace && d < log.spans.size(); ++d)
      trace->count_dropped(log.retired[d].all.passes);
    timings = log.timings();
    if (!log.is_timed) continue;
    history.touch(log.key, timings.size()).add_timings(log.kind, timings);
    if (log.teaches) policy.observe(infos, log.work, policy_timings(timings, log.calls));
  }
  return timings;
}

YOKE_INLINE void timing_collector::start_trace() {
  const clock::time_point zero = clock::now();
  origins_ = std::vector<timed_span>(devices_.size());
  devices_.on(devices_.everyone(), [&](device& d) {
    origins_[d.index].start = d.main.record_timed();
    origins_[d.index].at = seconds_since(zero);
  });
  trace.emplace();
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
