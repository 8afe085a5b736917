// Decides where a new container goes, if its user has not.
#pragma once

#include <yoke/detail/container/storage.hpp>

namespace yoke::detail::inline YOKE_ABI {

/// Calls `make(partition)` with the partition of the oldest live vector of that length if that
/// fits, and otherwise with the policy's. If memory has come or gone meanwhile, it tries again.
/// Rows may be of any size, and so do not follow the result of a filter, which may lie on one
/// device. The `cost_prefix` of `items` is empty, or holds the offsets of ragged rows.
void place(runtime& pool, const workload& items, bool are_rows, function_ref<void(partition)> make);

inline void place(const pool_base& pool, std::size_t n, std::size_t element_bytes, bool are_rows,
                  function_ref<void(partition)> make) {
  workload items;
  items.items = n;
  items.bytes_per_item = element_bytes;
  place(runtime_of(pool), items, are_rows, make);
}

#if YOKE_DEFINITIONS
inline partition placement_of(runtime& pool, const workload& items, bool are_rows,
                              bool is_refreshed) {
  if (auto twin = pool.layouts.oldest_of_length(items.items, !are_rows)) {
    std::vector<std::size_t> bytes = twin->counts();
    for (std::size_t d = 0; d < bytes.size(); ++d)
      if (bytes[d] > 0) bytes[d] = bytes_needed(items, twin->offset(d), twin->offset(d + 1));
    if (!is_refreshed || has_memory(pool, bytes)) return std::move(*twin);
  }
  if (!is_refreshed && pool.is_crowded()) pool.refresh_budgets(false);
  workload priced = items;
  priced.cost_prefix = costs_of_rows(items.cost_prefix);
  try {
    return pool.policy().plan(pool.infos(), priced);
  } catch (const capacity_error& shortfall) {
    throw capacity_error(
        text({"a vector of ", items.items, " elements needs ", bytes_text(shortfall.needed()),
              ", more than the policy can place: the devices hold ", max_items(pool.infos(), items),
              ". ", crowding_text(pool.is_crowded()),
              "Free some memory, or pass the host range to the algorithm, which streams it."}),
        shortfall.needed(), shortfall.available());
  }
}

YOKE_INLINE void place(runtime& pool, const workload& items, bool are_rows,
                       function_ref<void(partition)> make) {
  const auto lock = pool.lock();
  retry_once([&](bool is_refreshed) { make(placement_of(pool, items, are_rows, is_refreshed)); },
             [&] {
               pool.refresh_budgets(true);
               pool.fit_staging();
             });
}
#endif

} // namespace yoke::detail::inline YOKE_ABI
