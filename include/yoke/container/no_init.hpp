#pragma once

namespace yoke {

struct no_init_t {
  explicit no_init_t() = default;
};

/// Asks a container's constructor to leave the elements uninitialised, which saves a pass over
/// them.
inline constexpr no_init_t no_init{};

} // namespace yoke
