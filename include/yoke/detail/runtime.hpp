#pragma once

#include <yoke/detail/device/device_set.hpp>
#include <yoke/detail/device/posix.hpp>
#include <yoke/detail/plan/compilation.hpp>
#include <yoke/detail/plan/function_ref.hpp>
#include <yoke/detail/schedule/background_queue.hpp>
#include <yoke/detail/schedule/chunk_scheduler.hpp>
#include <yoke/detail/schedule/job.hpp>
#include <yoke/detail/schedule/layout.hpp>
#include <yoke/detail/transfer/exchange.hpp>
#include <yoke/detail/transfer/pool_reducer.hpp>
#include <yoke/plan/any_policy.hpp>
#include <yoke/pool/progress.hpp>

#include <algorithm>
#include <atomic>
#include <memory>
#include <memory_resource>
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
class timing_collector;

/// What an algorithm needs to know of a device to size its chunks.
struct device_properties {
  bool is_gpu = false;
  std::size_t staging_bytes = 0; ///< The device memory that is set aside for transfers.
  double bytes_per_latency = 0;  ///< The bytes that its host link carries in one latency.
};

/// All that algorithms, containers and clusters may ask of a pool. Containers share ownership of
/// it, and so may outlive the pool.
///
/// The caller must hold the lock for every function but `lock`, `size`, `owns`, `advance`,
/// `discard_timing` and `join_later`.
class runtime : public std::enable_shared_from_this<runtime> {
public:
  /// Starts the devices.
  runtime(const pool_options& options, std::shared_ptr<any_policy> policy, pool_reducer reducer,
          gpu_filter filter = {});
  ~runtime();

  /// Returns a new runtime that is never destroyed where that would hang: in the child of a fork,
  /// or by an `exit` in the middle of a call.
  static std::shared_ptr<runtime> start(const pool_options& options,
                                        std::shared_ptr<any_policy> policy, pool_reducer reducer,
                                        gpu_filter filter);

  [[nodiscard]] bool is_forked() const noexcept { return process_id() != process_; }

  /// Keeps other threads out of the pool. A thread may lock it again while it holds the lock.
  /// Throws invalid_argument from inside a body or the child of a fork, and device_error after a
  /// fatal error.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> lock();

  [[nodiscard]] std::size_t size() const noexcept { return devices_.size(); }
  [[nodiscard]] bool owns(const device& d) const noexcept {
    return d.index < size() && &devices_[d.index] == &d;
  }

  /// Returns the devices as a policy sees them, with the memory that is available now.
  device_span infos();

  /// Makes the budgets follow the memory that is free now. Before work is refused, do it
  /// `thoroughly`.
  void refresh_budgets(bool thoroughly);

  /// Sets less aside for staging on devices that others have filled. Call it only between calls.
  void fit_staging() {
    for (const std::size_t i : devices_.everyone())
      devices_[i].mem.fit_staging();
  }

  /// Returns a sentence for a capacity_error if others have taken a device's memory.
  [[nodiscard]] const char* blame() const;

  /// Hands the blocks of destroyed containers to the user's resources, unless the pool is in use.
  /// It needs no lock.
  void return_to_resources() noexcept;

  [[nodiscard]] device_properties properties(std::size_t index) const {
    const device& d = devices_[index];
    return {d.is_gpu(), d.mem.staging_bytes(), d.bytes_per_latency()};
  }

  /// Returns how the devices were chosen, and their free memory at that time.
  [[nodiscard]] const device_selection& selection() const noexcept { return devices_.chosen; }
  [[nodiscard]] const work_history& history() const noexcept;
  [[nodiscard]] bool has_progress_callback() const noexcept { return on_progress_ != nullptr; }

  /// Returns the policy as it is. `plan` and `wait` bring it up to date.
  [[nodiscard]] policy_interface& policy() const { return interface_of(*policy_); }

  /// Returns memory that recycles a call's small host allocations, for the thread with the lock.
  [[nodiscard]] std::pmr::memory_resource& heap() noexcept { return heap_; }
  /// Returns the same for bodies on one device, and for that thread between bodies.
  [[nodiscard]] std::pmr::memory_resource& heap(std::size_t index) { return devices_[index].heap; }

  [[nodiscard]] layout_set& layouts() noexcept { return layouts_; }

  /// Returns the policy's partition of `work`, which `key` identifies unless it has a name. It
  /// waits only for the first two timings of that work, which change the partition most.
  [[nodiscard]] partition plan(const workload& work, const work_key& key = {});

  /// Runs the job's body for each piece on its device's thread, and returns when all have returned.
  run_result run(const job& j);

  /// Adds `items` to the progress of the job that is running. Returns false once that has failed.
  /// Only a body with `job_options::reports_progress` calls it.
  bool advance(std::size_t items);

  /// Says, from a body, that the job which is running will not do all of its work.
  void discard_timing() noexcept;

  /// Runs `body` once, untimed and with an empty shard, on each device that has items in `which`.
  /// If it `waits`, the stream work of those devices has ended when it returns. The body is yoke's
  /// own, and any thread may run it.
  void on_devices(const std::string& name, const partition& which, function_ref<void(shard&)> body,
                  bool waits);

  /// Runs a user's `body` once on every device's thread, untimed and with an empty shard.
  void each_device(function_ref<void(shard&)> body);

  /// Returns the partition with one item on every device.
  [[nodiscard]] partition one_each() const;

  /// Issues transfers between devices, in stream order. The work that `meanwhile` issues runs
  /// beside them, and must neither write their sources nor touch their targets.
  YOKE_ON_DEMAND
  void send(const std::string& name, const exchange& e, function_ref<void()> meanwhile = {});

  /// Returns an empty exchange that reuses the memory of the last. It is valid until the next call.
  [[nodiscard]] exchange& blank_exchange() {
    spare_exchange_.clear();
    return spare_exchange_;
  }

  /// Calls `work`, and puts what it issues in streams that run beside later work. Returns a number
  /// for `join`. If `work` throws, what it has issued is joined.
  YOKE_ON_DEMAND
  std::size_t in_background(function_ref<void()> work);

  /// Orders later work after the background work of that number, and all before it.
  void join(std::size_t number);

  /// Makes the next `lock` join all background work.
  void join_later() noexcept { must_join_ = true; }

  /// Tests the links that have no route yet, as the first `send` otherwise does.
  void test_links();

  /// Returns the kind of memory that a host range is in. Throws if the pool cannot use it.
  memory_kind host_kind(const void* data, std::size_t bytes);

  /// Returns the kind of memory that `pointer` is in, and its GPU. Throws if it is managed memory
  /// that is meant for a CPU device which cannot use it.
  location locate(const void* pointer, std::size_t device_index);

  /// Allocates exactly `bytes[d]` on each device d. Throws capacity_error, and keeps nothing.
  [[nodiscard]] std::vector<buffer> allocate(const std::vector<std::size_t>& bytes);

  /// Allocates `bytes` on every device, or on those with items in `which`. It may use the memory
  /// that is kept back for temporaries.
  [[nodiscard]] std::vector<buffer> allocate_scratch(std::size_t bytes,
                                                     const partition* which = nullptr);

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
  std::unique_ptr<transfer_engine> transfers_;
  std::unique_ptr<timing_collector> collector_;
  layout_set layouts_;
  progress_callback on_progress_;
  std::recursive_mutex mutex_; // An algorithm holds the lock across its steps.
  std::vector<device_info> infos_;
  std::pmr::unsynchronized_pool_resource heap_{{0, std::size_t{1} << 16}};
  exchange spare_exchange_;
  background_queue background_{devices_};
  std::atomic<bool> must_join_{false};
  execution* current_ = nullptr;
  long process_ = process_id();
  clock::time_point refreshed_ = clock::now();
  bool has_starved_device_ = false, is_stale_ = false; // The latter after a failure or a trim.
  bool has_exchanged_ = false; // Whether devices have sent each other data since the last wait.

  /// Waits for the stream work, that of the background only if `all`, and reads its events. It does
  /// not learn from them.
  void synchronize(bool all);

  /// Ends a call: waits if it must, and learns from what that shows.
  void settle(bool returns_result);

  /// Runs `work` for the devices that `is_active` picks.
  template <class Active>
  void on_active(Active is_active, bool is_builtin, device_set::task work) {
    std::pmr::vector<std::size_t> active(&heap_);
    for (const std::size_t i : devices_.everyone())
      if (is_active(i)) active.push_back(i);
    is_builtin&& active.size() == 1 ? devices_.on_any_thread(active[0], work)
                                    : devices_.on(active, work);
  }

  /// Returns the policy's partition, with no items on a device that others have filled.
  partition plan_within_memory(const workload& work);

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
#include <yoke/detail/schedule/runtime_definitions.hpp>
#include <yoke/detail/schedule/runtime_jobs.hpp>
#endif
