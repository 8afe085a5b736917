#pragma once

#include <yoke/detail/plan/compilation.hpp>
#include <yoke/plan/capacity.hpp>
#include <yoke/pool/work_key.hpp>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <list>
#include <span>
#include <vector>

namespace yoke::detail {

/// How a call's items were assigned to devices.
enum class split_kind : std::uint8_t {
  planned,  ///< The policy chose the partition.
  resident, ///< The partition was that of the data.
  scheduled ///< A chunk_scheduler handed out pieces while the call ran.
};

/// What one device's share of one call took. Ranks exchange it as bytes.
struct share_timing {
  std::size_t items = 0, passes = 0;
  double seconds = 0;
  double steady_seconds = 0; ///< An estimate of the time without loading kernels or allocating.
  bool warm = false;         ///< Whether a later call can be expected to take `steady_seconds`.
};

/// Returns the timings that a policy observes, which are those of the devices that had items.
std::vector<timing> policy_timings(std::span<const share_timing> shares);

/// What is remembered of one kind of work.
struct work_record {
  struct share {
    share_timing last;
    double rate = 0;      ///< Items a second, in the last call in which the device had items.
    double noise = 0;     ///< The fraction by which `rate` differs from call to call.
    std::size_t fit = 0;  ///< The items that fitted in the device's memory at one time.
    std::size_t runs = 0; ///< The timed calls in which it had items.
    bool has_run = false; ///< Whether the work's kernels have been loaded on it.
  };

  work_key key;
  std::vector<share> shares;
  split_kind kind = split_kind::planned;
  std::size_t calls = 0, timed_calls = 0;
  double total_items = 0, total_seconds = 0;

  /// Counts a call that has been issued, and notes how much of it fitted on each device.
  void add_call(device_span devices, const workload& work);

  /// Adds the timings of a call that has ended. There is one for each device.
  void add_timings(split_kind how, std::span<const share_timing> timings);
};

/// The records of the 256 kinds of work that a pool or a cluster has run most recently.
struct work_history {
  std::list<work_record> records; ///< The most recently used is first.

  double collective_bytes = 0;
  std::size_t collectives = 0;

  /// Returns null if there is no such record.
  [[nodiscard]] const work_record* find(const work_key& key) const;

  /// Returns the record of `key`, which it creates if need be, and makes it the most recent.
  work_record& touch(const work_key& key, std::size_t devices);
};

} // namespace yoke::detail

#if YOKE_DEFINITIONS

namespace yoke::detail {

YOKE_INLINE std::vector<timing> policy_timings(std::span<const share_timing> shares) {
  std::vector<timing> timings;
  for (std::size_t d = 0; d < shares.size(); ++d)
    if (const share_timing& t = shares[d]; t.items > 0)
      timings.push_back({d, t.items, t.steady_seconds, t.warm});
  return timings;
}

YOKE_INLINE void work_record::add_call(device_span devices, const workload& work) {
  ++calls;
  for (std::size_t d = 0; d < shares.size(); ++d)
    shares[d].fit = items_that_fit(devices[d], work);
}

YOKE_INLINE void work_record::add_timings(split_kind how, std::span<const share_timing> timings) {
  double longest = 0;
  for (std::size_t d = 0; d < shares.size(); ++d) {
    share& s = shares[d];
    const share_timing& t = timings[d];
    if (t.items > 0) {
      const double rate = static_cast<double>(t.items) / std::max(t.seconds, 1e-9);
      // Only calls of one size are compared. The cap keeps a real change from passing for noise.
      if (s.runs > 1 && t.items == s.last.items)
        s.noise += (std::min(std::abs(rate / s.rate - 1), 0.2) - s.noise) / 4;
      s.rate = rate;
      ++s.runs;
    }
    s.last = t;
    total_items += static_cast<double>(t.items);
    longest = std::max(longest, t.seconds);
  }
  kind = how;
  ++timed_calls;
  total_seconds += longest;
}

YOKE_INLINE const work_record* work_history::find(const work_key& key) const {
  for (const work_record& record : records)
    if (record.key == key) return &record;
  return nullptr;
}

YOKE_INLINE work_record& work_history::touch(const work_key& key, std::size_t devices) {
  constexpr std::size_t most_records = 256;
  auto found = records.begin();
  while (found != records.end() && found->key != key)
    ++found;
  if (found == records.end()) {
    if (records.size() == most_records) records.pop_back();
    records.push_front({key, std::vector<work_record::share>(devices)});
  } else {
    records.splice(records.begin(), records, found);
  }
  return records.front();
}

} // namespace yoke::detail
#endif
