// pool_base's functions.
#pragma once

#include <yoke/pool/pool_base.hpp>

#if YOKE_DEFINITIONS
#include <yoke/detail/schedule/best_devices.hpp>
#include <yoke/detail/schedule/explain.hpp>

namespace yoke {
inline namespace YOKE_ABI {

YOKE_INLINE std::vector<device_info> pool_base::devices() const {
  const auto lock = inside()->lock();
  runtime_->refresh_budgets(false);
  const auto infos = runtime_->infos();
  return {infos.begin(), infos.end()};
}

YOKE_INLINE partition pool_base::plan(const workload& work) const {
  const auto lock = inside()->lock();
  return runtime_->plan(work);
}

YOKE_INLINE std::optional<double> pool_base::expected_seconds(const workload& work) const {
  const auto lock = inside()->lock();
  const partition shares = runtime_->plan(work);
  return yoke::expected_seconds(*runtime_->policy_, runtime_->infos(), work, shares);
}

YOKE_INLINE void pool_base::join(ticket& pending) {
  const auto lock = inside()->lock();
  if (!pending.pool_) return;
  if (pending.pool_ != runtime_)
    throw invalid_argument("a ticket was given to a pool other than the one that issued it.");
  runtime_->join(pending.number_);
  pending.pool_.reset();
}

YOKE_INLINE void pool_base::wait() {
  const auto lock = inside()->lock();
  runtime_->wait();
  runtime_->devices_.ranges.needs_idle_return = false;
}

YOKE_INLINE void pool_base::trim() {
  const auto lock = inside()->lock();
  runtime_->trim();
}

YOKE_INLINE std::vector<link_info> pool_base::links() {
  const auto lock = inside()->lock();
  runtime_->test_links();
  return runtime_->transfers_->links.all();
}

YOKE_INLINE pool_report pool_base::report() const {
  const auto lock = inside()->lock();
  runtime_->wait();
  const detail::device_selection& chosen = runtime_->selection();
  const detail::transfer_engine& transfers = *runtime_->transfers_;
  pool_report r{.devices = devices(),
                .skipped = chosen.skipped,
                .links = transfers.links.all(),
                .notes = chosen.notes};
  r.notes.insert(r.notes.end(), transfers.notes.begin(), transfers.notes.end());
  for (std::string& line : detail::describe_imbalance(chosen.members))
    r.notes.push_back(std::move(line));
  for (const std::size_t i : runtime_->devices_.everyone()) {
    r.peak_scratch.push_back(runtime_->devices_[i].peak_scratch);
    r.bytes.from_host += runtime_->devices_[i].link.uploaded;
    r.bytes.to_host += runtime_->devices_[i].link.downloaded;
  }
  for (const link_info& link : r.links)
    (link.way == route::direct ? r.bytes.direct : r.bytes.staged) += link.bytes;
  r.bytes.staged += transfers.links.pinned_slot_bytes;
  r.bytes.by_reducer = transfers.offers.delegated_bytes;
  std::vector<std::size_t> used_bytes;
  for (const std::size_t i : runtime_->devices_.everyone())
    used_bytes.push_back(runtime_->devices_[i].mem.used());
  const auto longest = detail::explain(r, runtime_->history(), runtime_->policy().learns);
  detail::choose_best_devices(r, runtime_->history(), longest, used_bytes);
  return r;
}

YOKE_INLINE void pool_base::start_trace() {
  const auto lock = inside()->lock();
  runtime_->wait();
  runtime_->collector_->start_trace();
}

YOKE_INLINE void pool_base::write_trace(std::ostream& out) {
  const auto lock = inside()->lock();
  runtime_->wait();
  auto& trace = runtime_->collector_->trace;
  if (!trace) throw invalid_argument("there is no trace to write. Call start_trace first.");
  trace->write(out, runtime_->infos());
  if (!out.flush())
    throw invalid_argument("the trace could not be written. Check that its stream is open.");
  trace.reset();
}

YOKE_INLINE void pool_base::on_progress(progress_callback callback) {
  const auto lock = inside()->lock();
  runtime_->on_progress_ = std::move(callback);
}

YOKE_INLINE pool_base::pool_base(pool_options options, any_policy given_policy,
                                 detail::pool_reducer reducer, const void* library)
    : library_(library) {
  auto policy = std::make_shared<any_policy>(std::move(given_policy));

  detail::validate_options(options);
  const auto should_defer = detail::deferred_start::is_wanted.load();
  if (should_defer != nullptr && detail::is_default_selection(options) && should_defer() &&
      !detail::candidate_gpus().empty()) {
    deferred_ = std::make_unique<detail::deferred_start>();
    deferred_->options = std::move(options);
    deferred_->policy = std::move(policy);
    deferred_->reducer = std::move(reducer);
  } else {
    runtime_ =
        detail::runtime::start(options, std::move(policy), std::move(reducer), {{}, {}, library_});
  }
}

YOKE_INLINE const std::shared_ptr<detail::runtime>& pool_base::inside() const {
  if (deferred_) {
    const std::lock_guard lock(deferred_->mutex);
    if (!runtime_) start_deferred({});
  }
  if (!runtime_) throw invalid_argument("this pool was moved from.");
  return runtime_;
}

YOKE_INLINE any_policy& pool_base::current_policy() const {
  if (!has_started()) return *deferred_->policy;
  const auto lock = inside()->lock();
  runtime_->poll();
  for (detail::work_record& record : runtime_->collector_->history.records)
    record.forget_plan(); // The caller may replace the policy.
  return *runtime_->policy_;
}

YOKE_INLINE bool pool_base::has_started() const {
  if (!deferred_) return true;
  const std::lock_guard lock(deferred_->mutex);
  return runtime_ != nullptr;
}

YOKE_INLINE void pool_base::start_deferred(const std::vector<int>& ordinals) const {
  runtime_ = detail::runtime::start(deferred_->options, deferred_->policy, deferred_->reducer,
                                    {ordinals, {}, library_});
  deferred_->reducer = {}; // The pool's own thread must be the one that destroys it.
}

YOKE_INLINE void pool_base::restart(const std::vector<int>& ordinals) {
  if (deferred_) {
    const std::lock_guard lock(deferred_->mutex);
    if (!runtime_) return start_deferred(ordinals);
  }
  auto next = detail::runtime::start(runtime_->devices_.options, runtime_->policy_,
                                     runtime_->transfers_->reducer(), {ordinals, {}, library_});
  next->on_progress_ = runtime_->on_progress_;
  runtime_ = std::move(next);
}

YOKE_INLINE void pool_base::order(std::size_t index, stream_handle theirs, bool theirs_first) {
  const auto lock = inside()->lock();
  if (index >= size() || !runtime_->devices_[index].is_gpu())
    throw invalid_argument(detail::text({"device ", index, " is no GPU of this pool of ", size(),
                                         ", so it has no stream to order."}));
  detail::device& d = runtime_->devices_[index];
  const stream_handle ours = d.main.handle();
  detail::order_streams(theirs_first ? theirs : ours, theirs_first ? ours : theirs, d.bridge.get(),
                        d.api, d.info);
}

} // namespace YOKE_ABI
} // namespace yoke
#endif
