#pragma once

#include <yoke/device/device_set.hpp>
#include <yoke/plan/compilation.hpp>
#include <yoke/plan/dealer.hpp>
#include <yoke/pool/job.hpp>
#include <yoke/pool/layout_registry.hpp>
#include <yoke/pool/progress.hpp>
#include <yoke/pool/timekeeper.hpp>
#include <yoke/transfer/fabric.hpp>

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

namespace yoke::detail::inline YOKE_ABI {

class execution;

/// All the state of a pool. Containers share it, and so may outlive the pool.
///
/// Apart from `turn`, its members are for a caller that holds the turn.
class core : public std::enable_shared_from_this<core> {
public:
  const std::shared_ptr<any_policy> policy;
  device_set devices;
  fabric transfers;
  timekeeper keeper;
  layout_registry layouts;
  progress_callback on_progress;

  core(const pool_options& options, std::shared_ptr<any_policy> splitter, any_reducer reducer,
       gpu_filter filter = {});

  ~core();

  /// Calls from several threads take turns. Throws from inside a body, and after a fatal error.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> turn();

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

  std::optional<dealer> dealer_for(const job& j, const partition& split);
};

} // namespace yoke::detail::inline YOKE_ABI

#if YOKE_DEFINITIONS
#include <yoke/pool/execution.hpp>

namespace yoke::detail::inline YOKE_ABI {

YOKE_INLINE core::core(const pool_options& options, std::shared_ptr<any_policy> splitter,
                       any_reducer reducer, gpu_filter filter)
    : policy(std::move(splitter)), devices(device_set::start(options, std::move(filter))),
      transfers(devices, std::move(reducer)), keeper(devices, *policy) {
  for (const std::size_t i : devices.everyone())
    infos_.push_back(devices[i].info);
}

YOKE_INLINE core::~core() = default;

YOKE_INLINE std::unique_lock<std::recursive_mutex> core::turn() {
  if (crew::is_member())
    throw invalid_argument("a pool or container was called from inside a body. Use the shard "
                           "there, and call the pool before or after the run.");
  std::unique_lock lock(mutex_);
  devices.state.check();
  return lock;
}

YOKE_INLINE device_span core::infos() {
  for (const std::size_t i : devices.everyone()) {
    infos_[i].available_memory = devices[i].mem.available();
    infos_[i].link_bandwidth = devices[i].info.link_bandwidth;
  }
  return infos_;
}

YOKE_INLINE void core::wait() {
  devices.conduct([&](device&) { // One thread, since waking costs more than waiting in turn.
    for (const std::size_t i : devices.everyone()) {
      devices[i].main.synchronize();
      devices[i].link.sampler.read();
      keeper.read_ended(devices[i]);
    }
    if (devices.state.watching) transfers.dog.look();
  });
  has_exchanged_ = false;
  keeper.learn(infos());
}

YOKE_INLINE void core::trim() {
  devices.on(devices.everyone(), [](device& d) { d.mem.trim(); });
}

YOKE_INLINE memory_kind core::host_kind(const void* data, std::size_t bytes) {
  memory_kind kind = memory_kind::pageable;
  if (devices.has_gpus() && bytes > 0)
    devices.conduct([&](device& d) { kind = d.host_kind(data, bytes); });
  return kind;
}

YOKE_INLINE void core::poll() {
  if (keeper.oldest() == nullptr) return;
  devices.conduct([&](device&) {
    for (const std::size_t i : devices.everyone())
      keeper.read_ended(devices[i]);
  });
  keeper.learn(infos());
}

YOKE_INLINE void core::catch_up(const workload& work) {
  const run_log* const oldest = keeper.oldest();
  if (oldest == nullptr || !policy->learns) return;
  const auto record = keeper.history.records.find(work.name);
  if (size() > 1 && record != keeper.history.records.end() && record->second.timed_calls < 2 &&
      record->second.timed_calls < record->second.calls) {
    wait();
  } else if (seconds_since(oldest->issued) > 200e-6) {
    poll();
  }
}

YOKE_INLINE partition core::run(const job& j) {
  validate(j.work);
  if (j.placed == nullptr) catch_up(j.work);
  const device_span now = infos();
  partition split = j.placed != nullptr ? *j.placed : policy->plan(now, j.work);
  require_devices(split, size());
  if (split.total() == 0) return split;

  std::optional<dealer> deal = dealer_for(j, split);
  std::vector<std::size_t> who;
  for (const std::size_t i : devices.everyone())
    if (deal ? deal->is_in(i) : split.counts()[i] > 0) who.push_back(i);
  const split_kind kind = deal            ? split_kind::dealt
                          : j.is_resident ? split_kind::resident
                                          : split_kind::planned;
  work_record* const record = j.is_timed ? &keeper.history.touch(j.work.name, size()) : nullptr;
  run_log* const log = keeper.open(j.work, kind, j.is_timed);
  if (log != nullptr) log->teaches = j.teaches;

  execution running(j, split, std::move(deal), keeper, log, record, on_progress);
  current_ = &running;
  try {
    devices.on(who, [&](device& d) { running.run_on(d, items_that_fit(now[d.index], j.work)); });
  } catch (...) {
    if (log != nullptr) keeper.discard();
    throw;
  }
  if (record != nullptr) {
    ++record->calls;
    for (const std::size_t i : devices.everyone())
      record->shares[i].fit = items_that_fit(now[i], j.work);
    if (j.is_resident) keeper.history.note_resident(j.work.name, split);
  }
  // A device that has failed may have sent wrong data to those that gave this result.
  if ((j.waits && has_exchanged_) || devices.ranges.needs_idle_return) wait();
  keeper.learn(now);
  return running.used();
}

YOKE_INLINE bool core::advance(std::size_t items) { return current_->advance(items); }

YOKE_INLINE void core::on_devices(const std::string& name, const partition& where,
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

YOKE_INLINE partition core::one_each() const {
  return partition(std::vector<std::size_t>(size(), 1));
}

YOKE_INLINE void core::send(const std::string& name, const exchange& e,
                            const std::function<void()>& meanwhile) {
  if (e.flows.empty()) return meanwhile ? meanwhile() : void();
  const nvtx_range range(name);
  has_exchanged_ = size() > 1;
  meanwhile ? transfers.run(e, meanwhile) : traced(name, [&] { transfers.run(e); });
  if (devices.ranges.needs_idle_return) wait();
  if (!e.is_collective) return;
  ++keeper.history.collectives;
  for (const flow& f : e.flows)
    keeper.history.collective_bytes += static_cast<double>(f.count * f.element_bytes);
}

YOKE_INLINE void core::traced(const std::string& name, const std::function<void()>& work) {
  run_log* const log =
      keeper.trace ? keeper.open(workload{.name = name}, split_kind::planned, false) : nullptr;
  if (log == nullptr) return work();
  try {
    devices.conduct([&](device&) {
      for (const std::size_t i : devices.everyone())
        log->laps[i].push_back({0, devices[i].main.time()});
    });
    work();
    devices.conduct([&](device&) {
      for (const std::size_t i : devices.everyone())
        log->laps[i].back().stop = devices[i].main.time();
    });
  } catch (...) {
    keeper.discard();
    throw;
  }
  poll();
}

YOKE_INLINE std::optional<dealer> core::dealer_for(const job& j, const partition& split) {
  const bool calibrates =
      j.may_deal && j.placed == nullptr && size() > 1 && !policy->knows(infos_, j.work);
  const bool is_worth_dealing = j.work.dynamic && (size() > 1 || infos_[0].display);
  if (!is_worth_dealing && !calibrates) return {};
  const std::vector<lane> lanes =
      j.placed != nullptr
          ? lanes_of(std::vector<double>(split.counts().begin(), split.counts().end()), infos_)
          : policy->lanes(infos_, j.work);
  std::vector<dealer::player> players;
  for (const std::size_t i : devices.everyone()) {
    constexpr double display_piece_seconds = 0.1; // The watchdog ends a kernel at 2 s.
    const double speed = lanes[i].cap > 0 ? lanes[i].weight / std::max(lanes[i].step, 1e-30) : 0;
    players.push_back({speed, infos_[i].latency,
                       infos_[i].display ? display_piece_seconds : dealer::no_watchdog,
                       items_that_fit(infos_[i], j.work)});
  }
  return dealer(players, j.work.items, j.work.grain, j.work.dynamic);
}

} // namespace yoke::detail::inline YOKE_ABI
#endif
