// Sorts each shard's items stably by the device that they are to go to.
#pragma once

#include <yoke/detail/cpu/rank_by_bin.hpp>
#include <yoke/detail/cpu/scan.hpp>
#include <yoke/detail/cuda/rank_by_bin.hpp>
#include <yoke/detail/cuda/scan.hpp>
#include <yoke/detail/range/sink.hpp>
#include <yoke/detail/range/temporaries.hpp>

#include <cstdint>
#include <numeric>
#include <vector>

namespace yoke::detail::inline YOKE_ABI {

struct note_target {
  std::uint16_t* targets;
  __host__ __device__ void operator()(std::size_t i, std::size_t device,
                                      std::size_t /*rank*/) const {
    targets[i] = static_cast<std::uint16_t>(device);
  }
};

struct noted_target {
  const std::uint16_t* targets;
  __host__ __device__ std::size_t operator()(std::size_t i) const { return targets[i]; }
};

/// Takes the running sums of the counters from `starts + 1` on, which makes them starts.
struct store_start {
  std::size_t *starts, *bin_ends;
  std::size_t segments;
  __host__ __device__ void operator()(std::ptrdiff_t at, std::size_t sum) const {
    const auto i = static_cast<std::size_t>(at);
    if (i == 0) starts[0] = 0;
    starts[i + 1] = sum;
    if ((i + 1) % segments == 0) bin_ends[i / segments] = sum;
  }
};

/// Call `count` on each device that has items, wait, and call `finish`. Then `place` them.
class shuffle {
public:
  count_table counts;     ///< `[from][to]`.
  std::size_t strays = 0; ///< The items that have no device.

  explicit shuffle(std::size_t devices)
      : counts(devices, std::vector<std::size_t>(devices + 1)), targets_(devices),
        tables_(devices) {}

  /// `target_at(i)` gives a device, or their number for none. It is called once for each item.
  template <class TargetAt>
  void count(shard& s, std::size_t n, TargetAt target_at) {
    const std::size_t bins = counts.size() + 1;
    on_backend(s, [&](auto on) {
      const std::size_t segments = bin_segments(on, n), size = bins * segments;
      std::size_t* const starts = tables_.make<std::size_t>(s, 1 + size + bins);
      std::size_t* const bin_ends = starts + 1 + size;
      rank_by_bin(on, n, target_at, bin_table{starts + 1, bins, segments, true},
                  note_target{targets_.make<std::uint16_t>(s, n)});
      scan_items<true, std::size_t>(on, size, starts + 1,
                                    sink<std::size_t>(store_start{starts, bin_ends, segments}),
                                    nullptr, adding<std::size_t>(on), false);
      download(s, counts[s.device()].data(), bin_ends, bins);
    });
  }

  void finish() {
    for (std::vector<std::size_t>& row : counts) {
      std::adjacent_difference(row.begin(), row.end(), row.begin());
      strays += row.back();
      row.pop_back();
    }
  }

  /// Calls `visit(i, target, place)` for each item, with its place in the sorted shard.
  template <class Visit>
  void place(shard& s, std::size_t n, Visit visit) const {
    const std::size_t d = s.device();
    on_backend(s, [&](auto on) {
      const bin_table table{tables_.on<std::size_t>(d), counts.size() + 1, bin_segments(on, n),
                            false};
      rank_by_bin(on, n, noted_target{targets_.on<std::uint16_t>(d)}, table, visit);
    });
  }

private:
  temporaries targets_, tables_;
};

} // namespace yoke::detail::inline YOKE_ABI
