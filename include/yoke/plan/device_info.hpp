#pragma once

#include <yoke/detail/util/compilation.hpp>
#include <yoke/detail/util/text.hpp>

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace yoke {

enum class device_kind : std::uint8_t { gpu, cpu };

/// What a policy knows of a device. It is an aggregate, so you can plan for a machine that you do
/// not have.
struct device_info {
  std::string name{};
  std::size_t total_memory = 0;
  std::size_t available_memory = 0; ///< What the pool may still allocate there.
  double flops = 0, memory_bandwidth = 0, link_bandwidth = 0; ///< Per second; 0 for unknown.
  device_kind kind = device_kind::gpu;
  int ordinal = -1; ///< CUDA's number for a GPU.
  std::string uuid{}, pci_bus_id{};
  double latency = 0;         ///< Seconds to start the smallest operation and see it end.
  int threads = 0;            ///< The number of threads of a CPU device.
  int compute_capability = 0; ///< 86 for 8.6.
  bool display = false;       ///< It drives a display, so a watchdog ends long kernels.
  std::string problem{};      ///< Why it cannot be used; empty if it can.
  bool integrated = false;    ///< A GPU that uses the system's memory, as on Jetson.
};

} // namespace yoke

namespace yoke::detail {

std::string_view short_name(const device_info& device);

/// Returns the name that messages use for the device at `index` of a pool.
std::string device_text(std::size_t index, const device_info& device);

/// Returns the name that messages use for a GPU which need not be in a pool.
std::string gpu_text(const device_info& device);

/// Names the memory that a device allocates from. Devices of one machine with one name share it.
inline std::string memory_name(const device_info& device) {
  return device.kind == device_kind::cpu || device.integrated ? "system" : device.uuid;
}

} // namespace yoke::detail

#if YOKE_DEFINITIONS

namespace yoke::detail {

YOKE_INLINE std::string_view short_name(const device_info& device) {
  std::string_view name = device.name;
  for (const std::string_view brand : {"NVIDIA ", "GeForce "})
    if (name.starts_with(brand)) name.remove_prefix(brand.size());
  return name;
}

YOKE_INLINE std::string device_text(std::size_t index, const device_info& device) {
  if (device.name.empty()) return text({"device ", index});
  return text({"device ", index, " (", short_name(device), ")"});
}

YOKE_INLINE std::string gpu_text(const device_info& device) {
  return text({"GPU ", device.ordinal, " (", short_name(device), ")"});
}

} // namespace yoke::detail
#endif
