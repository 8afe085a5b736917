#pragma once

#include <yoke/detail/device/user_stream.hpp>
#include <yoke/detail/plan/compilation.hpp>
#include <yoke/detail/runtime.hpp>
#include <yoke/detail/schedule/deferred_start.hpp>
#include <yoke/pool/report.hpp>

#include <concepts>
#include <functional>
#include <memory>
#include <ostream>
#include <string>
#include <vector>

namespace yoke {
inline namespace YOKE_ABI {

/// What a device_pool of any policy and reducer can do. Take a `pool_base&` to accept them all.
///
/// Calls from several threads run one at a time. All but `size` throw invalid_argument if they are
/// made from inside a body, and device_error once a device has failed. A function does not wait for
/// stream work unless it says so.
class pool_base {
public:
  pool_base(const pool_base&) = delete;
  pool_base& operator=(const pool_base&) = delete;

  /// Returns the number of devices.
  [[nodiscard]] std::size_t size() const { return inside()->size(); }

  /// Describes the devices, with the memory that is available now.
  [[nodiscard]] std::vector<device_info> devices() const;

  /// Returns the partition that `run` would use now. A learning policy first waits for the first
  /// two timings of work with this name. Throws as yoke::plan does.
  [[nodiscard]] partition plan(const workload& work) const;

  /// Partitions the work as `plan` does, and calls `body(shard&)` for each piece on its device's
  /// thread, on all devices at once.
  ///
  /// Returns the number of items that each device took, once every body has returned. Their stream
  /// work may still be running. If bodies throw, the exception of the lowest device is rethrown.
  /// Throws cancelled if the progress callback stops it.
  template <std::invocable<shard&> Body>
  partition run(const workload& work, Body&& body) {
    detail::job j{.work = work};
    return submit(j, body);
  }

  /// Does the same over the partition of data that is on the devices already, such as
  /// `x.partition()`. Throws invalid_argument unless `where` has one count for each device.
  template <std::invocable<shard&> Body>
  partition run(const partition& where, std::string name, Body&& body) {
    detail::job j{.partition = &where};
    j.options.is_resident = true;
    j.work.items = where.total();
    j.work.name = std::move(name);
    return submit(j, body);
  }

  template <std::invocable<shard&> Body>
  partition run(const partition& where, Body&& body) {
    return run(where, "", body);
  }

  /// Calls `body` once on every device, untimed and with no items. Use it for set-up and for weight
  /// updates. It returns and rethrows as `run` does.
  template <std::invocable<shard&> Body>
  void each_device(Body&& body) {
    const auto lock = inside()->lock();
    runtime_->on_devices("each_device", runtime_->one_each(), std::ref(body), false);
  }

  /// Waits for all of the pool's stream work. Throws device_error if any of it failed.
  void wait();

  /// Returns the cached memory of scratch and of destroyed containers to the system. It waits for
  /// the devices that have any.
  void trim();

  /// Orders the pool's later work on `device` after the work that is now in your stream. Throws
  /// invalid_argument unless `device` is a GPU of the pool and the stream belongs to it.
  void order_after(std::size_t device, stream_handle stream) { order(device, stream, true); }

  /// Orders your stream's later work after the pool's work so far on `device`. Throws
  /// invalid_argument unless `device` is a GPU of the pool.
  void order_before(std::size_t device, stream_handle stream) { order(device, stream, false); }

  /// Returns the route of every pair of devices. It first tests those that are still undecided, and
  /// waits for those tests.
  [[nodiscard]] std::vector<link_info> links();

  /// Waits for the work so far, and returns what each device did and why.
  [[nodiscard]] pool_report report() const;

  /// Waits for the work so far, and starts to record a timeline of at most 200,000 spans.
  void start_trace();

  /// Waits for the work so far, ends the recording, and writes it as JSON that Perfetto opens.
  /// Throws invalid_argument if no trace was started or `out` fails.
  void write_trace(std::ostream& out);

  /// Sets the function that is told the progress of streamed, `dynamic` and `multi_pass` work. An
  /// empty one turns that off. It is called on the pool's threads, one call at a time.
  void on_progress(progress_callback callback);

protected:
  pool_base(pool_options options, any_policy policy, detail::pool_reducer reducer);
  pool_base(pool_base&&) noexcept = default;
  pool_base& operator=(pool_base&&) noexcept = default;
  ~pool_base() = default;

  /// Returns the runtime, after starting the devices if that was deferred.
  [[nodiscard]] const std::shared_ptr<detail::runtime>& inside() const;

  /// Returns the policy, once it has observed all work that has ended. It starts no device.
  [[nodiscard]] any_policy& current_policy() const;

private:
  friend detail::access;

  mutable std::shared_ptr<detail::runtime> runtime_;
  std::unique_ptr<detail::deferred_start> deferred_;

  template <class Body>
  partition submit(detail::job& j, Body& body) {
    j.key = work_key::of<std::decay_t<Body>>("run");
    j.body = std::ref(body);
    const auto lock = inside()->lock();
    return runtime_->run(j).partition;
  }

  void order(std::size_t index, stream_handle theirs, bool theirs_first);
  [[nodiscard]] bool has_started() const;
  /// Starts or restarts a default pool on the usable GPUs among `ordinals`, with the same policy
  /// and reducer. The pool must have no containers. If this throws, the pool is unchanged.
  void restart(const std::vector<int>& ordinals);
  /// The caller holds the lock of `deferred_`.
  void start_deferred(const std::vector<int>& ordinals) const;
};

} // namespace YOKE_ABI
} // namespace yoke

#if YOKE_DEFINITIONS
#include <yoke/detail/schedule/explain.hpp>

namespace yoke {
inline namespace YOKE_ABI {

YOKE_INLINE std::vector<device_info> pool_base::devices() const {
  const auto lock = inside()->lock();
  const auto infos = runtime_->infos();
  return {infos.begin(), infos.end()};
}

YOKE_INLINE partition pool_base::plan(const workload& work) const {
  const auto lock = inside()->lock();
  return runtime_->plan(work);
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
    r.bytes.from_host += runtime_->devices_[i].link.uploaded;
    r.bytes.to_host += runtime_->devices_[i].link.downloaded;
  }
  for (const link_info& link : r.links)
    (link.way == route::direct ? r.bytes.direct : r.bytes.staged) += link.bytes;
  r.bytes.staged += transfers.links.pinned_slot_bytes;
  r.bytes.by_reducer = transfers.delegated_bytes;
  detail::explain(r, runtime_->history(), runtime_->policy().learns);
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
                                 detail::pool_reducer reducer) {
  auto policy = std::make_shared<any_policy>(std::move(given_policy));

  detail::validate_options(options);
  const auto should_defer = detail::deferred_start::is_wanted;
  if (should_defer != nullptr && detail::is_default_selection(options) && should_defer() &&
      !detail::candidate_gpus().empty()) {
    deferred_ = std::make_unique<detail::deferred_start>();
    deferred_->options = std::move(options);
    deferred_->policy = std::move(policy);
    deferred_->reducer = std::move(reducer);
  } else {
    runtime_ = std::make_shared<detail::runtime>(options, std::move(policy), std::move(reducer));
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
  return *runtime_->policy_;
}

YOKE_INLINE bool pool_base::has_started() const {
  if (!deferred_) return true;
  const std::lock_guard lock(deferred_->mutex);
  return runtime_ != nullptr;
}

YOKE_INLINE void pool_base::start_deferred(const std::vector<int>& ordinals) const {
  runtime_ = std::make_shared<detail::runtime>(deferred_->options, deferred_->policy,
                                               deferred_->reducer, detail::gpu_filter{ordinals});
  deferred_->reducer = {}; // The pool's own thread must be the one that destroys it.
}

YOKE_INLINE void pool_base::restart(const std::vector<int>& ordinals) {
  if (deferred_) {
    const std::lock_guard lock(deferred_->mutex);
    if (!runtime_) return start_deferred(ordinals);
  }
  auto next = std::make_shared<detail::runtime>(runtime_->devices_.options, runtime_->policy_,
                                                runtime_->transfers_->reducer(),
                                                detail::gpu_filter{ordinals});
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
