// Streams the host operands of a chunk loop through one GPU.
#pragma once

#include <yoke/detail/plan/compilation.hpp>
#include <yoke/detail/range/operand.hpp>

#include <array>
#include <cmath>
#include <span>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Divides a GPU's staging memory into buffers, so that the upload of one chunk, the kernels of the
/// one before and the download of the one before that all run at once.
class staging_ring {
public:
  /// The items in a chunk: enough to hide the link's latency, few enough to fill the pipeline soon,
  /// and no more than a buffer holds. `share` is about how many items the device will get. Throws
  /// capacity_error if not even one item fits.
  static std::size_t chunk_items(runtime& pool, std::size_t device,
                                 std::span<const operand> operands, std::size_t share);

  /// Takes the next buffer, uploads the chunk into it and sets `places` for the host operands.
  /// The device's main stream then waits for the upload.
  void bring_in(device& d, std::span<const operand> operands, std::size_t first, std::size_t items,
                std::span<std::byte*> places);

  /// Follows the chunk's kernels. If `downloads`, it sends the written operands back.
  void send_back(device& d, std::span<const operand> operands, std::size_t first, std::size_t items,
                 std::span<std::byte* const> places, bool downloads);

private:
  /// The upload, the kernels and the download each have a buffer, and the host fills a fourth.
  static constexpr std::size_t buffers = 4, alignment = 256;

  std::size_t issued_ = 0;
  std::array<event, buffers> last_use_;

  static std::size_t buffer_bytes(std::size_t staging_bytes) {
    return staging_bytes / buffers / alignment * alignment;
  }
};

} // namespace YOKE_ABI
} // namespace yoke::detail

#if YOKE_DEFINITIONS

namespace yoke::detail {
inline namespace YOKE_ABI {

YOKE_INLINE std::size_t staging_ring::chunk_items(runtime& pool, std::size_t device,
                                                  std::span<const operand> operands,
                                                  std::size_t share) {
  std::size_t item_bytes = 0, padding = 0;
  for (const operand& o : operands) {
    if (!o.is_on_host() || &o != &operands[o.source]) continue;
    padding += item_bytes > 0 ? alignment : 0;
    item_bytes += o.element_bytes;
  }
  const device_properties d = pool.properties(device);
  const std::size_t room = std::max(buffer_bytes(d.staging_bytes), padding) - padding;
  if (room < item_bytes || item_bytes == 0) {
    const std::size_t needed = buffers * (item_bytes + padding + alignment);
    throw capacity_error(
        text({"streaming needs ", bytes_text(needed), " of staging on ",
              device_text(device, pool.infos()[device]), ", which has ",
              bytes_text(d.staging_bytes), ". Raise the budget, or use smaller elements."}),
        needed, {d.staging_bytes});
  }
  const double unit = d.bytes_per_latency;
  const double best =
      std::max(std::sqrt(static_cast<double>(share * item_bytes) * unit) / 2, 4 * unit);
  return std::clamp<std::size_t>(static_cast<std::size_t>(best), item_bytes, room) / item_bytes;
}

YOKE_INLINE void staging_ring::bring_in(device& d, std::span<const operand> operands,
                                        std::size_t first, std::size_t items,
                                        std::span<std::byte*> places) {
  std::byte* next = d.mem.staging() + issued_ % buffers * buffer_bytes(d.mem.staging_bytes());
  if (issued_ == 0)
    d.in.wait_for(d.main.record()); // Earlier work may still use the staging memory.
  if (const event& use = last_use_[issued_ % buffers]; !use.reached()) use.wait();
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const operand& o = operands[i];
    if (!o.is_on_host()) continue;
    places[i] = o.source == i ? next : places[o.source];
    if (o.source != i) continue;
    const std::size_t bytes = items * o.element_bytes;
    next += ceil_div(bytes, alignment) * alignment;
    if (o.reads) d.link.upload(places[i], o.on_host(first), bytes, o.kind, d.in);
  }
  d.main.wait_for(d.in.record());
}

YOKE_INLINE void staging_ring::send_back(device& d, std::span<const operand> operands,
                                         std::size_t first, std::size_t items,
                                         std::span<std::byte* const> places, bool downloads) {
  event& use = last_use_[issued_++ % buffers];
  use = d.main.record();
  if (!downloads) return;
  d.out.wait_for(use);
  for (std::size_t i = 0; i < operands.size(); ++i)
    if (const operand& o = operands[i]; o.is_on_host() && o.writes && o.source == i)
      d.link.download(o.on_host(first), places[i], items * o.element_bytes, o.kind, d.out);
  use = d.out.record();
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
