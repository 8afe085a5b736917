#pragma once

#include <yoke/detail/container/storage.hpp>
#include <yoke/detail/plan/compilation.hpp>

#include <cuda/std/span>

#include <iterator>
#include <memory>
#include <type_traits>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

template <class T>
T* raw_pointer(T* pointer) {
  return pointer;
}
template <class Fancy>
auto raw_pointer(const Fancy& pointer) -> decltype(pointer.get()) {
  return pointer.get();
}

template <class Buffers>
using buffer_element_t =
    std::remove_pointer_t<decltype(raw_pointer(std::begin(std::declval<Buffers&>())->data()))>;

/// One buffer for each device: spans, thrust::device_vectors, or anything with data() and size().
template <class Buffers, class T>
concept buffers_of = std::is_same_v<const buffer_element_t<Buffers>, const T> &&
                     std::is_convertible_v<buffer_element_t<Buffers>*, T*>;

/// Throws invalid_argument unless the view has one buffer for each device, in that device's memory.
void require_own_buffers(const shards& view);

template <class T, class Buffers>
shards view_buffers(const pool_base& pool, Buffers& buffers) {
  shards view{access::inside(pool), {}, sizeof(T)};
  std::vector<std::size_t> counts;
  for (auto& b : buffers) {
    counts.push_back(b.size());
    view.data.push_back(
        reinterpret_cast<std::byte*>(const_cast<std::remove_const_t<T>*>(raw_pointer(b.data()))));
  }
  view.partition = partition(std::move(counts));
  require_own_buffers(view);
  return view;
}

/// Some consecutive elements of one device's shard.
struct local_range {
  std::size_t first, count;
};

inline local_range whole_shard(const shards& x, const shard& s) {
  x.require_pool(s);
  x.note_use();
  return {0, x.partition.counts()[s.device()]};
}

/// Returns the elements of `x` that belong to the items of a shard.
inline local_range items_of(const shards& x, const shard& s) {
  whole_shard(x, s);
  const placement& place = access::place_of(s);
  if (place.partition == nullptr)
    throw invalid_argument(
        "x.on(s) needs a shard with a fixed run of items, which each_device and "
        "dynamic work do not have. Use pool.run(x.partition(), body), or x.local(s).");
  const std::size_t width = width_between(*place.partition, x.partition);
  if (width == 0)
    throw invalid_argument(
        text({"a vector split ", partition_text(x.partition),
              " does not line up with the running split ", partition_text(*place.partition),
              ". Use pool.run(x.partition(), body), or move it with yoke::redistribute."}));
  const std::size_t row = place.begin - place.first - place.partition->offset(s.device());
  return {row * width, place.size * width};
}

template <class T>
::cuda::std::span<T> rows_of(const shards& x, const shard& s) {
  const auto [first, count] = items_of(x, s);
  return span_at(reinterpret_cast<T*>(x.at(s.device(), first)), count);
}

template <class T>
::cuda::std::span<T> shard_of(const shards& x, const shard& s) {
  const std::size_t count = whole_shard(x, s).count;
  return span_at(reinterpret_cast<T*>(x.at(s.device())), count);
}

} // namespace YOKE_ABI
} // namespace yoke::detail

namespace yoke {
inline namespace YOKE_ABI {

/// Your own buffers, one on each device, seen as one vector. It owns and copies nothing. Its
/// functions behave as those of `sharded_vector` do.
///
/// Use pool_base::order_after to order the pool's work after your own streams that use the buffers.
template <class T>
  requires detail::element<std::remove_const_t<T>>
class sharded_view {
public:
  using value_type = std::remove_const_t<T>;

  /// Takes one buffer for each device, in the pool's order. Some may be empty. Throws
  /// invalid_argument if their number is wrong, or one is not in its device's memory.
  template <detail::buffers_of<T> Buffers>
  sharded_view(const pool_base& pool, Buffers&& buffers)
      : shards_(detail::view_buffers<T>(pool, buffers)) {}
  /// Does the same for raw pointers: `{{pointer0, count0}, {pointer1, count1}}`.
  sharded_view(const pool_base& pool, std::initializer_list<::cuda::std::span<T>> buffers)
      : shards_(detail::view_buffers<T>(pool, buffers)) {}

  [[nodiscard]] std::size_t size() const noexcept { return shards_.partition.total(); }
  [[nodiscard]] const yoke::partition& partition() const noexcept { return shards_.partition; }
  [[nodiscard]] ::cuda::std::span<T> on(const shard& s) const {
    return detail::rows_of<T>(inside(), s);
  }
  [[nodiscard]] ::cuda::std::span<T> local(const shard& s) const {
    return detail::shard_of<T>(inside(), s);
  }

  [[nodiscard]] std::vector<value_type> to_host() const {
    return inside().template to_vector<value_type>(shards_.partition);
  }

private:
  friend detail::access;

  detail::shards shards_;

  explicit sharded_view(detail::shards elements) : shards_(std::move(elements)) {}

  [[nodiscard]] const detail::shards& inside() const {
    if (!shards_.owner) throw invalid_argument("this view was moved from.");
    return shards_;
  }
};

template <class Buffers>
sharded_view(const pool_base&, Buffers&&) -> sharded_view<detail::buffer_element_t<Buffers>>;

} // namespace YOKE_ABI
} // namespace yoke

#if YOKE_DEFINITIONS

namespace yoke::detail {
inline namespace YOKE_ABI {

YOKE_INLINE void require_own_buffers(const shards& view) {
  runtime& pool = *view.owner;
  const auto lock = pool.lock();
  if (view.data.size() != pool.size())
    throw invalid_argument(text({"a view was given ", view.data.size(), " buffers for ",
                                 pool.size(), " devices. Give one for each, empty if need be."}));
  for (std::size_t i = 0; i < pool.size(); ++i) {
    if (view.partition.counts()[i] == 0) continue;
    const device_info& d = pool.infos()[i];
    const bool is_gpu = d.kind == device_kind::gpu;
    const location found = view.data[i] != nullptr ? pool.locate(view.data[i], i) : location{};
    const bool is_right = is_gpu ? found.ordinal == d.ordinal : found.kind != memory_kind::device;
    if (view.data[i] == nullptr || !is_right)
      throw invalid_argument(text({"buffer ", i, " of a view is ",
                                   view.data[i] == nullptr ? "null"
                                   : found.ordinal < 0     ? "host memory"
                                                           : text({"on GPU ", found.ordinal}),
                                   ", but must be in the memory of ", device_text(i, d),
                                   is_gpu ? text({", which is GPU ", d.ordinal}) : "", "."}));
  }
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
