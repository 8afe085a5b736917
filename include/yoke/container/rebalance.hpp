#pragma once

#include <yoke/detail/container/rebalancer.hpp>

namespace yoke {
inline namespace YOKE_ABI {

/// Moves containers that line up to the partition that the work on them so far shows to be best, if
/// that pays. The gain must exceed the timing noise, and repay the move within 1000 calls. With a
/// policy that gives no costs, it moves them to that policy's partition.
///
/// With a learning policy it also checks its last move. One that measured worse is taken back, and
/// a device that has no rows is given a few now and then, to see whether it has recovered.
///
/// It waits for the work so far, and returns whether it moved them. It returns false if the new
/// shards do not fit beside the old. Throws invalid_argument if the containers do not line up or
/// belong to another pool.
template <detail::owning_container X, detail::owning_container... More>
bool rebalance(pool_base& pool, X& x, More&... more) {
  return detail::rebalance_all(pool,
                               {&detail::access::inside(x), &detail::access::inside(more)...});
}

template <class T, class... More>
bool rebalance(pool_base& pool, sharded_vector<T>& x, sharded_vector<More>&... more) {
  return detail::rebalance_all(pool,
                               {&detail::access::inside(x), &detail::access::inside(more)...});
}

} // namespace YOKE_ABI
} // namespace yoke
