#pragma once

#include <yoke/detail/device/device.hpp>
#include <yoke/detail/device/device_selection.hpp>
#include <yoke/detail/device/worker_threads.hpp>
#include <yoke/detail/plan/compilation.hpp>

#include <algorithm>
#include <memory>
#include <span>
#include <thread>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// A pool's devices, each with its own thread. Whatever touches a device runs on one of those
/// threads, or on the caller's where that changes nothing, so the caller's current device never
/// changes. Only one thread may call it at a time.
class device_set {
public:
  using task = function_ref<void(device&)>;

  health state;
  const pool_options options;
  const device_selection chosen;
  host_ranges ranges;

  /// Starts the devices. A GPU that fails on the way is skipped, unless it was named.
  [[nodiscard]] static device_set start(const pool_options& options, gpu_filter filter);

  device_set(const device_set&) = delete;
  device_set& operator=(const device_set&) = delete;
  ~device_set() { close(); }

  [[nodiscard]] std::size_t size() const noexcept { return devices_.size(); }
  [[nodiscard]] device& operator[](std::size_t i) const { return *devices_[i]; }
  [[nodiscard]] std::span<const std::size_t> everyone() const { return workers_.everyone(); }
  [[nodiscard]] bool has_gpus() const { return devices_[coordinator_]->is_gpu(); }

  [[nodiscard]] bool is_several_gpus() const { return size() > 1 && !ranges.has_cpu_device; }

  [[nodiscard]] bool has_resources() const {
    return any_where(devices_, [](const auto& d) { return d->mem.has_resource(); });
  }

  /// Whether a task is running, and whether the calling thread is running one.
  [[nodiscard]] bool is_busy() const noexcept {
    return workers_.is_busy() || borrowed_ != std::thread::id();
  }
  [[nodiscard]] bool is_inside_task() const {
    return worker_threads::is_worker() || borrowed_ == std::this_thread::get_id() ||
           (workers_.is_busy() && workers_.has_this_thread());
  }

  /// Records an event in one stream of each device. Call it on the coordinator.
  [[nodiscard]] std::vector<event> record_all(stream device::* which = &device::main) const {
    std::vector<event> events;
    for (const auto& d : devices_)
      events.push_back(((*d).*which).record());
    return events;
  }

  /// Runs `work` for those devices at once, each on its own thread. If any throws, this
  /// waits for all streams, and rethrows the first device's exception or else the pool's fatal
  /// error.
  void on(std::span<const std::size_t> indices, task work);
  void on(std::size_t one, task work) { on({&one, 1}, work); }

  /// Does the same for yoke's own code, which selects no other device. It runs on the calling
  /// thread if it can, since waking a thread that sleeps takes longer than most calls.
  void on_any_thread(std::size_t one, task work) {
    if (!on_caller(one, work)) on(one, work);
  }

  /// Runs `work` on the coordinator, which is the one thread that may use every device.
  void on_coordinator(task work) { on(coordinator_, work); }

  /// Runs `work` that only records, reads or waits for events and streams, of any device.
  void on_events(task work);

  /// Waits for all streams without throwing, and then runs `work` on the coordinator.
  void finally(function_ref<void()> work) noexcept;

private:
  /// A GPU that nobody named failed to start.
  struct skippable_failure : device_error {
    explicit skippable_failure(const device_error& cause) : device_error(cause) {}
  };

  worker_threads workers_;
  std::vector<std::unique_ptr<backend>> backends_;
  std::vector<std::unique_ptr<device>> devices_;
  std::size_t coordinator_ = 0;
  std::byte* pinned_ = nullptr;
  std::atomic<std::thread::id> borrowed_;

  device_set(pool_options given, const gpu_filter& filter);

  /// Allocates one pinned block for all the GPUs, so that they share scarce pinned memory fairly.
  /// Returns the bytes for each.
  std::size_t pin(std::size_t gpus);

  void open();

  /// Runs `work` on the calling thread if that has the device current. Returns whether it did.
  bool on_caller(std::size_t one, task work);

  /// Waits for a device's streams. If the pool has failed, it gives up at the deadline and marks
  /// the pool as stuck.
  void drain(const device& d) noexcept;

  void recover() noexcept;

  void close() noexcept;
};

} // namespace YOKE_ABI
} // namespace yoke::detail

#if YOKE_DEFINITIONS
#include <yoke/detail/device/device_set_definitions.hpp>
#endif
