#pragma once

#include <yoke/algorithm/detail/collective.hpp>

namespace yoke {
inline namespace YOKE_ABI {

/// Overwrites every copy with that of device `root`. Stream-ordered.
template <detail::writable_copies G>
void broadcast(pool_base& pool, G&& g, std::size_t root = 0) {
  detail::collective_call call(pool);
  const detail::shards& data = call.written("broadcast", g);
  detail::require_device(root, pool.size());
  call.add_copy({root, data.at(root)}, detail::collective_call::every_copy(data),
                g.size() * data.element_bytes);
  call.run("broadcast");
}

} // namespace YOKE_ABI
} // namespace yoke
