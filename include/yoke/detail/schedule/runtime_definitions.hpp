// The runtime's functions. Only they need to know its transfer engine and timing collector.
#pragma once

#include <yoke/detail/runtime.hpp>

#if YOKE_DEFINITIONS
#include <yoke/detail/schedule/execution.hpp>
#include <yoke/detail/transfer/transfer_engine.hpp>

namespace yoke::detail {
inline namespace YOKE_ABI {

YOKE_INLINE runtime::runtime(const pool_options& options, std::shared_ptr<any_policy> policy,
                             pool_reducer reducer, gpu_filter filter)
    : policy_(std::move(policy)), devices_(device_set::start(options, std::move(filter))),
      transfers_(std::make_unique<transfer_engine>(devices_, std::move(reducer))),
      collector_(std::make_unique<timing_collector>(devices_)) {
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

YOKE_INLINE const work_history& runtime::history() const noexcept { return collector_->history; }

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
      collector_->read_ended(devices_[i]);
    }
    if (devices_.state.watching) devices_.state.watch();
  });
  has_exchanged_ = false;
}

YOKE_INLINE void runtime::wait() {
  synchronize();
  collector_->learn(policy(), infos());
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
  devices_.on_coordinator([&](device&) { transfers_->links.decide(); });
}

YOKE_INLINE void runtime::poll() {
  if (collector_->oldest() == nullptr) return;
  devices_.on_coordinator([&](device&) {
    for (const std::size_t i : devices_.everyone())
      collector_->read_ended(devices_[i]);
  });
  collector_->learn(policy(), infos());
}

YOKE_INLINE partition runtime::plan(const workload& work, const work_key& key) {
  const work_key known_as = key_of(work, key);
  if (const run_log* const oldest = collector_->oldest(); oldest != nullptr && policy().learns) {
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
  work_record* const record = options.is_timed ? &collector_->history.touch(key, size()) : nullptr;
  run_log* const log =
      collector_->open({key, std::move(work), kind, options.is_timed, options.teaches});

  execution bodies(j, key, shares, std::move(scheduler), *collector_, log, record, on_progress_);
  current_ = &bodies;
  try {
    devices_.on(active, [&](device& d) { bodies.run_on(d, items_that_fit(now[d.index], j.work)); });
  } catch (...) {
    if (log != nullptr) collector_->discard();
    throw;
  }
  if (record != nullptr) {
    record->add_call(now, j.work);
    if (options.is_resident) layouts_.add_call(key, shares);
  }
  if (!options.teaches || must_synchronize(options.waits)) synchronize();
  const bool has_timings = log != nullptr && options.is_timed;
  run_result result{bodies.used(), collector_->learn(policy(), now)};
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
  meanwhile ? transfers_->run(e, meanwhile) : traced(name, [&] { transfers_->run(e); });
  if (must_synchronize(false)) wait();
  if (!e.is_collective) return;
  ++collector_->history.collectives;
  for (const flow& f : e.flows)
    collector_->history.collective_bytes += static_cast<double>(f.count * f.element_bytes);
}

YOKE_INLINE void runtime::traced(const std::string& name, function_ref<void()> work) {
  run_log* const log =
      collector_->trace ? collector_->open({{name}, {}, split_kind::planned, false}) : nullptr;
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
    collector_->discard();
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
