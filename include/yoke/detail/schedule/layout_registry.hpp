#pragma once

#include <yoke/detail/plan/compilation.hpp>
#include <yoke/plan/partition.hpp>

#include <algorithm>
#include <list>
#include <mutex>
#include <optional>

namespace yoke::detail {

/// The partitions of the vectors that exist, oldest first. They come and go on any thread.
class layout_registry {
public:
  using entry = std::list<const partition*>::iterator;

  entry add(const partition* cut);
  void remove(entry e) noexcept;
  [[nodiscard]] std::optional<partition> oldest_of_length(std::size_t n);

private:
  std::mutex mutex_;
  std::list<const partition*> live_;
};

} // namespace yoke::detail

#if YOKE_DEFINITIONS

namespace yoke::detail {

YOKE_INLINE layout_registry::entry layout_registry::add(const partition* cut) {
  const std::lock_guard lock(mutex_);
  return live_.insert(live_.end(), cut);
}

YOKE_INLINE void layout_registry::remove(entry e) noexcept {
  const std::lock_guard lock(mutex_);
  live_.erase(e);
}

YOKE_INLINE std::optional<partition> layout_registry::oldest_of_length(std::size_t n) {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find(live_, n, &partition::total);
  return found != live_.end() ? std::optional(**found) : std::nullopt;
}

} // namespace yoke::detail
#endif
