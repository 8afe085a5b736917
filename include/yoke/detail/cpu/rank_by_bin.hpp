#pragma once

#include <yoke/detail/range/backends.hpp>

#include <vector>

#if YOKE_HAS_CPU
namespace yoke::detail::inline YOKE_ABI {

inline std::size_t bin_segments(on_cpu on, std::size_t n) { return on.blocks(n); }

template <class BinAt, class Visit>
void rank_by_bin(on_cpu /*on*/, std::size_t n, BinAt bin_at, bin_table table, Visit visit) {
  cpu_for_blocks(n, table.segments, [=](std::size_t segment, std::size_t i, std::size_t last) {
    std::vector<std::size_t> own(table.bins); // In the table, threads would share cache lines.
    for (std::size_t bin = 0; bin < table.bins && !table.clears; ++bin)
      own[bin] = table.counters[bin * table.segments + segment];
    for (; i < last; ++i) {
      const std::size_t bin = bin_at(i);
      visit(i, bin, own[bin]++);
    }
    for (std::size_t bin = 0; bin < table.bins; ++bin)
      table.counters[bin * table.segments + segment] = own[bin];
  });
}

} // namespace yoke::detail::inline YOKE_ABI
#endif
