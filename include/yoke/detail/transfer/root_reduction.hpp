// Reductions of buffers so small that the number of CUDA calls matters more than the bytes. Here it
// grows with the number of devices, whereas in the pipeline it grows with the number of pairs.
#pragma once

#include <yoke/detail/transfer/exchange.hpp>
#include <yoke/detail/transfer/link_table.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Which devices combine a small flow. The root is its first source.
enum class small_way : std::uint8_t {
  none,      ///< The pipeline is faster.
  at_root,   ///< The root does, after copying the rows over direct links.
  by_one,    ///< The root does, in a pinned slot to which the sources copy their rows.
  by_slices, ///< Every source combines one slice of the pinned slot.
  by_targets ///< Every target combines the whole slot, and so need not fetch the result.
};

/// Estimates each way's time, and returns the fastest. `unit` is the bytes that the slowest link
/// carries in one latency.
inline small_way fastest_way(const flow& f, double unit, bool is_direct, bool needs_root) {
  using enum small_way;
  if (f.sources.size() < 2) return none;
  constexpr double issue = 0.1; // All times are in latencies; this is that of one call to CUDA.
  const auto n = static_cast<double>(f.sources.size());
  const double once = static_cast<double>(f.count * f.element_bytes) / unit;
  const double piped = 2 * once * (n - 1) / n + 2 * n * (n - 1) * (is_direct ? 2 : 6) * issue + 1;
  if (needs_root) return piped < 2 * (n - 1) * once ? none : at_root;
  // Past two devices, folding everywhere costs more than the step that it saves. And a user's
  // operator may round differently on two kinds of GPU, so only one may apply it.
  const bool each_folds = f.targets.size() == 1 || (f.op != operation::other && n == 2);
  const double whole = each_folds ? n * once - 1 : (n + 2) * once;
  const double sliced = 3 * once + 4 * n * issue;
  if (piped < std::min(whole, sliced)) return none;
  if (sliced < whole) return by_slices;
  return each_folds ? by_targets : by_one;
}

/// Reduces over direct links. The root copies the rows and combines them, and the targets copy the
/// result from it.
YOKE_ON_DEMAND
void reduce_at_root(device_set& devices, link_table& links, const flow& f, const combine_fn& fold) {
  const std::size_t rows = f.sources.size(), bytes = f.count * f.element_bytes;
  device& root = devices[f.sources[0].device];
  std::byte* const room = root.mem.staging();
  const auto pull = [&](device& to, std::byte* target, device& from, const std::byte* source) {
    to.api.copy_from_peer(target, from.info.ordinal, source, bytes, to.main.handle());
    if (&to != &from) links.between(to.index, from.index).bytes += bytes;
  };
  for (std::size_t row = 1; row < rows; ++row) {
    device& source = devices[f.sources[row].device];
    root.main.wait_for(source.main.record());
    pull(root, room + row * bytes, source, f.sources[row].data);
  }
  root.api.select();
  fold(root, {room, rows, bytes, 0, f.sources[0].data, room, f.count});
  const event folded = root.main.record();
  std::vector<event> reads;
  for (const flow::target& t : f.targets) {
    devices[t.device].main.wait_for(folded);
    pull(devices[t.device], t.data, root, room);
    reads.push_back(devices[t.device].main.record());
  }
  root.main.wait_for(reads);
  for (std::size_t row = 1; row < rows && f.targets.size() < devices.size(); ++row)
    devices[f.sources[row].device].main.wait_for(folded); // Its row has been read.
}

/// Reduces through the host, in one of the ways that use a pinned slot.
YOKE_ON_DEMAND
void reduce_in_pinned_slot(device_set& devices, link_table& links, const flow& f,
                           const combine_fn& fold, small_way way) {
  const std::size_t rows = f.sources.size(), bytes = f.count * f.element_bytes;
  device& root = devices[f.sources[0].device]; // Its stream merges the others' events into one.
  host_link::slot& slot = root.link.next_outgoing();
  std::erase_if(slot.uses, [](const event& use) { return use.reached(); });
  root.main.wait_for(slot.uses);
  const event is_free = slot.uses.empty() ? event() : root.main.record();
  slot.uses.clear();

  const auto each_source = [&](std::size_t count, const event& after, auto work) {
    for (std::size_t row = 0; row < count; ++row) {
      device& d = devices[f.sources[row].device];
      if (row > 0) d.main.wait_for(after);
      work(d, row);
      if (row > 0) root.main.wait_for(d.main.record());
    }
    return root.main.record();
  };
  // A device reads its own row where it lies. Row 0 of the slot takes a shared result.
  event ready = each_source(rows, is_free, [&](device& d, std::size_t row) {
    if (row > 0 || way != small_way::by_one)
      d.main.copy(slot.data + row * bytes, f.sources[row].data, bytes);
  });
  const std::size_t combine_fns = way == small_way::by_slices ? std::min(rows, f.count) : 1;
  if (way != small_way::by_targets)
    ready = each_source(combine_fns, ready, [&](device& d, std::size_t row) {
      const std::size_t first = f.count * row / combine_fns, at = first * f.element_bytes;
      d.api.select();
      fold(d, {slot.data + at, rows, bytes, row, f.sources[row].data + at, slot.data + at,
               f.count * (row + 1) / combine_fns - first});
    });
  for (const flow::target& t : f.targets) {
    device& d = devices[t.device];
    if (t.device != root.index) d.main.wait_for(ready);
    if (way == small_way::by_targets) {
      const std::size_t row = row_of(f, t.device);
      d.api.select();
      fold(d, {slot.data, rows, bytes, row, row < rows ? f.sources[row].data : nullptr, t.data,
               f.count});
    } else {
      d.main.copy(t.data, slot.data, bytes);
    }
    slot.uses.push_back(d.main.record());
  }
  links.pinned_slot_bytes += (rows - 1 + f.targets.size()) * bytes;
}

} // namespace YOKE_ABI
} // namespace yoke::detail
