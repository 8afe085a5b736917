#pragma once

#include <yoke/detail/plan/compilation.hpp>
#include <yoke/plan/partition.hpp>
#include <yoke/plan/policy.hpp>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <typeinfo>
#include <vector>

namespace yoke::detail {

/// The name of the cost model for work that the user did not name: a label, then a tag for `Key`.
template <class Key>
std::string model_name(std::string_view label) {
  static const std::string tag = text({" #", stable_hash(typeid(Key*).name())});
  return std::string(label) + tag;
}

/// A model's name without its tag.
std::string_view display_name(std::string_view name);

enum class split_kind : std::uint8_t { planned, resident, dealt };

/// What the pool remembers of one name.
struct work_record {
  struct share {
    std::size_t items = 0, passes = 0; ///< Of the last timed call.
    double seconds = 0;
    double rate = 0;  ///< Items a second, when it last had items.
    double noise = 0; ///< By how much that differs from call to call, as a fraction.
    std::size_t fit = 0, runs = 0;
    bool has_run = false; ///< Its kernels are loaded.
  };

  std::vector<share> shares;
  split_kind kind = split_kind::planned;
  std::size_t calls = 0, timed_calls = 0, last_use = 0;
  double total_items = 0, total_seconds = 0;
};

/// Work that ran where data lay, which is what rebalancing that data should serve.
struct resident_use {
  std::string name;
  yoke::partition partition;
  std::size_t calls = 0;
};

/// A bounded memory of the work so far.
class work_history {
public:
  std::map<std::string, work_record> records;
  std::vector<resident_use> resident; ///< The most recent is last.
  double collective_bytes = 0;
  std::size_t collectives = 0;

  work_record& touch(const std::string& name, std::size_t devices);

  void note_resident(const std::string& name, const partition& cut);

  static void note_share(work_record::share& share, std::size_t items, std::size_t passes,
                         double seconds);
  static void note_call(work_record& record, split_kind kind, std::size_t items, double seconds) {
    record.kind = kind;
    ++record.timed_calls;
    record.total_items += static_cast<double>(items);
    record.total_seconds += seconds;
  }

private:
  static constexpr std::size_t most_records = 256;
  std::size_t uses_ = 0;
};

} // namespace yoke::detail

#if YOKE_DEFINITIONS

namespace yoke::detail {

YOKE_INLINE std::string_view display_name(std::string_view name) {
  const std::size_t tag = name.rfind(" #");
  const bool is_tagged = tag != name.npos && name.size() > tag + 12 &&
                         parse_number<std::uint64_t>(name.substr(tag + 2));
  return is_tagged ? name.substr(0, tag) : name;
}

YOKE_INLINE work_record& work_history::touch(const std::string& name, std::size_t devices) {
  work_record& record = records[name];
  record.shares.resize(devices);
  record.last_use = ++uses_;
  if (records.size() > most_records)
    records.erase(std::ranges::min_element(records, {}, [](auto& e) { return e.second.last_use; }));
  return record;
}

YOKE_INLINE void work_history::note_resident(const std::string& name, const partition& cut) {
  auto use = std::ranges::find_if(
      resident, [&](const resident_use& u) { return u.partition == cut && u.name == name; });
  if (use == resident.end()) {
    if (resident.size() == most_records) resident.erase(resident.begin());
    use = resident.insert(resident.end(), {name, cut});
  }
  ++use->calls;
  std::rotate(use, use + 1, resident.end());
}

YOKE_INLINE void work_history::note_share(work_record::share& share, std::size_t items,
                                          std::size_t passes, double seconds) {
  if (items > 0) {
    const double rate = static_cast<double>(items) / std::max(seconds, 1e-9);
    // Only like calls are compared, and a real change must not pass for much noise.
    if (share.runs > 1 && items == share.items)
      share.noise += (std::min(std::abs(rate / share.rate - 1), 0.2) - share.noise) / 4;
    share.rate = rate;
    ++share.runs;
  }
  share.items = items;
  share.passes = passes;
  share.seconds = seconds;
}

} // namespace yoke::detail
#endif
