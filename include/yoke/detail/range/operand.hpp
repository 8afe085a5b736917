// The memory that a chunk loop's ranges come down to, with their types erased.
#pragma once

#include <yoke/container/redistribute.hpp>
#include <yoke/detail/plan/compilation.hpp>
#include <yoke/detail/range/overlap.hpp>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Throws invalid_argument unless two vectors have one partition.
void require_lined_up(std::string_view call, const partition& a, const partition& b,
                      std::string_view other_remedy = "");

/// Elements [first, first + count) of a vector, where they lie.
shards slice_of(const shards& whole, std::size_t first, std::size_t count);

/// One contiguous host range, or one vector on the devices, that a loop reads or writes.
struct operand {
  const shards* vector = nullptr; ///< Null for a host range.
  std::byte* host = nullptr;
  std::size_t element_bytes = 0, length = 0;
  std::size_t first = 0; ///< The element that is the loop's item 0.
  bool reads = false, writes = false;
  std::size_t width = 0; ///< That of a matrix, whose elements here are its rows.

  // The rest is filled in before the loop's first pass.
  memory_kind kind = memory_kind::pageable;
  std::size_t source = 0;          ///< The first operand that is the same memory as this one.
  std::optional<shards> slice{};   ///< Of `vector`, if the loop covers only a part of it.
  std::unique_ptr<storage> halo{}; ///< The items that a device needs and another holds.

  [[nodiscard]] bool is_on_host() const { return vector == nullptr; }
  [[nodiscard]] const shards& resident() const { return slice ? *slice : *vector; }
  [[nodiscard]] std::byte* on_host(std::size_t item) const {
    return host + (first + item) * element_bytes;
  }
  [[nodiscard]] memory_extent extent(std::size_t items) const {
    return is_on_host() ? memory_extent(on_host(0), items, element_bytes)
                        : memory_extent(resident());
  }

  /// Allocates `halo`, and adds the copies that fill it, for a loop that is split as `running`.
  YOKE_ON_DEMAND
  void gather_halo(const partition& running, exchange& copies);

  /// Where `item` is on `device`. It lowers `end` to where the items stop being contiguous.
  [[nodiscard]] std::byte* locate(const partition& running, std::size_t device, std::size_t item,
                                  std::size_t& end) const;
};

} // namespace YOKE_ABI
} // namespace yoke::detail

#if YOKE_DEFINITIONS

namespace yoke::detail {
inline namespace YOKE_ABI {

YOKE_INLINE void require_lined_up(std::string_view call, const partition& a, const partition& b,
                                  std::string_view other_remedy) {
  if (a != b)
    throw invalid_argument(
        text({call, " was given vectors split ", partition_text(a), " and ", partition_text(b),
              ", which do not line up. Move one with yoke::redistribute", other_remedy, "."}));
}

YOKE_INLINE shards slice_of(const shards& whole, std::size_t first, std::size_t count) {
  shards part = whole;
  std::vector<std::size_t> counts(whole.data.size());
  for (std::size_t d = 0; d < counts.size(); ++d) {
    const std::size_t begin = std::max(first, whole.partition.offset(d)),
                      end = std::min(first + count, whole.partition.offset(d + 1));
    if (begin >= end) continue;
    counts[d] = end - begin;
    part.data[d] = whole.at(d, begin - whole.partition.offset(d));
  }
  part.partition = partition(std::move(counts));
  return part;
}

/// A device works on items [begin, end), and holds [own_begin, own_end) of them.
struct held_items {
  std::size_t begin, own_begin, own_end, end;

  held_items(const partition& running, const partition& held, std::size_t device)
      : begin(running.offset(device)), end(running.offset(device + 1)) {
    own_begin = std::clamp(held.offset(device), begin, end);
    own_end = std::clamp(held.offset(device + 1), own_begin, end);
  }
};

YOKE_INLINE_ON_DEMAND
void operand::gather_halo(const partition& running, exchange& copies) {
  const shards& data = resident();
  std::vector<std::size_t> missing = running.counts();
  for (std::size_t d = 0; d < missing.size(); ++d) {
    const held_items items(running, data.partition, d);
    missing[d] -= items.own_end - items.own_begin;
  }
  halo = std::make_unique<storage>(data.owner, partition(std::move(missing)), element_bytes,
                                   "the part of a slice that lies on other devices");
  for (std::size_t d = 0; d < data.data.size(); ++d) {
    const held_items items(running, data.partition, d);
    const std::size_t before = items.own_begin - items.begin;
    gather_range(copies, data, items.begin, before, {d, halo->at(d)});
    gather_range(copies, data, items.own_end, items.end - items.own_end, {d, halo->at(d, before)});
  }
}

YOKE_INLINE std::byte* operand::locate(const partition& running, std::size_t device,
                                       std::size_t item, std::size_t& end) const {
  const shards& data = resident();
  if (halo) {
    const held_items items(running, data.partition, device);
    if (item >= items.own_end)
      return halo->at(device, item - items.begin - (items.own_end - items.own_begin));
    end = std::min(end, item < items.own_begin ? items.own_begin : items.own_end);
    if (item < items.own_begin) return halo->at(device, item - items.begin);
  }
  return data.at(device, item - data.partition.offset(device));
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
