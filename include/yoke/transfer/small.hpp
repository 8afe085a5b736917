// Reductions of buffers so small that calls count for more than bytes. The calls here grow with the
// number of devices, and the pipeline's with the number of pairs.
#pragma once

#include <yoke/transfer/exchange.hpp>
#include <yoke/transfer/links.hpp>

#include <algorithm>
#include <cstddef>
#include <vector>

namespace yoke::detail::inline YOKE_ABI {

/// The GPUs that should fold a flow in one step, at a hub or on a board, or 0 if the pipeline would
/// be faster. `unit` is the bytes that the slowest link carries in one latency.
inline std::size_t small_folders(const flow& f, double unit, bool is_direct, bool at_hub) {
  constexpr double issue = 0.1; // All times are in latencies; this is that of one call to CUDA.
  const auto n = static_cast<double>(f.sources.size());
  const double once = static_cast<double>(f.count * f.element_bytes) / unit;
  const double by_one = (at_hub ? 2 * (n - 1) : n + 2) * once;
  const double by_all = at_hub ? by_one : 3 * once + 4 * n * issue;
  const double piped = 2 * once * (n - 1) / n + 2 * n * (n - 1) * (is_direct ? 2 : 6) * issue + 1;
  if (f.sources.size() < 2 || piped < std::min(by_one, by_all)) return 0;
  return by_one <= by_all ? 1 : std::min(f.sources.size(), f.count);
}

/// Over direct links: the first source pulls the rows and folds them, and the targets pull from it.
inline void reduce_at_hub(device_set& devices, link_table& links, const flow& f,
                          const folder& fold) {
  const std::size_t rows = f.sources.size(), bytes = f.count * f.element_bytes;
  device& hub = devices[f.sources[0].device];
  std::byte* const room = hub.mem.staging();
  const auto pull = [&](device& to, std::byte* target, device& from, const std::byte* source) {
    to.api.copy_from_peer(target, from.info.ordinal, source, bytes, to.main.handle());
    if (&to != &from) links.between(to.index, from.index).bytes += bytes;
  };
  for (std::size_t row = 1; row < rows; ++row) {
    device& source = devices[f.sources[row].device];
    hub.main.follow(source.main.here());
    pull(hub, room + row * bytes, source, f.sources[row].data);
  }
  hub.api.select();
  fold(hub, {room, rows, bytes, 0, f.sources[0].data, room, f.count});
  const mark folded = hub.main.here();
  std::vector<mark> reads;
  for (const flow::target& t : f.targets) {
    devices[t.device].main.follow(folded);
    pull(devices[t.device], t.data, hub, room);
    reads.push_back(devices[t.device].main.here());
  }
  hub.main.follow(reads);
  for (std::size_t row = 1; row < rows && f.targets.size() < devices.size(); ++row)
    devices[f.sources[row].device].main.follow(folded); // Its row has been read.
}

/// Through the host: the sources post their rows in one pinned slot, the first `folders` of them
/// each fold a slice of it in place, and the targets copy the result.
inline void reduce_on_board(device_set& devices, link_table& links, const flow& f,
                            const folder& fold, std::size_t folders) {
  const std::size_t rows = f.sources.size(), bytes = f.count * f.element_bytes;
  device& hub = devices[f.sources[0].device]; // Its stream gathers the others' marks into one.
  host_link::slot& slot = hub.link.next_outgoing();
  std::erase_if(slot.uses, [](const mark& use) { return use.reached(); });
  hub.main.follow(slot.uses);
  const mark is_free = slot.uses.empty() ? mark() : hub.main.here();
  slot.uses.clear();

  const auto each_source = [&](std::size_t count, const mark& after, auto work) {
    for (std::size_t row = 0; row < count; ++row) {
      device& d = devices[f.sources[row].device];
      if (row > 0) d.main.follow(after);
      work(d, row);
      if (row > 0) hub.main.follow(d.main.here());
    }
    return hub.main.here();
  };
  // A lone folder reads its own row where it lies. Row 0 of the slot takes the result.
  const mark posted = each_source(rows, is_free, [&](device& d, std::size_t row) {
    if (row > 0 || folders > 1) d.main.copy(slot.data + row * bytes, f.sources[row].data, bytes);
  });
  const mark folded = each_source(folders, posted, [&](device& d, std::size_t row) {
    const std::size_t first = f.count * row / folders, at = first * f.element_bytes;
    d.api.select();
    fold(d, {slot.data + at, rows, bytes, row, f.sources[row].data + at, slot.data + at,
             f.count * (row + 1) / folders - first});
  });
  for (const flow::target& t : f.targets) {
    stream& main = devices[t.device].main;
    if (t.device != hub.index) main.follow(folded);
    main.copy(t.data, slot.data, bytes);
    slot.uses.push_back(main.here());
  }
  links.boarded += (rows - 1 + f.targets.size()) * bytes;
}

} // namespace yoke::detail::inline YOKE_ABI
