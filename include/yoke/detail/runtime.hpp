#pragma once

#include <yoke/detail/device/device_set.hpp>
#include <yoke/detail/plan/compilation.hpp>
#include <yoke/detail/plan/function_ref.hpp>
#include <yoke/detail/schedule/chunk_scheduler.hpp>
#include <yoke/detail/schedule/job.hpp>
#include <yoke/detail/schedule/layout.hpp>
#include <yoke/detail/schedule/timing_collector.hpp>
#include <yoke/detail/transfer/transfer_engine.hpp>
#include <yoke/plan/any_policy.hpp>
#include <yoke/pool/progress.hpp>

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

namespace yoke {
inline namespace YOKE_ABI {

class pool_base;

} // namespace YOKE_ABI
} // namespace yoke

namespace yoke::detail {
inline namespace YOKE_ABI {

class execution;

/// What an algorithm needs to know of a device to size its chunks.
struct device_properties {
  bool is_gpu = false;
  std::size_t staging_bytes = 0; ///< The device memory that is set aside for transfers.
  double bytes_per_latency = 0;  ///< The bytes that its host link carries in one latency.
};

/// All that algorithms, containers and clusters may ask of a pool. Containers share ownership of
/// it, and so may outlive the pool.
///
/// The caller must hold the lock for every function but `lock`, `size`, `owns` and `advance`.
class runtime : public std::enable_shared_from_this<runtime> {
public:
  /// Starts the devices.
  runtime(const pool_options& options, std::shared_ptr<any_policy> policy, pool_reducer reducer,
          gpu_filter filter = {});
  ~runtime();

  /// Keeps other threads out of the pool. A thread may lock it again while it holds the lock.
  /// Throws invalid_argument from inside a body, and device_error after a fatal error.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> lock();

  [[nodiscard]] std::size_t size() const noexcept { return devices_.size(); }
  [[nodiscard]] bool owns(const device& d) const noexcept {
    return d.index < size() && &devices_[d.index] == &d;
  }

  /// Returns the devices as a policy sees them, with the memory that is available now.
  device_span infos();

  [[nodiscard]] device_properties properties(std::size_t index) const {
    const device& d = devices_[index];
    return {d.is_gpu(), d.mem.staging_bytes(), d.bytes_per_latency()};
  }

  /// Returns how the devices were chosen, and their free memory at that time.
  [[nodiscard]] const device_selection& selection() const noexcept { return devices_.chosen; }
  [[nodiscard]] const work_history& history() const noexcept { return collector_.history; }
  [[nodiscard]] bool has_progress_callback() const noexcept { return on_progress_ != nullptr; }

  /// Returns the policy as it is. `plan` and `wait` bring it up to date.
  [[nodiscard]] policy_interface& policy() const { return interface_of(*policy_); }
  [[nodiscard]] layout_set& layouts() noexcept { return layouts_; }

  /// Returns the policy's partition of `work`, which `key` identifies unless it has a name. It
  /// waits only for the first two timings of that work, which change the partition most.
  [[nodiscard]] partition plan(const workload& work, const work_key& key = {});

  /// Runs the job's body for each piece on its device's thread, and returns when all have returned.
  run_result run(const job& j);

  /// Adds `items` to the progress of the job that is running. Returns false once that has failed.
  /// Only a body with `job_options::reports_progress` calls it.
  bool advance(std::size_t items);

  /// Runs `body` once, untimed and with an empty shard, on each device that has items in `which`.
  /// If it `waits`, the stream work of those devices has ended when it returns.
  void on_devices(const std::string& name, const partition& which, function_ref<void(shard&)> body,
                  bool waits);

  /// Returns the partition with one item on every device.
  [[nodiscard]] partition one_each() const;

  /// Issues transfers between devices, in stream order. The work that `meanwhile` issues runs
  /// beside them, and must neither write their sources nor touch their targets.
  YOKE_ON_DEMAND
  void send(const std::string& name, const exchange& e,
            const std::function<void()>& meanwhile = {});

  /// Tests the links that have no route yet, as the first `send` otherwise does.
  void test_links();

  /// Returns the kind of memory that a host range is in. Throws if the pool cannot use it.
  memory_kind host_kind(const void* data, std::size_t bytes);

  /// Returns the kind of memory that `pointer` is in, and its GPU. Throws if it is managed memory
  /// that is meant for a CPU device which cannot use it.
  location locate(const void* pointer, std::size_t device_index);

  /// Allocates exactly `bytes[d]` on each device d. Throws capacity_error, and keeps nothing.
  [[nodiscard]] std::vector<buffer> allocate(const std::vector<std::size_t>& bytes);

  /// Allocates `bytes` on every device. It may use the memory that is kept back for temporaries.
  [[nodiscard]] std::vector<buffer> allocate_scratch(std::size_t bytes);

  /// Lowers a device's budget to one of `sharers` equal parts, for memory that other ranks use too.
  void share_memory(std::size_t index, std::size_t sharers);

  /// Returns cached memory to the system.
  void trim();

  /// Waits for all stream work, and learns from its timings.
  void wait();

private:
  friend pool_base; // It is this class's public face, and adds reports and traces.

  std::shared_ptr<any_policy> policy_;
  device_set devices_;
  transfer_engine transfers_;
  timing_collector collector_;
  layout_set layouts_;
  progress_callback on_progress_;
  std::recursive_mutex mutex_; // An algorithm holds the lock across its steps.
  std::vector<device_info> infos_;
  execution* current_ = nullptr;
  bool has_exchanged_ = false; // Whether devices have sent each other data since the last wait.

  /// Waits for all stream work and reads its events, but does not learn from them.
  void synchronize();

  /// Learns from the work that has ended, without waiting.
  void poll();

  /// Whether a call must wait for every device. One that returns a result must do so after an
  /// exchange, since a device that has failed may have sent wrong data to the others.
  [[nodiscard]] bool must_synchronize(bool returns_result) const {
    return (returns_result && has_exchanged_) || devices_.ranges.needs_idle_return;
  }

  /// Calls `work`, and puts what it issues on the timeline if there is one.
  void traced(const std::string& name, function_ref<void()> work);

  /// Returns a scheduler if the job's pieces are to be handed out while it runs.
  std::optional<chunk_scheduler> scheduler_for(const job& j, const workload& work);
};

} // namespace YOKE_ABI
} // namespace yoke::detail

#if YOKE_DEFINITIONS
#include <yoke/detail/schedule/execution.hpp>

namespace yoke::detail {
inline namespace YOKE_ABI {

YOKE_INLINE runtime::runtime(const pool_options& options, std::shared_ptr<any_policy> policy,
                             pool_reducer reducer, gpu_filter filter)
    : policy_(std::move(policy)), devices_(device_set::start(options, std::move(filter))),
      transfers_(devices_, std::move(reducer)), collector_(devices_) {
  for (const std::size_t i : devices_.everyone())
    infos_.push_back(devices_[i].info);
}

YOKE_INLINE runtime::~runtime() = default;

YOKE_INLINE std::unique_lock<std::recursive_mutex> runtime::lock() {
  if (worker_threads::is_worker())
    throw invalid_argument("a pool or container was called from inside a body. Use the shard "
                           "there, and call the pool before or after the run.");
  std::unique_lock held(mutex_);
  devices_.state.check();
  return held;
}

YOKE_INLINE device_span runtime::infos() {
  for (const std::size_t i : devices_.everyone()) {
    infos_[i].available_memory = devices_[i].mem.available();
    infos_[i].link_bandwidth = devices_[i].info.link_bandwidth;
  }
  return infos_;
}

YOKE_INLINE void runtime::synchronize() {
  devices_.on_coordinator([&](device&) { // Waking every thread would take longer than this loop.
    for (const std::size_t i : devices_.everyone()) {
      devices_[i].main.synchronize();
      devices_[i].link.sampler.read();
      collector_.read_ended(devices_[i]);
    }
    if (devices_.state.watching) devices_.state.watch();
  });
  has_exchanged_ = false;
}

YOKE_INLINE void runtime::wait() {
  synchronize();
  collector_.learn(policy(), infos());
}

YOKE_INLINE void runtime::trim() {
  devices_.on(devices_.everyone(), [](device& d) { d.mem.trim(); });
}

YOKE_INLINE memory_kind runtime::host_kind(const void* data, std::size_t bytes) {
  memory_kind kind = memory_kind::pageable;
  if (devices_.has_gpus() && bytes > 0)
    devices_.on_coordinator([&](device& d) { kind = d.host_kind(data, bytes); });
  return kind;
}

YOKE_INLINE location runtime::locate(const void* pointer, std::size_t device_index) {
  location found;
  devices_.on_coordinator([&](device& d) { found = d.api.locate(pointer); });
  if (!devices_[device_index].is_gpu() && found.kind == memory_kind::managed)
    devices_.ranges.require_cpu_access_to_managed();
  return found;
}

YOKE_INLINE std::vector<buffer> runtime::allocate(const std::vector<std::size_t>& bytes) {
  try {
    std::vector<buffer> blocks(size());
    devices_.on(devices_.everyone(),
                [&](device& d) { blocks[d.index] = d.mem.allocate(bytes[d.index]); });
    return blocks;
  } catch (const capacity_error&) {
    trim();
    throw;
  }
}

YOKE_INLINE std::vector<buffer> runtime::allocate_scratch(std::size_t bytes) {
  std::vector<buffer> blocks(size());
  devices_.on(devices_.everyone(), [&](device& d) {
    std::size_t slack = 0;
    blocks[d.index] = d.mem.scratch(bytes, slack);
  });
  return blocks;
}

YOKE_INLINE void runtime::share_memory(std::size_t index, std::size_t sharers) {
  devices_[index].mem.lower_budget(
      budget_of(selection().free_memory[index], sharers, devices_.options));
}

YOKE_INLINE void runtime::test_links() {
  devices_.on_coordinator([&](device&) { transfers_.links.decide(); });
}

YOKE_INLINE void runtime::poll() {
  if (collector_.oldest() == nullptr) return;
  devices_.on_coordinator([&](device&) {
    for (const std::size_t i : devices_.everyone())
      collector_.read_ended(devices_[i]);
  });
  collector_.learn(policy(), infos());
}

YOKE_INLINE partition runtime::plan(const workload& work, const work_key& key) {
  const work_key known_as = key_of(work, key);
  if (const run_log* const oldest = collector_.oldest(); oldest != nullptr && policy().learns) {
    const work_record* const record = history().find(known_as);
    if (size() > 1 && record != nullptr &&
        record->timed_calls < std::min<std::size_t>(record->calls, 2)) {
      wait();
    } else if (seconds_since(oldest->issued) > 200e-6) {
      poll();
    }
  }
  return policy().plan(infos(), named(work, known_as));
}

YOKE_INLINE run_result runtime::run(const job& j) {
  validate(j.work);
  const job_options& options = j.options;
  const work_key key = key_of(j.work, j.key);
  const partition shares = j.partition != nullptr ? *j.partition : plan(j.work, key);
  require_devices(shares, size());
  if (shares.total() == 0) return {shares};

  const device_span now = infos();
  workload work = named(j.work, key);
  std::optional<chunk_scheduler> scheduler = scheduler_for(j, work);
  std::vector<std::size_t> active;
  for (const std::size_t i : devices_.everyone())
    if (scheduler ? scheduler->is_active(i) : shares.counts()[i] > 0) active.push_back(i);
  const split_kind kind = scheduler             ? split_kind::scheduled
                          : options.is_resident ? split_kind::resident
                                                : split_kind::planned;
  work_record* const record = options.is_timed ? &collector_.history.touch(key, size()) : nullptr;
  run_log* const log =
      collector_.open({key, std::move(work), kind, options.is_timed, options.teaches});

  execution bodies(j, key, shares, std::move(scheduler), collector_, log, record, on_progress_);
  current_ = &bodies;
  try {
    devices_.on(active, [&](device& d) { bodies.run_on(d, items_that_fit(now[d.index], j.work)); });
  } catch (...) {
    if (log != nullptr) collector_.discard();
    throw;
  }
  if (record != nullptr) {
    record->add_call(now, j.work);
    if (options.is_resident) layouts_.add_call(key, shares);
  }
  if (!options.teaches || must_synchronize(options.waits)) synchronize();
  const bool has_timings = log != nullptr && options.is_timed;
  run_result result{bodies.used(), collector_.learn(policy(), now)};
  if (!has_timings) result.timings.clear(); // They are those of an earlier call.
  return result;
}

YOKE_INLINE bool runtime::advance(std::size_t items) { return current_->advance(items); }

YOKE_INLINE void runtime::on_devices(const std::string& name, const partition& which,
                                     function_ref<void(shard&)> body, bool waits) {
  std::vector<std::size_t> active;
  for (const std::size_t i : devices_.everyone())
    if (which.counts()[i] > 0) active.push_back(i);
  traced(name, [&] {
    devices_.on(active, [&](device& d) {
      const nvtx_range range(name);
      shard s = access::make_shard(d, {});
      body(s);
      d.api.check_launches();
      if (waits) d.main.synchronize();
      d.link.flush();
    });
  });
  if (must_synchronize(waits)) wait();
}

YOKE_INLINE partition runtime::one_each() const {
  return partition(std::vector<std::size_t>(size(), 1));
}

YOKE_INLINE_ON_DEMAND
void runtime::send(const std::string& name, const exchange& e,
                   const std::function<void()>& meanwhile) {
  if (e.flows.empty()) return meanwhile ? meanwhile() : void();
  const nvtx_range range(name);
  has_exchanged_ = size() > 1;
  meanwhile ? transfers_.run(e, meanwhile) : traced(name, [&] { transfers_.run(e); });
  if (must_synchronize(false)) wait();
  if (!e.is_collective) return;
  ++collector_.history.collectives;
  for (const flow& f : e.flows)
    collector_.history.collective_bytes += static_cast<double>(f.count * f.element_bytes);
}

YOKE_INLINE void runtime::traced(const std::string& name, function_ref<void()> work) {
  run_log* const log =
      collector_.trace ? collector_.open({{name}, {}, split_kind::planned, false}) : nullptr;
  if (log == nullptr) return work();
  try {
    devices_.on_coordinator([&](device&) {
      for (const std::size_t i : devices_.everyone())
        log->spans[i].push_back({0, devices_[i].main.record_timed()});
    });
    work();
    devices_.on_coordinator([&](device&) {
      for (const std::size_t i : devices_.everyone())
        log->spans[i].back().stop = devices_[i].main.record_timed();
    });
  } catch (...) {
    collector_.discard();
    throw;
  }
  poll();
}

YOKE_INLINE std::optional<chunk_scheduler> runtime::scheduler_for(const job& j,
                                                                  const workload& work) {
  const bool calibrates = j.options.may_calibrate && j.partition == nullptr && size() > 1 &&
                          !policy().knows(infos_, work);
  const bool is_uneven = work.dynamic && (size() > 1 || infos_[0].display);
  if (!is_uneven && !calibrates) return {};
  const std::vector<device_cost> costs = j.partition != nullptr
                                             ? device_costs_of(*j.partition, infos_)
                                             : policy().device_costs(infos_, work);
  std::vector<chunk_scheduler::device_limits> limits;
  for (const std::size_t i : devices_.everyone()) {
    constexpr double display_piece_seconds = 0.1; // A display's watchdog ends a kernel at 2 s.
    const double speed = costs[i].cap > 0 ? costs[i].weight / std::max(costs[i].step, 1e-30) : 0;
    limits.push_back({speed, infos_[i].latency,
                      infos_[i].display ? display_piece_seconds : chunk_scheduler::no_watchdog,
                      items_that_fit(infos_[i], j.work)});
  }
  return chunk_scheduler(limits, j.work.items, j.work.grain, j.work.dynamic);
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
