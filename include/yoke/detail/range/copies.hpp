// Recognises the buffers that have a full copy on every device.
#pragma once

#include <yoke/container/replicated.hpp>
#include <yoke/range/concepts.hpp>

#include <type_traits>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// A replicated or a replicated_view.
template <class R>
concept replicated_range = requires(R& r) {
  r.to_host(std::size_t{});
  typename shard_element_t<R>;
};

template <class R>
concept writable_copies = replicated_range<R> && !std::is_const_v<shard_element_t<R>>;

template <class R>
using copy_value_t = std::remove_const_t<shard_element_t<R>>;

template <replicated_range R>
const shards& copies_of(const R& g) {
  return access::inside(g);
}

/// Elements [first, first + count) of every copy.
template <replicated_range R>
replicated_view<shard_element_t<R>> slice_of_copies(R& g, std::size_t first, std::size_t count) {
  shards part = copies_of(g);
  for (std::size_t d = 0; d < part.data.size(); ++d)
    part.data[d] = part.at(d, first);
  part.partition = partition(std::vector<std::size_t>(part.data.size(), count));
  return access::make<replicated_view<shard_element_t<R>>>(std::move(part));
}

} // namespace YOKE_ABI
} // namespace yoke::detail
