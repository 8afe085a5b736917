// Finds the memory that a body needs for each item, from a few small pieces.
#pragma once

#include <yoke/detail/runtime.hpp>

#include <algorithm>
#include <cmath>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Carries out pool_base::measure. The caller holds the lock.
YOKE_ON_DEMAND
workload fit_memory(runtime& pool, workload work, function_ref<void(shard&)> body);

} // namespace YOKE_ABI
} // namespace yoke::detail

#if YOKE_DEFINITIONS
namespace yoke::detail {
inline namespace YOKE_ABI {

struct memory_line {
  double fixed = 0, per_item = 0;
};

/// Runs pieces that grow fourfold, and returns a line that lies above all of them.
YOKE_ON_DEMAND
memory_line measure_on(runtime& pool, std::size_t index, const workload& work,
                       function_ref<void(shard&)> body) {
  constexpr double most_bytes = 256 << 20, margin = 1.02;
  const double room =
      std::min(static_cast<double>(pool.infos()[index].available_memory) / 8, most_bytes);
  const std::size_t most_items =
      std::min(work.items / work.grain, std::size_t{1} << 16) * work.grain;
  std::vector<std::pair<double, double>> points;
  for (std::size_t items = work.grain;
       points.size() < 2 || static_cast<double>(items) > points.back().first;) {
    const partition only = only_on(index, pool.size(), items);
    std::size_t bytes = 0;
    job trial;
    trial.work.items = items;
    trial.partition = &only;
    trial.options.is_timed = false;
    trial.body = [&](shard& s) {
      body(s);
      bytes = access::peak_scratch(s);
    };
    pool.run(trial);
    points.emplace_back(static_cast<double>(items), static_cast<double>(bytes));
    const double growth =
        points.size() == 1 ? 2
                           : std::min(4.0, std::floor(room / std::max(points.back().second, 1.0)));
    items = std::min(items * static_cast<std::size_t>(growth), most_items);
  }

  const auto [items, bytes] = points.back();
  const auto [fewer_items, fewer_bytes] = points[points.size() - 2];
  memory_line line{0, std::max(bytes - fewer_bytes, 0.0) / (items - fewer_items)};
  const auto intercept_at = [&](std::pair<double, double> p) {
    return p.second - line.per_item * p.first;
  };
  if (any_where(points, [&](auto p) { return intercept_at(p) != intercept_at(points[0]); }))
    line.per_item *= margin;
  for (const auto& p : points)
    line.fixed = std::max(line.fixed, intercept_at(p));
  return line;
}

YOKE_INLINE_ON_DEMAND
workload fit_memory(runtime& pool, workload work, function_ref<void(shard&)> body) {
  validate(work);
  if (work.items / work.grain < 2)
    throw invalid_argument(
        text({"measure was given ", work.items, " items. It needs at least two grains of them."}));
  if (!work.bytes_prefix.empty())
    throw invalid_argument("measure fits one size to all items. Leave workload::bytes_prefix out.");
  const std::vector<device_info> devices(pool.infos().begin(), pool.infos().end());
  memory_line line;
  std::size_t most_memory = 0;
  for (const device_kind kind : {device_kind::gpu, device_kind::cpu}) { // They run different code.
    const device_info* roomiest = nullptr;
    for (const device_info& d : devices)
      if (d.kind == kind &&
          (roomiest == nullptr || d.available_memory > roomiest->available_memory))
        roomiest = &d;
    if (roomiest == nullptr) continue;
    const memory_line own =
        measure_on(pool, static_cast<std::size_t>(roomiest - devices.data()), work, body);
    line = {std::max(line.fixed, own.fixed), std::max(line.per_item, own.per_item)};
    most_memory = std::max(most_memory, roomiest->available_memory);
  }

  // A fraction of a byte is either rounded up, or set aside for as many items as a device can hold.
  work.bytes_per_item = static_cast<std::size_t>(std::ceil(line.per_item));
  work.fixed_bytes = static_cast<std::size_t>(std::ceil(line.fixed));
  if (line.per_item < 1) return work;
  workload other = work;
  other.bytes_per_item = static_cast<std::size_t>(line.per_item);
  other.fixed_bytes += static_cast<std::size_t>(std::ceil(
      (1 - std::floor(line.per_item) / line.per_item) * static_cast<double>(most_memory)));
  return max_items(devices, other) > max_items(devices, work) ? other : work;
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
