// Which copies of a replicated buffer a combining collective should read, if it is not told.
#pragma once

#include <yoke/detail/util/compilation.hpp>
#include <yoke/detail/util/text.hpp>
#include <yoke/plan/error.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory_resource>
#include <mutex>
#include <vector>

namespace yoke::detail {

/// What is known of some bytes of one device's copy.
struct copy_state {
  /// What it held before any body took it.
  enum class content : std::uint8_t {
    blank,    ///< What the constructor left.
    given,    ///< What fill, copy or assign wrote.
    combined, ///< A collective's result, or a term that a collective has read.
    left_out, ///< Something that a collective has passed over.
    unknown   ///< Something that may be meant for the next collective, or not.
  };

  content held = content::blank;
  bool may_have_changed = false; ///< Something other than a run could write it.
  std::uint64_t runs = 0;        ///< A bit for each body of a run that could write it.

  /// Whether a collective has used it, and nothing could write it since.
  [[nodiscard]] bool is_spent() const {
    return (held == content::combined || held == content::left_out) && !may_have_changed &&
           runs == 0;
  }

  friend bool operator==(const copy_state&, const copy_state&) = default;
};

/// Bytes [begin, end) of each copy.
struct byte_range {
  std::size_t begin, end;
};

/// Who has written each part of each copy of a replicated buffer since its last collective.
///
/// The bodies of different devices may call `note_run`, `is_spent` and `update` at once, each for
/// its own device.
class write_log {
public:
  /// Whether the last combining collective chose its copies from what runs had written.
  bool is_consulted = false;

  write_log(std::size_t devices, std::size_t bytes, copy_state::content held)
      : parts_(devices, {{bytes, {held}}}) {}

  /// Calls `change(copy_state&)` for each part of the range.
  template <class Change>
  void update(std::size_t device, byte_range range, Change change) {
    std::vector<part>& parts = parts_[device];
    const std::size_t first = split(parts, range.begin), last = split(parts, range.end);
    for (std::size_t i = first; i < last; ++i)
      change(parts[i].state);
    const auto is_alike = [](const part& a, const part& b) { return a.state == b.state; };
    parts.erase(parts.begin(), std::unique(parts.rbegin(), parts.rend(), is_alike).base());
  }

  /// Says that a run whose body has that hash has taken a writable span.
  void note_run(std::size_t device, byte_range range, std::uint64_t body);

  /// Says that the range of one device's copy, or of all, now holds that.
  void overwrite(byte_range range, copy_state::content held, std::size_t device = SIZE_MAX);

  [[nodiscard]] bool is_spent(std::size_t device, byte_range range) const;

  /// Whether a run could write some of the range, on any device.
  [[nodiscard]] bool has_run(byte_range range) const;

  /// Lists the devices whose copies count at the start of the range, and returns where that list
  /// stops holding. Throws invalid_argument if it cannot tell. `has_run_elsewhere` speaks for the
  /// other ranks of a cluster.
  std::size_t sources(byte_range range, std::pmr::vector<std::size_t>& devices,
                      bool has_run_elsewhere = false) const;

  /// Says that a collective has combined the copies, and has left them as they were.
  void note_combined(byte_range range);

private:
  struct part {
    std::size_t end;
    copy_state state;
  };

  /// The bytes up to `end` have one state on each device, and `runs` joins those states' bits.
  struct common_part {
    std::size_t end;
    std::uint64_t runs;
  };

  std::vector<std::vector<part>> parts_; // By device, in order.
  std::mutex mutex_;
  std::vector<std::uint64_t> bodies_; // By their bits. The lock is for this.

  /// Makes a part start at `at`, and returns its index.
  static std::size_t split(std::vector<part>& parts, std::size_t at);
  [[nodiscard]] const part& part_at(std::size_t device, std::size_t at) const;
  [[nodiscard]] common_part first_part(byte_range range) const;
  [[nodiscard]] bool counts(std::size_t device, std::size_t at, std::uint64_t runs,
                            bool has_run) const;
};

} // namespace yoke::detail

#if YOKE_DEFINITIONS
namespace yoke::detail {

YOKE_INLINE std::size_t write_log::split(std::vector<part>& parts, std::size_t at) {
  if (at == 0) return 0;
  auto holder =
      std::partition_point(parts.begin(), parts.end(), [&](const part& p) { return p.end < at; });
  if (holder->end != at) holder = parts.insert(holder, {at, holder->state});
  return static_cast<std::size_t>(holder - parts.begin()) + 1;
}

YOKE_INLINE const write_log::part& write_log::part_at(std::size_t device, std::size_t at) const {
  return *std::partition_point(parts_[device].begin(), parts_[device].end(),
                               [&](const part& p) { return p.end <= at; });
}

YOKE_INLINE write_log::common_part write_log::first_part(byte_range range) const {
  common_part common{range.end, 0};
  for (std::size_t d = 0; d < parts_.size(); ++d) {
    const part& own = part_at(d, range.begin);
    common = {std::min(common.end, own.end), common.runs | own.state.runs};
  }
  return common;
}

YOKE_INLINE void write_log::note_run(std::size_t device, byte_range range, std::uint64_t body) {
  std::unique_lock lock(mutex_);
  const auto bit =
      static_cast<std::size_t>(std::find(bodies_.begin(), bodies_.end(), body) - bodies_.begin());
  if (bit == bodies_.size()) bodies_.push_back(body);
  lock.unlock();
  update(device, range, [&](copy_state& s) { s.runs |= std::uint64_t{1} << bit % 64; });
}

YOKE_INLINE void write_log::overwrite(byte_range range, copy_state::content held,
                                      std::size_t device) {
  for (std::size_t d = 0; d < parts_.size(); ++d)
    if (device == SIZE_MAX || device == d) update(d, range, [&](copy_state& s) { s = {held}; });
}

YOKE_INLINE bool write_log::is_spent(std::size_t device, byte_range range) const {
  for (std::size_t at = range.begin; at < range.end; at = part_at(device, at).end)
    if (!part_at(device, at).state.is_spent()) return false;
  return true;
}

YOKE_INLINE bool write_log::has_run(byte_range range) const {
  for (; range.begin < range.end; range.begin = first_part(range).end)
    if (first_part(range).runs != 0) return true;
  return false;
}

YOKE_INLINE bool write_log::counts(std::size_t device, std::size_t at, std::uint64_t runs,
                                   bool has_run) const {
  using enum copy_state::content;
  const copy_state& s = part_at(device, at).state;
  const auto refuse = [&](const char* doubt, const char* remedy) {
    throw invalid_argument(
        text({"a collective cannot tell whether device ", device,
              "'s copy of a buffer is stale: ", doubt,
              " Pass the collective the partition that run returned, or one with a 1 for "
              "each copy that counts. Or ",
              remedy}));
  };
  constexpr const char* use_const = "take std::as_const(buffer).on(s) in bodies that only read it.";
  if (s.held == given) return true;
  if (s.held == blank) return !has_run || s.runs != 0 || s.may_have_changed;
  if (s.runs != 0 && s.runs != runs)
    refuse("several kinds of run could write the buffer, and not all had items there.", use_const);
  if (s.runs != 0) return true;
  if (!has_run) return s.held != left_out || s.may_have_changed;
  if (s.may_have_changed)
    refuse("the device had no items, but each_device could write its copy.", use_const);
  if (s.held == unknown)
    refuse("the device had no items, and its copy may hold a running total.",
           "write every copy with yoke::fill before each step.");
  return false;
}

YOKE_INLINE std::size_t write_log::sources(byte_range range, std::pmr::vector<std::size_t>& devices,
                                           bool has_run_elsewhere) const {
  devices.clear();
  for (const std::size_t start = range.begin; range.begin < range.end;) {
    const auto [end, runs] = first_part(range);
    for (std::size_t d = 0; d < parts_.size(); ++d) {
      const bool is_read = counts(d, range.begin, runs, runs != 0 || has_run_elsewhere);
      if (range.begin == start && is_read) devices.push_back(d);
      if (is_read != std::binary_search(devices.begin(), devices.end(), d)) return range.begin;
    }
    range.begin = end;
  }
  return range.end;
}

YOKE_INLINE void write_log::note_combined(byte_range range) {
  while (range.begin < range.end) {
    const common_part common = first_part(range);
    for (std::size_t d = 0; d < parts_.size(); ++d)
      update(d, {range.begin, common.end}, [&](copy_state& s) {
        using enum copy_state::content;
        const bool is_written = s.runs != 0 || s.may_have_changed;
        const bool is_stale = !is_written && (common.runs != 0 || s.held == left_out);
        // Runs may go on adding to a value that they were given.
        s = {s.held == given || s.held == unknown ? unknown : is_stale ? left_out : combined};
      });
    range.begin = common.end;
  }
}

} // namespace yoke::detail
#endif
