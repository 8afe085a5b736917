#pragma once

#include <yoke/detail/device/device.hpp>
#include <yoke/transfer/reducer.hpp>

#include <algorithm>
#include <functional>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// result[i] = row 0's [i] combined with row 1's, and so on in order.
struct fold_rows {
  const std::byte* rows;
  std::size_t row_count, stride; ///< The stride is in bytes.
  std::size_t own_row;           ///< This row is at `own` instead; none if it is row_count.
  const std::byte* own;
  std::byte* result; ///< May be one of the rows.
  std::size_t count;
};

/// A device's place among the sources, or their number.
inline std::size_t row_of(const flow& f, std::size_t device) {
  return index_where(f.sources, [&](const flow::source& s) { return s.device == device; });
}

/// Enqueues a fold in the main stream of the selected device.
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
