#pragma once

#include <yoke/detail/device/device_set.hpp>
#include <yoke/detail/plan/compilation.hpp>
#include <yoke/detail/schedule/chunk_scheduler.hpp>
#include <yoke/detail/schedule/job.hpp>
#include <yoke/detail/schedule/layout_registry.hpp>
#include <yoke/detail/schedule/timing_collector.hpp>
#include <yoke/detail/transfer/transfer_engine.hpp>
#include <yoke/pool/progress.hpp>

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

class execution;

/// All the state of a pool. Containers share it, and so may outlive the pool.
///
/// Apart from `lock`, its members are for a caller that holds the turn.
class runtime : public std::enable_shared_from_this<runtime> {
public:
  const std::shared_ptr<any_policy> policy;
  device_set devices;
  transfer_engine transfers;
  timing_collector collector;
  layout_registry layouts;
  progress_callback on_progress;

  runtime(const pool_options& options, std::shared_ptr<any_policy> splitter, any_reducer reducer,
          gpu_filter filter = {});

  ~runtime();

  /// Calls from several threads take turns. Throws from inside a body, and after a fatal error.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> lock();

  [[nodiscard]] std::size_t size() const noexcept { return devices.size(); }

  /// With the memory that is available now.
  device_span infos();

  /// Waits for all stream work, and learns from it.
  void wait();

  void trim();

  /// What kind of memory a host range is. Throws if the pool cannot use it.
  memory_kind host_kind(const void* data, std::size_t bytes);

  /// Learns from the work that has ended.
  void poll();

  /// Brings the policy up to date for planning `work`. Only a name's first timings are waited for.
  void catch_up(const workload& work);

  /// Returns the items that each device took.
  partition run(const job& j);

  /// For a body that reports its own progress.
  bool advance(std::size_t items);

  /// Runs `body` once, untimed, on each device for which `where` has a count. Its shard is empty.
  void on_devices(const std::string& name, const partition& where,
                  const std::function<void(shard&)>& body, bool waits);

  [[nodiscard]] partition one_each() const;

  void send(const std::string& name, const exchange& e,
            const std::function<void()>& meanwhile = {});

private:
  std::recursive_mutex mutex_; // An algorithm holds the turn across its steps.
  std::vector<device_info> infos_;
  execution* current_ = nullptr;
  bool has_exchanged_ = false;

  /// Puts what `work` enqueues on the timeline, if there is one.
  void traced(const std::string& name, const std::function<void()>& work);

  std::optional<chunk_scheduler> scheduler_for(const job& j, const partition& split);
};

} // namespace YOKE_ABI
} // namespace yoke::detail

#if YOKE_DEFINITIONS
#include <yoke/detail/schedule/execution.hpp>

namespace yoke::detail {
inline namespace YOKE_ABI {

YOKE_INLINE runtime::runtime(const pool_options& options, std::shared_ptr<any_policy> splitter,
                             any_reducer reducer, gpu_filter filter)
    : policy(std::move(splitter)), devices(device_set::start(options, std::move(filter))),
      transfers(devices, std::move(reducer)), collector(devices, *policy) {
  for (const std::size_t i : devices.everyone())
    infos_.push_back(devices[i].info);
}

YOKE_INLINE runtime::~runtime() = default;

YOKE_INLINE std::unique_lock<std::recursive_mutex> runtime::lock() {
  if (worker_threads::is_worker())
    throw invalid_argument("a pool or container was called from inside a body. Use the shard "
                           "there, and call the pool before or after the run.");
  std::unique_lock held(mutex_);
  devices.state.check();
  return held;
}

YOKE_INLINE device_span runtime::infos() {
  for (const std::size_t i : devices.everyone()) {
    infos_[i].available_memory = devices[i].mem.available();
    infos_[i].link_bandwidth = devices[i].info.link_bandwidth;
  }
  return infos_;
}

YOKE_INLINE void runtime::wait() {
  devices.on_coordinator([&](device&) { // One thread, since waking costs more than waiting in turn.
    for (const std::size_t i : devices.everyone()) {
      devices[i].main.synchronize();
      devices[i].link.sampler.read();
      collector.read_ended(devices[i]);
    }
    if (devices.state.watching) transfers.deadlines.look();
  });
  has_exchanged_ = false;
  collector.learn(infos());
}

YOKE_INLINE void runtime::trim() {
  devices.on(devices.everyone(), [](device& d) { d.mem.trim(); });
}

YOKE_INLINE memory_kind runtime::host_kind(const void* data, std::size_t bytes) {
  memory_kind kind = memory_kind::pageable;
  if (devices.has_gpus() && bytes > 0)
    devices.on_coordinator([&](device& d) { kind = d.host_kind(data, bytes); });
  return kind;
}

YOKE_INLINE void runtime::poll() {
  if (collector.oldest() == nullptr) return;
  devices.on_coordinator([&](device&) {
    for (const std::size_t i : devices.everyone())
      collector.read_ended(devices[i]);
  });
  collector.learn(infos());
}

YOKE_INLINE void runtime::catch_up(const workload& work) {
  const run_log* const oldest = collector.oldest();
  if (oldest == nullptr || !policy->learns) return;
  const auto record = collector.history.records.find(work.name);
  if (size() > 1 && record != collector.history.records.end() && record->second.timed_calls < 2 &&
      record->second.timed_calls < record->second.calls) {
    wait();
  } else if (seconds_since(oldest->issued) > 200e-6) {
    poll();
  }
}

YOKE_INLINE partition runtime::run(const job& j) {
  validate(j.work);
  if (j.partition == nullptr) catch_up(j.work);
  const device_span now = infos();
  partition split = j.partition != nullptr ? *j.partition : policy->plan(now, j.work);
  require_devices(split, size());
  if (split.total() == 0) return split;

  std::optional<chunk_scheduler> scheduler = scheduler_for(j, split);
  std::vector<std::size_t> who;
  for (const std::size_t i : devices.everyone())
    if (scheduler ? scheduler->is_in(i) : split.counts()[i] > 0) who.push_back(i);
  const split_kind kind = scheduler       ? split_kind::dealt
                          : j.is_resident ? split_kind::resident
                                          : split_kind::planned;
  work_record* const record = j.is_timed ? &collector.history.touch(j.work.name, size()) : nullptr;
  run_log* const log = collector.open(j.work, kind, j.is_timed);
  if (log != nullptr) log->teaches = j.teaches;

  execution running(j, split, std::move(scheduler), collector, log, record, on_progress);
  current_ = &running;
  try {
    devices.on(who, [&](device& d) { running.run_on(d, items_that_fit(now[d.index], j.work)); });
  } catch (...) {
    if (log != nullptr) collector.discard();
    throw;
  }
  if (record != nullptr) {
    ++record->calls;
    for (const std::size_t i : devices.everyone())
      record->shares[i].fit = items_that_fit(now[i], j.work);
    if (j.is_resident) collector.history.note_resident(j.work.name, split);
  }
  // A device that has failed may have sent wrong data to those that gave this result.
  if ((j.waits && has_exchanged_) || devices.ranges.needs_idle_return) wait();
  collector.learn(now);
  return running.used();
}

YOKE_INLINE bool runtime::advance(std::size_t items) { return current_->advance(items); }

YOKE_INLINE void runtime::on_devices(const std::string& name, const partition& where,
                                     const std::function<void(shard&)>& body, bool waits) {
  std::vector<std::size_t> who;
  for (const std::size_t i : devices.everyone())
    if (where.counts()[i] > 0) who.push_back(i);
  traced(name, [&] {
    devices.on(who, [&](device& d) {
      const nvtx_range range(name);
      shard s = access::make_shard(d, {});
      body(s);
      d.api.check_launches();
      if (waits) d.main.synchronize();
      d.link.flush();
    });
  });
  if ((waits && has_exchanged_) || devices.ranges.needs_idle_return) wait();
}

YOKE_INLINE partition runtime::one_each() const {
  return partition(std::vector<std::size_t>(size(), 1));
}

YOKE_INLINE void runtime::send(const std::string& name, const exchange& e,
                               const std::function<void()>& meanwhile) {
  if (e.flows.empty()) return meanwhile ? meanwhile() : void();
  const nvtx_range range(name);
  has_exchanged_ = size() > 1;
  meanwhile ? transfers.run(e, meanwhile) : traced(name, [&] { transfers.run(e); });
  if (devices.ranges.needs_idle_return) wait();
  if (!e.is_collective) return;
  ++collector.history.collectives;
  for (const flow& f : e.flows)
    collector.history.collective_bytes += static_cast<double>(f.count * f.element_bytes);
}

YOKE_INLINE void runtime::traced(const std::string& name, const std::function<void()>& work) {
  run_log* const log = collector.trace
                           ? collector.open(workload{.name = name}, split_kind::planned, false)
                           : nullptr;
  if (log == nullptr) return work();
  try {
    devices.on_coordinator([&](device&) {
      for (const std::size_t i : devices.everyone())
        log->spans[i].push_back({0, devices[i].main.record_timed()});
    });
    work();
    devices.on_coordinator([&](device&) {
      for (const std::size_t i : devices.everyone())
        log->spans[i].back().stop = devices[i].main.record_timed();
    });
  } catch (...) {
    collector.discard();
    throw;
  }
  poll();
}

YOKE_INLINE std::optional<chunk_scheduler> runtime::scheduler_for(const job& j,
                                                                  const partition& split) {
  const bool calibrates =
      j.may_deal && j.partition == nullptr && size() > 1 && !policy->knows(infos_, j.work);
  const bool is_worth_dealing = j.work.dynamic && (size() > 1 || infos_[0].display);
  if (!is_worth_dealing && !calibrates) return {};
  const std::vector<device_cost> device_costs =
      j.partition != nullptr
          ? device_costs_of(std::vector<double>(split.counts().begin(), split.counts().end()),
                            infos_)
          : policy->device_costs(infos_, j.work);
  std::vector<chunk_scheduler::device_limits> limits;
  for (const std::size_t i : devices.everyone()) {
    constexpr double display_piece_seconds = 0.1; // The watchdog ends a kernel at 2 s.
    const double speed = device_costs[i].cap > 0
                             ? device_costs[i].weight / std::max(device_costs[i].step, 1e-30)
                             : 0;
    limits.push_back({speed, infos_[i].latency,
                      infos_[i].display ? display_piece_seconds : chunk_scheduler::no_watchdog,
                      items_that_fit(infos_[i], j.work)});
  }
  return chunk_scheduler(limits, j.work.items, j.work.grain, j.work.dynamic);
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
