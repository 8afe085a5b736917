#pragma once

#include <yoke/algorithm/detail/collective.hpp>
#include <yoke/algorithm/detail/operand.hpp>

namespace yoke {
inline namespace YOKE_ABI {

/// Writes the whole of `x`, whose shards may be uneven, to every copy of `g`. Stream-ordered.
template <detail::sharded_range X, detail::writable_copies G>
  requires std::is_same_v<detail::value_t<X>, detail::copy_value_t<G>>
void all_gather(pool_base& pool, const X& x, G&& g) {
  detail::collective_call call(pool);
  const detail::shards &pieces = call.own(x), &copies = call.own(g);
  detail::require_one_length("all_gather", x.size(), g.size());
  detail::check_overlap("all_gather", {copies, true}, pieces);
  for (std::size_t d = 0; d < pool.size(); ++d)
    call.add_copy({d, pieces.at(d)},
                  detail::collective_call::every_copy(copies, pieces.partition.offset(d)),
                  pieces.partition.counts()[d] * pieces.element_bytes);
  call.run("all_gather");
}

} // namespace YOKE_ABI
} // namespace yoke
