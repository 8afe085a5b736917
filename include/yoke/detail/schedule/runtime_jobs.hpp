// The runtime's functions that plan and run jobs.
#pragma once

#include <yoke/detail/runtime.hpp>

#if YOKE_DEFINITIONS
#include <yoke/detail/schedule/execution.hpp>

namespace yoke::detail {
inline namespace YOKE_ABI {

YOKE_INLINE void runtime::poll() {
  if (collector_->oldest() == nullptr) return;
  devices_.on_events([&](device&) {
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
        (record->timed_calls < std::min<std::size_t>(record->calls, 2) ||
         collector_->awaits_retry(known_as))) {
      wait();
    } else if (seconds_since(oldest->issued) > 200e-6) {
      poll();
    }
  }
  // New work may have to allocate. Warm work looks again only while it is missing some memory.
  const work_record* const known = history().find(known_as);
  if (is_stale_ || known == nullptr || known->calls == 0 ||
      (*blame() != 0 && seconds_since(refreshed_) > 0.1))
    refresh_budgets(false);
  const workload seen = history().for_policy(work, known_as);
  try {
    return plan_within_memory(seen);
  } catch (const capacity_error&) {
    refresh_budgets(true);
  }
  try {
    return plan_within_memory(seen);
  } catch (const capacity_error& refusal) {
    if (*blame() == 0) throw;
    throw capacity_error(text({blame(), "Now ", std::string_view(refusal.what()).substr(6)}),
                         refusal.needed(), refusal.available());
  }
}

YOKE_INLINE partition runtime::plan_within_memory(const workload& work) {
  if (!has_starved_device_) return policy().plan(infos(), work);
  // Work that needs no memory of its own fits anywhere, so it is given a byte that those lack.
  static_cast<void>(infos());
  std::vector<device_info> devices = infos_;
  for (const std::size_t i : devices_.everyone())
    devices[i].available_memory += devices_[i].mem.is_starved() ? 0U : 1U;
  if (!has_any_memory(devices)) return policy().plan(infos_, work);
  workload needy = work;
  needy.fixed_bytes = saturating_sum(work.fixed_bytes, 1);
  return policy().plan(devices, needy);
}

YOKE_INLINE run_result runtime::run(const job& j) {
  validate(j.work);
  const job_options& options = j.options;
  const work_key named_key{j.work.name};
  const work_key& key = j.work.name.empty() ? j.key : named_key;
  if (j.partition != nullptr) require_devices(*j.partition, size());
  if (j.work.items == 0) return {j.partition != nullptr ? *j.partition : plan(j.work, key)};

  work_record* record = options.is_timed ? &collector_->history.touch(key, size()) : nullptr;
  bool is_timed = record != nullptr &&
                  record->wants_timing(j.work.items, options.is_resident ? j.partition : nullptr);
  const partition* shares = j.partition;
  if (shares == nullptr && record != nullptr) {
    if (collector_->awaits_retry(key)) {
      poll();
      record = &collector_->history.touch(key, size());
    }
    // A retry may be costly, so the calls that are issued while it runs do not repeat it.
    const bool awaits_retry = collector_->awaits_retry(key);
    if ((awaits_retry || !is_timed) && !is_stale_)
      shares = record->kept_plan(infos(), j.work, awaits_retry);
  }
  partition planned;
  std::optional<chunk_scheduler> scheduler;
  if (shares == nullptr) {
    shares = &(planned = plan(j.work, key));
    if (record != nullptr)
      record = &collector_->history.touch(key, size()); // Learning may evict it.
  }
  const device_span now = infos();
  if (shares == &planned || j.work.dynamic) scheduler = scheduler_for(j, named(j.work, key));
  const split_kind kind = scheduler             ? split_kind::scheduled
                          : options.is_resident ? split_kind::resident
                                                : split_kind::planned;
  const bool is_new_plan = shares == &planned && record != nullptr && !scheduler;
  const bool is_retry = is_new_plan && policy().learns && record->is_retry(planned);
  if (is_new_plan && record->is_unsettled(planned)) is_timed = true;
  is_timed = options.is_timed && (is_timed || scheduler || !options.teaches || collector_->trace);
  run_log* const log =
      is_timed || scheduler || !options.teaches || collector_->trace
          ? collector_->open({key, named(j.work, key), kind, is_timed, options.teaches})
          : nullptr;

  if (log != nullptr && is_timed) {
    log->calls = record->take_calls();
    log->is_retry = is_retry;
  }
  execution bodies(j, key, *shares, std::move(scheduler), *collector_, log, record, on_progress_,
                   heap_);
  current_ = &bodies;
  try {
    on_active([&](std::size_t i) { return bodies.is_active(i); },
              options.is_builtin && !on_progress_,
              [&](device& d) { bodies.run_on(d, now[d.index]); });
  } catch (...) {
    if (log != nullptr) collector_->discard();
    is_stale_ = true;
    throw;
  }
  if (log != nullptr && bodies.is_cut_short) log->is_timed = false;
  if (record != nullptr) {
    record->add_call(now, j.work);
    if (options.is_resident) {
      running_totals weights = layouts_.add_call(key, *shares, j.work.cost_prefix);
      if (log != nullptr) log->work.cost_prefix = std::move(weights);
    }
    if (is_new_plan && j.work.min_gain > 0) record->remember(planned);
    if (is_new_plan && !is_retry && policy().is_repeatable) record->keep_plan(j.work, planned);
  }
  if (!options.teaches || must_synchronize(options.waits))
    synchronize(devices_.ranges.needs_idle_return);
  run_result result{options.returns_partition ? bodies.used() : partition(),
                    collector_->learn(policy(), now)};
  if (log == nullptr || !is_timed) result.timings.clear(); // They are those of an earlier call.
  return result;
}

YOKE_INLINE void runtime::discard_timing() noexcept { current_->is_cut_short = true; }

YOKE_INLINE bool runtime::advance(std::size_t items) { return current_->advance(items); }

YOKE_INLINE std::optional<chunk_scheduler> runtime::scheduler_for(const job& j,
                                                                  const workload& work) {
  const bool calibrates = j.options.may_calibrate && j.partition == nullptr && size() > 1 &&
                          !is_weighted(work) && work.min_share == 0 && work.min_gain == 0 &&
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
                      devices_[i].mem.is_starved() ? 0 : items_that_fit(infos_[i], j.work)});
  }
  if (!any_where(limits, [](const auto& l) { return l.prior > 0 && l.limit > 0; })) return {};
  return chunk_scheduler(limits, j.work.items, j.work.grain, j.work.dynamic);
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
