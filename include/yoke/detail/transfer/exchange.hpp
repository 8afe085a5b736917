#pragma once

#include <yoke/detail/device/device.hpp>
#include <yoke/transfer/reducer.hpp>

#include <algorithm>
#include <functional>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Describes one combining kernel: result[i] is element i of row 0, combined with that of row 1,
/// and so on in order.
struct fold_rows {
  const std::byte* rows;
  std::size_t row_count, stride; ///< The stride is in bytes.
  std::size_t own_row; ///< This row is read from `own` instead. It is row_count if there is none.
  const std::byte* own;
  std::byte* result; ///< May be one of the rows.
  std::size_t count;
};

/// Returns a device's index among the flow's sources, or their number if it is not one.
inline std::size_t row_of(const flow& f, std::size_t device) {
  return index_where(f.sources, [&](const flow::source& s) { return s.device == device; });
}

/// Enqueues the kernel that combines the rows, in the main stream of the selected device.
using combine_fn = std::function<void(device&, const fold_rows&)>;

/// Flows that are carried out together.
struct exchange {
  std::vector<flow> flows{};
  std::vector<combine_fn> combine_fns{}; ///< One for each flow, unless all are copies.
  bool is_collective = false;            ///< Whether a reducer may take it over.

  void add_copy(flow::source from, flow::target to, std::size_t bytes) {
    if (bytes > 0) flows.push_back({.sources = {from}, .targets = {to}, .count = bytes});
  }
};

} // namespace YOKE_ABI
} // namespace yoke::detail
