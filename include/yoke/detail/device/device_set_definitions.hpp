// The functions of `device_set`.
#pragma once

#include <yoke/detail/device/device_set.hpp>

#if YOKE_DEFINITIONS

namespace yoke::detail {
inline namespace YOKE_ABI {

YOKE_INLINE device_set device_set::start(const pool_options& options, gpu_filter filter) {
  constexpr int unknown_error = 999; // This is cudaErrorUnknown.
  for (;;) {
    try {
      return {options, filter};
    } catch (const skippable_failure& failure) {
      const auto gpu = static_cast<std::size_t>(failure.ordinal());
      while (filter.failures.size() <= gpu)
        filter.failures.push_back(0);
      filter.failures[gpu] = failure.code() != 0 ? failure.code() : unknown_error;
    }
  }
}

inline worker_threads::patience patience_for(std::span<const device_info> devices) {
  const auto is_cpu = [](const device_info& d) { return d.kind != device_kind::gpu; };
  return any_where(devices, is_cpu) ? worker_threads::for_cpus : worker_threads::for_gpus;
}

YOKE_INLINE device_set::device_set(pool_options given, const gpu_filter& filter)
    : options(std::move(given)), chosen(select_devices(options, filter)),
      workers_(chosen.members.size(), patience_for(chosen.members)),
      devices_(chosen.members.size()) {
  for (const device_info& member : chosen.members)
    backends_.push_back(make_backend(member, state));
  const auto is_gpu = [](const device_info& d) { return d.kind == device_kind::gpu; };
  coordinator_ = index_where(chosen.members, is_gpu) % size(); // The first GPU, or else device 0.
  try {
    open();
  } catch (const device_error& problem) {
    close();
    if (!contains(chosen.skippable, problem.ordinal())) throw;
    throw skippable_failure(problem);
  } catch (...) {
    close();
    throw;
  }
}

YOKE_INLINE void device_set::on(std::span<const std::size_t> indices, task work) {
  try {
    workers_.run(indices, [&](std::size_t i) {
      if (chosen.members[i].kind == device_kind::cpu) workers_.keep_apart(i);
      backends_[i]->select();
      work(*devices_[i]);
    });
  } catch (...) {
    recover();
    state.check();
    throw;
  }
}

YOKE_INLINE void device_set::on_events(task work) {
  for (std::size_t i = coordinator_; i < size(); ++i)
    if (devices_[i]->is_gpu() == has_gpus() && on_caller(i, work)) return;
  on(coordinator_, work);
}

YOKE_INLINE bool device_set::on_caller(std::size_t one, task work) {
  try {
    struct borrowing {
      std::atomic<std::thread::id>& thread;
      bool was_worker = std::exchange(worker_threads::is_worker(), true);
      ~borrowing() {
        thread = std::thread::id();
        worker_threads::is_worker() = was_worker;
      }
    } const scope{borrowed_};
    borrowed_ = std::this_thread::get_id();
    return backends_[one]->borrow_thread([&] { work(*devices_[one]); });
  } catch (...) {
    recover();
    state.check();
    throw;
  }
}

YOKE_INLINE void device_set::finally(function_ref<void()> work) noexcept {
  workers_.run({&coordinator_, 1}, [&](std::size_t) {
    for (const auto& d : devices_)
      if (d) drain(*d);
    work();
    for (const auto& api : backends_) // A reducer may have ended here.
      api->forget_selection();
  });
}

YOKE_INLINE std::size_t device_set::pin(std::size_t gpus) {
  constexpr std::size_t most_each = std::size_t{32} << 20, most_in_all = std::size_t{256} << 20;
  constexpr std::size_t least_each = 2 * host_link::ring_size * 64;
  std::size_t budget = 0;
  for (const device_info& member : chosen.members)
    budget = std::max(budget, member.available_memory);
  std::size_t each = std::max(std::min({most_each, most_in_all / gpus, budget}), least_each);
  backend& api = *backends_[coordinator_];
  const auto attempt = [&] {
    each = std::max(each / least_each, std::size_t{1}) * least_each;
    pinned_ = static_cast<std::byte*>(api.allocate(each * gpus, memory_kind::pinned));
    return pinned_ != nullptr;
  };
  if (attempt()) return each;
  do {
    each /= 2;
  } while (!attempt() && each > least_each);
  if (pinned_ != nullptr) api.release(pinned_, memory_kind::pinned);
  each /= 4; // It is scarce, so leave most of it to others.
  if (attempt()) return each;
  throw capacity_error("no pinned host memory is left for staging. Free some, or raise the "
                       "limit on locked memory.",
                       least_each * gpus, {0});
}

YOKE_INLINE void device_set::open() {
  std::vector<std::size_t> gpus_before(size() + 1);
  for (std::size_t i = 0; i < size(); ++i)
    gpus_before[i + 1] = gpus_before[i] + (chosen.members[i].kind == device_kind::gpu);
  const std::size_t gpus = gpus_before.back();
  std::size_t each = 0;
  ranges.has_cpu_device = gpus < size();
  if (gpus > 0)
    workers_.run({&coordinator_, 1}, [&](std::size_t) {
      ranges.gpu = backends_[coordinator_].get();
      ranges.has_concurrent_managed_access = !any_where(
          backends_, [](const auto& api) { return !api->has_concurrent_managed_access(); });
      each = pin(gpus);
    });
  const std::size_t cores_each =
      static_cast<std::size_t>(usable_cores()) / std::max<std::size_t>(gpus, 1);
  const std::size_t helpers = std::clamp<std::size_t>(cores_each, 1, 8) - 1;
  workers_.run(everyone(), [&](std::size_t i) {
    const std::span pinned(pinned_ + gpus_before[i] * each,
                           (gpus_before[i + 1] - gpus_before[i]) * each);
    memory_resource resource;
    if (options.memory_resource && !pinned.empty()) {
      const foreign_code guard{*backends_[i]};
      backends_[i]->select();
      resource = options.memory_resource(chosen.members[i]);
    }
    devices_[i] = std::make_unique<device>(i, chosen.members[i], *backends_[i], state, ranges,
                                           pinned, helpers, chosen.rules[i], std::move(resource));
    try {
      devices_[i]->measure();
    } catch (const capacity_error& shortfall) {
      constexpr int out_of_memory = 2; // This is cudaErrorMemoryAllocation.
      if (!contains(chosen.skippable, chosen.members[i].ordinal)) throw;
      throw device_error(shortfall.what(), chosen.members[i].ordinal, out_of_memory);
    }
  });
}

YOKE_INLINE void device_set::drain(const device& d) noexcept {
  const clock::time_point start = clock::now();
  poll_until([&] {
    if (state.is_stuck() || d.is_idle()) return true;
    if (state.failed()) {
      if (seconds_since(start) > options.deadline.count()) state.set_stuck();
      return false;
    }
    try {
      if (state.watching) state.watch();
    } catch (const device_error&) { // NOLINT(bugprone-empty-catch): `state` keeps it.
    }
    return false;
  });
}

YOKE_INLINE void device_set::recover() noexcept {
  finally([&] {
    for (const auto& d : devices_) {
      d->link.reset();
      try {
        d->main.synchronize(); // A body's exception may hide a fatal error.
        d->mem.trim();
      } catch (const device_error&) { // NOLINT(bugprone-empty-catch): `state` keeps it.
      }
    }
  });
}

YOKE_INLINE void device_set::close() noexcept {
  finally([&] {
    for (const auto& d : devices_) // Slots hold events of other devices.
      if (d) d->link.reset();
    for (std::size_t i = 0; pinned_ != nullptr && i < backends_.size(); ++i)
      if (chosen.members[i].kind == device_kind::gpu &&
          backends_[i]->release(pinned_, memory_kind::pinned))
        pinned_ = nullptr;
    devices_.clear();
  });
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
