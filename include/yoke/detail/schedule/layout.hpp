#pragma once

#include <yoke/detail/plan/compilation.hpp>
#include <yoke/plan/partition.hpp>
#include <yoke/pool/work_key.hpp>

#include <algorithm>
#include <list>
#include <mutex>
#include <numeric>
#include <optional>
#include <vector>

namespace yoke::detail {

/// One kind of work that has run where some vectors lie. Rebalancing them serves such work.
struct resident_work {
  work_key key;
  std::size_t items = 0;
  std::size_t rows = 0; ///< Its items form this many equal rows, which must stay whole.
  std::size_t calls = 0;
};

/// Returns `elements` counted in rows of `width`, which must divide every count.
partition in_rows(const partition& elements, std::size_t width);

/// What vectors that line up share: their partition, and the history of work on them. A vector that
/// is split as `rows * width` has the layout of `rows`.
struct layout {
  /// A live vector.
  struct member {
    std::size_t width;
    std::size_t serial; ///< It is lower for an older vector.
  };

  partition rows;
  std::list<member> vectors{};
  std::vector<resident_work> history{}; ///< The most recent is last.

  /// Whether `p` is the partition of these rows or of one of these vectors.
  [[nodiscard]] bool has(const partition& p) const;

  /// Returns the entry for the key and the size of `work`, which it creates with no calls if need
  /// be, and makes it the most recent. The history keeps 256 entries.
  resident_work& touch(const work_key& key, std::size_t items, std::size_t whole_rows);
  resident_work& touch(const resident_work& work) { return touch(work.key, work.items, work.rows); }
};

/// The layouts of a pool's live vectors. A vector may be destroyed on any thread, so this has a
/// lock of its own.
class layout_set {
public:
  /// A vector's place in its layout.
  struct handle {
    std::list<layout>::iterator shared;
    std::list<layout::member>::iterator member;
  };

  /// Adds a vector to the layout of its partition. One that takes the place of `replaced` keeps
  /// that one's age.
  handle add(const partition& elements, const std::optional<handle>& replaced = {});

  /// Removes a vector. A layout ends with its last vector.
  void remove(handle vector) noexcept;

  /// Returns the partition of the oldest live vector of `n` elements, if there is one.
  [[nodiscard]] std::optional<partition> oldest_of_length(std::size_t n);

  /// Counts a call that ran over `p` in the history of the layouts that have that partition. If
  /// none has, it counts for those that are a whole multiple of `p`, whose vectors it could read.
  void add_call(const work_key& key, const partition& p);

private:
  std::mutex mutex_;
  std::list<layout> layouts_;
  std::size_t next_serial_ = 0;
};

} // namespace yoke::detail

#if YOKE_DEFINITIONS

namespace yoke::detail {

YOKE_INLINE partition in_rows(const partition& elements, std::size_t width) {
  std::vector<std::size_t> counts = elements.counts();
  for (std::size_t& count : counts)
    count /= width;
  return partition(std::move(counts));
}

YOKE_INLINE bool layout::has(const partition& p) const {
  const std::size_t width = width_between(rows, p);
  if (width == 0) return false;
  if (width == 1 || width == p.width()) return true;
  for (const member& vector : vectors)
    if (vector.width == width) return true;
  return false;
}

YOKE_INLINE resident_work& layout::touch(const work_key& key, std::size_t items,
                                         std::size_t whole_rows) {
  constexpr std::size_t most_entries = 256;
  std::size_t i = 0;
  while (i < history.size() && (history[i].items != items || history[i].key != key))
    ++i;
  if (i == most_entries) history[i = 0] = {key, items, whole_rows};
  if (i == history.size()) history.push_back({key, items, whole_rows});
  for (; i + 1 < history.size(); ++i)
    std::swap(history[i], history[i + 1]);
  history.back().rows = std::gcd(history.back().rows, whole_rows);
  return history.back();
}

YOKE_INLINE layout_set::handle layout_set::add(const partition& elements,
                                               const std::optional<handle>& replaced) {
  partition rows = in_rows(elements, elements.width());
  const std::lock_guard lock(mutex_);
  std::list<layout::member> added{
      {elements.width(), replaced ? replaced->member->serial : next_serial_++}};
  auto shared = layouts_.begin();
  while (shared != layouts_.end() && shared->rows != rows)
    ++shared;
  if (shared == layouts_.end()) shared = layouts_.insert(shared, {std::move(rows)});
  shared->vectors.splice(shared->vectors.begin(), added);
  return {shared, shared->vectors.begin()};
}

YOKE_INLINE void layout_set::remove(handle vector) noexcept {
  const std::lock_guard lock(mutex_);
  vector.shared->vectors.erase(vector.member);
  if (vector.shared->vectors.empty()) layouts_.erase(vector.shared);
}

YOKE_INLINE std::optional<partition> layout_set::oldest_of_length(std::size_t n) {
  const std::lock_guard lock(mutex_);
  const layout* found = nullptr;
  layout::member oldest{0, SIZE_MAX};
  for (const layout& shared : layouts_)
    for (const layout::member& vector : shared.vectors)
      if (shared.rows.total() * vector.width == n && vector.serial < oldest.serial) {
        found = &shared;
        oldest = vector;
      }
  return found != nullptr ? std::optional(found->rows * oldest.width) : std::nullopt;
}

YOKE_INLINE void layout_set::add_call(const work_key& key, const partition& p) {
  const auto count = [&](layout& shared) {
    ++shared.touch(key, p.total(), p.total() / p.width()).calls;
  };
  const std::lock_guard lock(mutex_);
  bool is_counted = false;
  for (layout& shared : layouts_) {
    if (!shared.has(p)) continue;
    count(shared);
    is_counted = true;
  }
  if (is_counted) return;
  for (layout& shared : layouts_)
    if (width_between(p, shared.rows) != 0) count(shared);
}

} // namespace yoke::detail
#endif
