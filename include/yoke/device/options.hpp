#pragma once

#include <chrono>
#include <cstddef>
#include <string>

namespace yoke {

struct pool_options {
  /// The devices to use, as a list of ordinals, ranges, UUID prefixes, PCI ids, `all`, `cpu` and
  /// `cpu:THREADS`, such as "0,2-3". If it is empty, the pool uses YOKE_DEVICES, or else every
  /// usable GPU. A GPU that is named twice counts as two devices.
  std::string devices{};
  /// The part of a device's free memory, at the start, that the pool may use.
  double memory_fraction = 0.9;
  /// A further limit on the bytes that it may use on each device, or 0 for none.
  std::size_t memory_limit = 0;
  /// How long a link test or a transfer between devices may overrun before the pool gives up.
  std::chrono::duration<double> deadline = std::chrono::seconds(10);
};

} // namespace yoke
