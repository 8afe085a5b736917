#pragma once

#include <yoke/detail/device/user_stream.hpp>
#include <yoke/detail/plan/compilation.hpp>
#include <yoke/detail/runtime.hpp>
#include <yoke/detail/schedule/deferred_start.hpp>
#include <yoke/detail/schedule/memory_fit.hpp>
#include <yoke/pool/report.hpp>
#include <yoke/pool/ticket.hpp>

#include <concepts>
#include <functional>
#include <memory>
#include <optional>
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

  /// Returns the partition that `run` would use now for work with this name. Work with no name is
  /// known to `run` by its body's type, which this cannot see, so it gets the policy's first guess.
  ///
  /// A learning policy first waits for the first two timings of the work, and for any retry of a
  /// device that it had left out. Throws as yoke::plan does.
  [[nodiscard]] partition plan(const workload& work) const;

  /// Returns the seconds that the policy expects the work to take, if it is split as `plan` says.
  /// It is empty if the policy gives no costs, or has not timed work of this name yet.
  [[nodiscard]] std::optional<double> expected_seconds(const workload& work) const;

  /// Returns `work` with `bytes_per_item` and `fixed_bytes` fitted to the scratch memory that
  /// `body` asks for, so that `max_items` can find the largest batch.
  ///
  /// It runs the body, untimed, on a few pieces that start at item 0 and take at most an eighth of
  /// a device's memory. Throws invalid_argument if `work` has under two grains or has a
  /// `bytes_prefix`, capacity_error if two grains do not fit, and what the body throws.
  template <std::invocable<shard&> Body>
  [[nodiscard]] workload measure(const workload& work, Body&& body) {
    const auto lock = inside()->lock();
    return detail::fit_memory(*runtime_, work, std::ref(body));
  }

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
    runtime_->each_device(std::ref(body));
  }

  /// Calls `work()` now, on this thread. The collectives and copies that it makes on this pool
  /// start after the work issued so far, and run beside later work. That later work must not write
  /// what they read, or touch what they write, until the ticket is joined.
  ///
  /// Background work runs in the order in which it was issued, and its kernels overtake the others.
  /// If `work` throws, what it has issued is joined and the exception is rethrown.
  template <std::invocable Work>
  [[nodiscard]] ticket in_background(Work&& work) {
    const auto lock = inside()->lock();
    return {runtime_, runtime_->in_background(std::ref(work))};
  }

  /// Orders the pool's later work after the ticket's, and empties the ticket. It does not wait, and
  /// does nothing for an empty ticket. Throws invalid_argument for a ticket of another pool.
  void join(ticket& pending);
  void join(ticket&& pending) { join(pending); }

  /// Waits for all of the pool's stream work, that in the background too. Throws device_error if
  /// any of it failed.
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
  pool_base(pool_options options, any_policy policy, detail::pool_reducer reducer,
            const void* library);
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
  const void* library_; // The one that made the pool.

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
#include <yoke/detail/schedule/pool_definitions.hpp>
#endif
