#pragma once

#include <yoke/transfer/reducer.hpp>

#include <cstddef>
#include <string>

namespace yoke {

/// The route between two devices of a pool.
struct link_info {
  std::size_t a = 0, b = 0;     ///< Indices in the pool, with a < b.
  route way = route::automatic; ///< `automatic` until the pair has been tested.
  std::string reason{};
  double bandwidth = 0;  ///< Measured bytes a second of a direct link; otherwise 0.
  std::size_t bytes = 0; ///< The bytes that it has carried so far, in both directions.
};

} // namespace yoke
