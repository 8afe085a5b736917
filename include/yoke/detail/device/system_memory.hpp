#pragma once

#include <yoke/detail/plan/text.hpp>
#include <yoke/plan/device_info.hpp>

#include <cstddef>
#include <fstream>
#include <string>
#include <string_view>

namespace yoke::detail {

/// Returns a field of /proc/meminfo in bytes, or 8 GiB on a system that has no such file.
inline std::size_t system_memory(std::string_view field) {
  std::ifstream table("/proc/meminfo");
  for (std::string line; std::getline(table, line);)
    if (const auto words = split(line, ": "); words.size() > 1 && words[0] == field)
      return parse_number<std::size_t>(words[1]).value_or(0) << 10;
  return std::size_t{8} << 30;
}

/// Names the memory that a device allocates from. Devices of one machine with one name share it.
inline std::string memory_name(const device_info& device) {
  return device.kind == device_kind::cpu || device.integrated ? "system" : device.uuid;
}

} // namespace yoke::detail
