// The order of a stencil's work: the interior of each shard runs while its halos travel.
#pragma once

#include <yoke/algorithm/halos.hpp>
#include <yoke/range/chunk_loop.hpp>

#include <algorithm>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// `count` of a shard's items. They start at `first`, and skip `gap` items after the first `head`.
struct stencil_part {
  std::size_t count, first, head, gap;

  __host__ __device__ std::size_t operator[](std::size_t at) const {
    return first + at + (at < head ? 0 : gap);
  }
};

/// Calls `compute(shard, halos, part)` for the items that need no halo, and then for the others.
template <class Compute>
void run_stencil(chunk_loop& loop, const shards& from, const shards& to, std::size_t width,
                 edges ends, Compute compute) {
  if (overlap_of(from, to) != overlap::none)
    throw invalid_argument(
        "a stencil cannot work in place. Write to a second vector, and swap the two.");
  require_lined_up("stencil", from.partition, to.partition);
  if (loop.fixed_partition().total() == 0) return;

  const halo_copies borders(from, width, ends == edges::periodic);
  const auto compute_part = [&](shard& s, bool at_ends) {
    const std::size_t d = s.device(), count = from.partition.counts()[d];
    const std::size_t head = borders.before(d) > 0 ? std::min(width, count) : 0;
    const std::size_t inner =
        count - head - (borders.after(d) > 0 ? std::min(width, count - head) : 0);
    compute(s, borders,
            at_ends ? stencil_part{count - inner, 0, head, inner}
                    : stencil_part{inner, head, inner, 0});
  };
  from.owner->send("stencil halos", borders.copies,
                   [&] { loop.run([&](chunk& c) { compute_part(c, false); }, whole_shards()); });
  if (!borders.copies.flows.empty())
    from.owner->on_devices(
        "stencil borders", from.partition, [&](shard& s) { compute_part(s, true); }, false);
}

} // namespace YOKE_ABI
} // namespace yoke::detail
