#pragma once

#include <cstddef>
#include <functional>
#include <string_view>

namespace yoke {

/// How far a call has got, if it is streamed or runs in several pieces.
struct progress {
  std::string_view name;
  std::size_t done = 0; ///< Items handed to the devices, which are at most a few chunks behind.
  std::size_t total = 0;
};

/// Returns false to stop the call, which then throws yoke::cancelled.
using progress_callback = std::function<bool(const progress&)>;

} // namespace yoke
