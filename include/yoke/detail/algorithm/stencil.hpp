// The order of a stencil's work: the interior of each shard runs while its halos travel.
#pragma once

#include <yoke/algorithm/halos.hpp>
#include <yoke/range/chunk_loop.hpp>

#include <algorithm>

namespace yoke::detail::inline YOKE_ABI {

/// `count` of a shard's items. They start at `first`, and skip `gap` items after the first `head`.
struct stencil_part {
  std::size_t count, first, head, gap;

  __host__ __device__ std::size_t operator[](std::size_t at) const {
    return first + at + (at < head ? 0 : gap);
  }
};

/// The elements of one of a stencil's inputs, where its output lies.
class stencil_input {
public:
  /// Adds them to the loop. It copies them if they are split otherwise than `to`. `x` must outlive
  /// this.
  stencil_input(builtin_loop& loop, const shards& x, const shards& to) : elements_(&x) {
    x.require_pool(*to.owner);
    require_one_length("stencil", x.partition.total(), to.partition.total());
    if (x.partition != to.partition) {
      copy_ =
          std::make_unique<storage>(to.owner, to.partition, x.element_bytes,
                                    "a stencil's input that is split otherwise than its output");
      exchange copies;
      gather_shards(copies, x, *copy_, to.partition);
      to.owner->send("stencil: inputs", copies);
      elements_ = copy_.get();
    }
    loop.add_shards(*elements_, false);
  }

  const shards& operator*() const { return *elements_; }

private:
  const shards* elements_;
  std::unique_ptr<storage> copy_;
};

/// Calls `compute(shard, halos, part)` for the items that need no halo, and then for the others.
template <class Compute>
void run_stencil(chunk_loop& loop, const shards& from, const shards& to, std::size_t width,
                 edges ends, Compute compute) {
  if (overlap_of(from, to) != overlap::none)
    throw invalid_argument(
        "a stencil cannot work in place. Write to a second vector, and swap the two.");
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
  const exchange& copies = borders.transfers();
  from.owner->send("stencil halos", copies,
                   [&] { loop.run([&](chunk& c) { compute_part(c, false); }, whole_shards()); });
  if (!copies.flows.empty())
    from.owner->on_devices(
        "stencil borders", from.partition, [&](shard& s) { compute_part(s, true); }, false);
}

} // namespace yoke::detail::inline YOKE_ABI
