// The untyped memory behind containers and views.
#pragma once

#include <yoke/detail/plan/compilation.hpp>
#include <yoke/pool/pool_base.hpp>

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace yoke::detail {

class partition_search;

inline namespace YOKE_ABI {

inline runtime& runtime_of(const pool_base& pool) { return *access::inside(pool); }

void require_one_length(std::string_view call, std::size_t a, std::size_t b);

/// Returns a vector of `n` elements whose bytes `fill(pointer)` has written.
template <class T, class Fill>
std::vector<T> filled_vector(std::size_t n, Fill fill) {
  if constexpr (std::is_same_v<T, bool>) { // std::vector<bool> holds bits.
    const std::vector<char> bytes = filled_vector<char>(n, fill);
    return {bytes.begin(), bytes.end()};
  } else {
    std::vector<T> values(n);
    fill(values.data());
    return values;
  }
}

/// Refers to consecutive elements on each device of a pool, without owning them. A replicated
/// buffer has the same count on each device.
struct shards {
  std::shared_ptr<runtime> owner;
  yoke::partition partition;
  std::size_t element_bytes = 1;
  std::vector<std::byte*> data{};
  bool is_peer_mapped = false;   ///< Whether it is known that peer access covers this memory.
  std::size_t serial = SIZE_MAX; ///< That of the vector which owns the memory, if one does.
  running_totals row_offsets{}; ///< Those of a ragged vector, whose elements are its rows' offsets.

  /// Tells `rebalance` that the call which is being issued works on this vector.
  void note_use() const {
    if (serial != SIZE_MAX) owner->layouts().note_use(serial, row_offsets);
  }

  /// Returns the address of element `i` of a device's own shard.
  [[nodiscard]] std::byte* at(std::size_t device, std::size_t i = 0) const {
    return data[device] + i * element_bytes;
  }

  void require_pool(const runtime& pool) const;

  void require_pool(const shard& s) const;

  static void require_length(std::size_t given, std::size_t own);

  /// Copies from the host. Each device gets its own part of `source`, or else all get the same
  /// elements.
  void upload(const void* source, bool same_to_all) const;

  /// Copies the first `which.counts()[d]` elements of each device d to the host, in order, and
  /// waits for them.
  void download(void* target, const yoke::partition& which, memory_kind kind) const;

  template <class T>
  [[nodiscard]] std::vector<T> to_vector(const yoke::partition& which) const {
    return filled_vector<T>(which.total(),
                            [&](void* to) { download(to, which, memory_kind::pageable); });
  }
};

bool has_memory(runtime& pool, const std::vector<std::size_t>& bytes);

/// Throws unless every device has the bytes that `what` is about to need there.
void require_memory(runtime& pool, std::string_view what, const std::vector<std::size_t>& bytes,
                    std::string_view remedy = "Free some containers, or raise the pool's budget.");

std::vector<std::size_t> bytes_by_device(const partition& elements, std::size_t element_bytes);

/// Shards that own their memory.
class storage : public shards {
public:
  std::unique_ptr<storage> values;          ///< Those of a ragged vector.
  yoke::partition next_values;              ///< Their partition once this has been adopted.
  std::shared_ptr<partition_search> search; ///< What rebalancing has found out about its rows.

  /// Allocates uninitialised shards, or throws capacity_error. Errors name them as `what`. Each
  /// that has any elements gets `spare` more.
  storage(const std::shared_ptr<runtime>& pool, yoke::partition counts, std::size_t bytes_each,
          std::string_view what, std::size_t spare = 0);
  storage(const storage&) = delete;
  storage& operator=(const storage&) = delete;
  ~storage();

  /// Makes this a vector, which shares a layout with the others that line up with it.
  void join_layout() {
    layout_ = owner->layouts().add(partition);
    serial = layout_->serial;
  }

  /// Returns the layout of a vector. Use it only while holding the pool's lock.
  [[nodiscard]] layout& shared_layout() const { return *layout_->shared; }

  void zero();

  /// Prepares to take the place of `vector`, whose partition is to become `next`.
  void join_layout(const storage& vector, const yoke::partition& next) {
    layout_ = owner->layouts().add(next, vector.layout_);
  }

  /// Takes the other's layout, its memory on the devices where it has any, and the partition
  /// `next`.
  void adopt(storage& other, yoke::partition next) noexcept;

private:
  std::vector<buffer> blocks_;
  std::optional<layout_set::handle> layout_;
};

} // namespace YOKE_ABI
} // namespace yoke::detail

#if YOKE_DEFINITIONS

namespace yoke::detail {
inline namespace YOKE_ABI {

YOKE_INLINE void require_one_length(std::string_view call, std::size_t a, std::size_t b) {
  if (a != b)
    throw invalid_argument(text(
        {call, " was given ranges of ", a, " and ", b, " elements. They must have one length."}));
}

YOKE_INLINE void shards::require_pool(const runtime& pool) const {
  if (owner.get() != &pool)
    throw invalid_argument("a container was used with a pool other than the one that it was made "
                           "for. Copy it across through the host.");
}

YOKE_INLINE void shards::require_pool(const shard& s) const {
  if (!owner->owns(access::device_of(s)))
    throw invalid_argument("a container was used with a shard of another pool.");
}

YOKE_INLINE void shards::require_length(std::size_t given, std::size_t own) {
  if (given != own)
    throw invalid_argument(
        text({"a host range of ", given, " elements cannot fill a container of ", own, "."}));
}

YOKE_INLINE void shards::upload(const void* source, bool same_to_all) const {
  const auto lock = owner->lock();
  const std::size_t length = same_to_all ? partition.counts()[0] : partition.total();
  const memory_kind kind = owner->host_kind(source, length * element_bytes);
  owner->on_devices(
      "upload", partition,
      [&](shard& s) {
        device& d = access::device_of(s);
        const std::size_t first = same_to_all ? 0 : partition.offset(d.index);
        d.link.upload(at(d.index), static_cast<const std::byte*>(source) + first * element_bytes,
                      partition.counts()[d.index] * element_bytes, kind, d.main);
      },
      false);
}

YOKE_INLINE void shards::download(void* target, const yoke::partition& which,
                                  memory_kind kind) const {
  const auto lock = owner->lock();
  owner->on_devices(
      "download", which,
      [&](shard& s) {
        device& d = access::device_of(s);
        d.link.download(static_cast<std::byte*>(target) + which.offset(d.index) * element_bytes,
                        at(d.index), which.counts()[d.index] * element_bytes, kind, d.main);
      },
      true);
}

YOKE_INLINE bool has_memory(runtime& pool, const std::vector<std::size_t>& bytes) {
  const device_span devices = pool.infos();
  for (std::size_t i = 0; i < devices.size(); ++i)
    if (bytes[i] > devices[i].available_memory) return false;
  return true;
}

YOKE_INLINE void require_memory(runtime& pool, std::string_view what,
                                const std::vector<std::size_t>& bytes, std::string_view remedy) {
  if (!has_memory(pool, bytes)) pool.refresh_budgets(true);
  const device_span devices = pool.infos();
  for (std::size_t i = 0; i < devices.size(); ++i)
    if (bytes[i] > devices[i].available_memory)
      throw capacity_error(
          text({what, " needs ", bytes_text(bytes[i]), " on ", device_text(i, devices[i]),
                ", which has ", bytes_text(devices[i].available_memory), " available. ",
                pool.blame(), remedy}),
          bytes[i], available_memory(devices));
}

YOKE_INLINE std::vector<std::size_t> bytes_by_device(const partition& elements,
                                                     std::size_t element_bytes) {
  std::vector<std::size_t> bytes = elements.counts();
  for (std::size_t& b : bytes)
    b = saturating_product(b, element_bytes);
  return bytes;
}

YOKE_INLINE storage::storage(const std::shared_ptr<runtime>& pool, yoke::partition counts,
                             std::size_t bytes_each, std::string_view what, std::size_t spare)
    : shards{pool, std::move(counts), bytes_each, {}, true} {
  const auto lock = pool->lock();
  require_devices(partition, pool->size());
  std::vector<std::size_t> bytes = bytes_by_device(partition, element_bytes);
  for (std::size_t& b : bytes)
    b = saturating_sum(b, b > 0 ? spare * element_bytes : 0);
  require_memory(*pool, what, bytes,
                 "Give it another partition, free some containers, or raise the pool's budget.");
  blocks_ = pool->allocate(bytes);
  for (const buffer& block : blocks_)
    data.push_back(block.get());
}

YOKE_INLINE storage::~storage() {
  if (owner->is_forked()) { // Another thread may have held one of the locks.
    for (buffer& block : blocks_)
      static_cast<void>(block.release());
    return;
  }
  if (layout_) owner->layouts().remove(*layout_);
  blocks_.clear();
  owner->return_to_resources();
}

YOKE_INLINE void storage::zero() {
  const auto lock = owner->lock();
  owner->on_devices(
      "zero", partition,
      [&](shard& s) {
        access::device_of(s).main.fill(at(s.device()), std::byte{0},
                                       partition.counts()[s.device()] * element_bytes);
      },
      false);
}

YOKE_INLINE void storage::adopt(storage& other, yoke::partition next) noexcept {
  for (std::size_t d = 0; d < data.size(); ++d) {
    if (other.data[d] == nullptr && next.counts()[d] > 0) continue;
    std::swap(blocks_[d], other.blocks_[d]);
    std::swap(data[d], other.data[d]);
  }
  if (values) values->adopt(*other.values, std::move(other.next_values));
  std::swap(layout_, other.layout_);
  partition = std::move(next);
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
