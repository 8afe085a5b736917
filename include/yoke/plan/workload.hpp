#pragma once

#include <cstddef>
#include <string>

namespace yoke {

/// A job to be split: how many items, and what they need.
struct workload {
  std::size_t items = 0;          ///< At most 2^63.
  std::size_t grain = 1;          ///< Every shard and piece starts at a multiple of this.
  std::size_t bytes_per_item = 0; ///< Device memory that an item needs while it is worked on.
  std::size_t fixed_bytes = 0; ///< Device memory that any piece needs, beyond existing containers.
  bool multi_pass = false;     ///< A device may take its share in several pieces that each fit.
  bool dynamic = false;  ///< Pieces go to whichever device is free. Use it if items differ in cost.
  std::string name{};    ///< Work with one name shares one cost model.
  bool streamed = false; ///< A hint that the host link limits it, used until it is timed.
};

} // namespace yoke
