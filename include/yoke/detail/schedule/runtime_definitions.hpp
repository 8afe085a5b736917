// The runtime's functions, but for jobs. Only they need to know its transfer engine and timing
// collector.
#pragma once

#include <yoke/detail/runtime.hpp>

#if YOKE_DEFINITIONS
#include <yoke/detail/device/nvtx.hpp>
#include <yoke/detail/schedule/timing_collector.hpp>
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

YOKE_INLINE std::shared_ptr<runtime> runtime::start(const pool_options& options,
                                                    std::shared_ptr<any_policy> policy,
                                                    pool_reducer reducer, gpu_filter filter) {
  return {new runtime(options, std::move(policy), std::move(reducer), std::move(filter)),
          [](runtime* ended) {
            if (!ended->is_forked() && !ended->devices_.is_busy()) delete ended;
          }};
}

YOKE_INLINE std::unique_lock<std::recursive_mutex> runtime::lock() {
  if (is_forked())
    throw invalid_argument(
        "a pool or container was used in the child of a fork, which has none of the pool's threads "
        "and no CUDA context. Make a new process with exec, or fork before making the pool.");
  if (devices_.is_inside_task())
    throw invalid_argument("a pool or container was called from inside a body. Use the shard "
                           "there, and call the pool before or after the run.");
  std::unique_lock held(mutex_);
  devices_.state.check();
  if (must_join_ && !background_.is_open() && must_join_.exchange(false)) join(SIZE_MAX);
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

YOKE_INLINE void runtime::refresh_budgets(bool thoroughly) {
  const auto refresh = [&](device& d) { d.mem.refresh(thoroughly); };
  size() == 1 ? devices_.on_any_thread(0, refresh) : devices_.on(devices_.everyone(), refresh);
  const bool had_starved = std::exchange(
      has_starved_device_,
      any_where(devices_.everyone(), [&](std::size_t i) { return devices_[i].mem.is_starved(); }));
  if (had_starved || has_starved_device_)
    for (work_record& record : collector_->history.records)
      record.forget_plan();
  refreshed_ = clock::now();
  is_stale_ = false;
}

YOKE_INLINE const char* runtime::blame() const {
  const std::size_t i =
      index_where(devices_.everyone(), [&](std::size_t d) { return devices_[d].mem.is_lowered(); });
  return i < size() ? devices_[i].mem.blame() : "";
}

YOKE_INLINE void runtime::return_to_resources() noexcept {
  if (!devices_.has_resources() || devices_.is_inside_task() || devices_.state.failed()) return;
  if (const std::unique_lock held(mutex_, std::try_to_lock); held) {
    try {
      devices_.on(devices_.everyone(), [](device& d) {
        if (d.mem.has_resource()) d.mem.trim(true);
      });
    } catch (...) { // NOLINT(bugprone-empty-catch): the next call reports a fatal error.
    }
  }
}

YOKE_INLINE void runtime::synchronize(bool all) {
  devices_.on_events([&](device&) { // Waking every thread would take longer than this loop.
    if (all) background_.wait();
    for (const std::size_t i : devices_.everyone()) {
      devices_[i].main.synchronize();
      devices_[i].link.sampler.read();
      collector_->read_ended(devices_[i]);
    }
    if (devices_.state.watching) devices_.state.watch();
  });
  if (!background_.is_open()) has_exchanged_ = false;
}

YOKE_INLINE void runtime::settle(bool returns_result) {
  if (!must_synchronize(returns_result)) return;
  synchronize(devices_.ranges.needs_idle_return);
  collector_->learn(policy(), infos());
}

YOKE_INLINE void runtime::wait() {
  synchronize(true);
  collector_->learn(policy(), infos());
}

YOKE_INLINE_ON_DEMAND
std::size_t runtime::in_background(function_ref<void()> work) { return background_.issue(work); }

YOKE_INLINE void runtime::join(std::size_t number) {
  if (background_.join(number)) has_exchanged_ = size() > 1;
}

YOKE_INLINE void runtime::trim() {
  devices_.on(devices_.everyone(), [](device& d) { d.mem.trim(); });
  is_stale_ = true;
}

YOKE_INLINE memory_kind runtime::host_kind(const void* data, std::size_t bytes) {
  memory_kind kind = memory_kind::pageable;
  if (devices_.has_gpus() && bytes > 0)
    devices_.on_events([&](device& d) { kind = d.host_kind(data, bytes); });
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

YOKE_INLINE std::vector<buffer> runtime::allocate_scratch(std::size_t bytes,
                                                          const partition* which) {
  std::vector<buffer> blocks(size());
  on_active([&](std::size_t i) { return which == nullptr || which->counts()[i] > 0; }, true,
            [&](device& d) {
              std::size_t slack = 0;
              blocks[d.index] = d.mem.scratch(bytes, slack);
            });
  return blocks;
}

YOKE_INLINE void runtime::share_memory(std::size_t index, std::size_t sharers) {
  if (!devices_[index].mem.has_resource())
    devices_[index].mem.share(sharers, selection().free_memory[index]);
}

YOKE_INLINE void runtime::test_links() {
  devices_.on_coordinator([&](device&) { transfers_->links.decide(); });
}

inline void run_body(device& d, const std::string& name, function_ref<void(shard&)> body,
                     bool is_users) {
  const nvtx_range range(name);
  shard s = access::make_shard(d, {});
  body(s);
  d.api.check_launches(is_users);
  access::join_streams(s);
}

YOKE_INLINE void runtime::on_devices(const std::string& name, const partition& which,
                                     function_ref<void(shard&)> body, bool waits) {
  traced(name, [&] {
    on_active([&](std::size_t i) { return which.counts()[i] > 0; }, true,
              [&](device& d) {
                run_body(d, name, body, false);
                if (waits) d.main.synchronize();
                d.link.flush();
              });
  });
  settle(waits);
}

YOKE_INLINE void runtime::each_device(function_ref<void(shard&)> body) {
  const std::string name = "each_device";
  traced(name, [&] {
    devices_.on(devices_.everyone(), [&](device& d) {
      const foreign_code guard{d.api};
      run_body(d, name, body, true);
      d.link.flush();
    });
  });
  settle(false);
}

YOKE_INLINE partition runtime::one_each() const {
  return partition(std::vector<std::size_t>(size(), 1));
}

YOKE_INLINE_ON_DEMAND
void runtime::send(const std::string& name, const exchange& e, function_ref<void()> meanwhile) {
  if (e.flows.empty()) return meanwhile ? meanwhile() : void();
  const nvtx_range range(name);
  has_exchanged_ = size() > 1;
  const auto issue = [&] { transfers_->run(e, background_.is_open(), meanwhile); };
  meanwhile || !e.wave_ends.empty() ? issue() : traced(name, issue);
  settle(false);
  if (!e.is_collective) return;
  std::size_t bytes = 0;
  for (const flow& f : e.flows)
    bytes += f.count * f.element_bytes;
  collector_->history.add_collective(bytes, background_.is_open());
}

YOKE_INLINE void runtime::traced(const std::string& name, function_ref<void()> work) {
  run_log* const log =
      collector_->trace ? collector_->open({{name}, {}, split_kind::planned, false}) : nullptr;
  if (log == nullptr) return work();
  try {
    devices_.on_coordinator([&](device&) {
      for (const std::size_t i : devices_.everyone())
        log->spans[i].push_back({0, 0, devices_[i].main.record_timed()});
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

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
