// Decides which devices a pool gets, and how much of their memory.
#pragma once

#include <yoke/device/crew.hpp>
#include <yoke/device/driver.hpp>
#include <yoke/device/health.hpp>
#include <yoke/device/kernel_images.hpp>
#include <yoke/device/options.hpp>
#include <yoke/plan/compilation.hpp>
#include <yoke/plan/device_info.hpp>

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

namespace yoke::detail::inline YOKE_ABI {

struct roster {
  std::vector<device_info> members;     ///< With available_memory set to the budget.
  std::vector<std::size_t> free_memory; ///< Of the members, at the start.
  std::vector<device_info> skipped;     ///< Each with its problem.
  std::vector<std::string> notes;
  bool is_default = false; ///< Nobody named the devices.
};

std::unique_ptr<driver> make_driver(const device_info& device, health& state);

void add_cpu(roster& r, int threads, std::ptrdiff_t gpus);

roster make_roster(const pool_options& options, health& state);

} // namespace yoke::detail::inline YOKE_ABI

#if YOKE_DEFINITIONS
#include <yoke/device/discovery.hpp>
#include <yoke/device/selection.hpp>

namespace yoke::detail::inline YOKE_ABI {

YOKE_INLINE std::unique_ptr<driver> make_driver(const device_info& device,
                                                [[maybe_unused]] health& state) {
#if YOKE_HAS_GPU && YOKE_HAS_CPU
  if (device.kind == device_kind::cpu) return std::make_unique<cpu_driver>(device.threads);
#endif
#if YOKE_HAS_GPU
  return std::make_unique<gpu_driver>(device, state);
#else
  return std::make_unique<cpu_driver>(device.threads);
#endif
}

/// Gives a GPU its context on the calling thread, and notes its free memory or its problem.
inline void try_gpu([[maybe_unused]] device_info& gpu, [[maybe_unused]] health& state) {
#if YOKE_HAS_GPU
  if (!gpu.problem.empty()) return;
  try {
    gpu.available_memory = gpu_driver(gpu, state).free_memory();
    gpu.problem = missing_kernels(gpu);
  } catch (const device_error& refusal) {
    state.check();
    const auto code = static_cast<cudaError_t>(refusal.code());
    gpu.available_memory = 0;
    gpu.problem = cuda_text(code);
    if (code == cudaErrorDevicesUnavailable)
      gpu.problem = "it is busy: another process holds it in exclusive mode";
    if (code == cudaErrorMemoryAllocation) gpu.problem = "it has too little free memory to start";
  }
#endif
}

inline void validate_options(const pool_options& options) {
  if (!(options.memory_fraction > 0 && options.memory_fraction <= 1))
    throw invalid_argument(text({"pool_options::memory_fraction is ", options.memory_fraction,
                                 ". It must be above 0 and at most 1."}));
  if (!(options.deadline.count() > 0))
    throw invalid_argument("pool_options::deadline must be a positive time.");
}

/// Devices on one GPU, or on the CPU, divide its memory.
inline void set_budgets(std::vector<device_info>& members, const pool_options& options) {
  for (device_info& member : members) {
    const auto sharers = std::ranges::count(members, member.ordinal, &device_info::ordinal);
    member.available_memory = static_cast<std::size_t>(
        options.memory_fraction * static_cast<double>(member.available_memory) /
        static_cast<double>(sharers));
    if (options.memory_limit != 0)
      member.available_memory = std::min(member.available_memory, options.memory_limit);
  }
}

YOKE_INLINE void add_cpu([[maybe_unused]] roster& r, [[maybe_unused]] int threads,
                         [[maybe_unused]] std::ptrdiff_t gpus) {
#if YOKE_HAS_CPU // Each GPU needs a core to feed it.
  r.members.push_back(
      describe_cpu(threads > 0 ? threads : std::max(cpu_threads() - static_cast<int>(gpus), 1)));
#endif
}

YOKE_INLINE roster make_roster(const pool_options& options, health& state) {
  validate_options(options);
  roster r;
  const bool is_given = !trim(options.devices).empty();
  const std::string list = is_given ? options.devices : environment("YOKE_DEVICES").value_or("");
  r.is_default = trim(list).empty();
  visible_gpus visible = find_gpus();
  const std::vector<choice> chosen =
      device_list_parser(visible, is_given ? "pool_options::devices" : "YOKE_DEVICES")
          .parse(r.is_default ? "all" : std::string_view(list));
  if (has_gpu && environment("CUDA_VISIBLE_DEVICE"))
    r.notes.emplace_back(
        "CUDA_VISIBLE_DEVICE is set, but has no effect: CUDA reads CUDA_VISIBLE_DEVICES.");

  std::vector<device_info*> wanted;
  for (device_info& gpu : visible.gpus)
    if (std::ranges::count(chosen, gpu.ordinal, &choice::gpu) > 0) wanted.push_back(&gpu);
  crew starters(wanted.size()); // Contexts are slow to make, and the caller's must not change.
  starters.run(starters.everyone(), [&](std::size_t i) { try_gpu(*wanted[i], state); });

  std::string reasons = visible.why_none;
  for (const choice& c : chosen) {
    if (c.gpu < 0) {
      add_cpu(r, c.threads, std::ssize(wanted));
      continue;
    }
    const device_info& gpu = visible.gpus[static_cast<std::size_t>(c.gpu)];
    (gpu.problem.empty() ? r.members : r.skipped).push_back(gpu);
    if (gpu.problem.empty()) continue;
    const std::string reason = gpu_text(gpu) + " cannot be used: " + gpu.problem;
    if (c.named) throw no_device_error(reason + ".");
    reasons += (reasons.empty() ? "" : "; ") + reason;
  }
  if (r.members.empty()) {
    if (!has_cpu) throw no_device_error("there is no usable GPU: " + reasons + ".");
    if (has_gpu)
      r.notes.push_back("Running on the CPU, as there is no usable GPU: " + reasons + ".");
    add_cpu(r, 0, 0);
  }
  for (const device_info& member : r.members)
    r.free_memory.push_back(member.available_memory);
  set_budgets(r.members, options);
  return r;
}

} // namespace yoke::detail::inline YOKE_ABI
#endif
