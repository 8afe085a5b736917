#pragma once

#include <yoke/detail/device/stream.hpp>
#include <yoke/detail/plan/compilation.hpp>
#include <yoke/detail/plan/text.hpp>
#include <yoke/plan/error.hpp>

#include <algorithm>
#include <cstddef>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// One device's budget, and a cache of the blocks that were given back.
///
/// Every use of a block is joined into the device's main stream before the call that made it
/// returns. So a block can be given back from any thread, and reused at once in that stream.
class memory {
  struct block {
    void* data;
    std::size_t bytes;
  };
  using blocks = std::list<block>; // Moving a node between lists cannot throw.

  struct returner {
    memory* owner;
    blocks::iterator node;
    void operator()(std::byte* /*data*/) const noexcept { owner->give_back(node); }
  };

public:
  using buffer = std::unique_ptr<std::byte, returner>;

  /// `name` is the device's, for errors.
  memory(backend& device, stream& main, std::string name, std::size_t budget);
  memory(const memory&) = delete;
  memory& operator=(const memory&) = delete;
  ~memory();

  [[nodiscard]] std::size_t staging_bytes() const noexcept { return staging_; }
  /// Calls to the system so far. One makes a timing too long.
  [[nodiscard]] std::size_t allocations() const noexcept { return allocations_; }

  /// The room that was set aside for transfers. It is allocated when first used.
  [[nodiscard]] std::byte* staging();

  /// What containers and plans may use. Cached blocks count.
  [[nodiscard]] std::size_t available() const;

  /// Exactly `bytes`, for a container.
  [[nodiscard]] buffer allocate(std::size_t bytes) {
    return take(bytes, bytes, bytes, budget_ - set_aside_ - spare_);
  }

  /// At least `bytes`, so that shares can wobble without allocating. The excess comes out of
  /// `slack`. A little is kept back for this, so a full device can still run an algorithm.
  [[nodiscard]] buffer scratch(std::size_t bytes, std::size_t& slack);

  /// Lowers the budget to `bytes`, or to what is set aside if that is more. Live blocks stay.
  void lower_budget(std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    budget_ = std::min(budget_, std::max(bytes, staging_ + spare_));
  }

  /// Returns the cached blocks to the system.
  void trim() { shrink_cache(0); }

private:
  static constexpr std::size_t most_staging = std::size_t{32} << 20, most_cached = 256;

  backend& device_;
  stream& main_;
  std::string name_;
  std::size_t budget_, staging_, spare_, set_aside_ = staging_;
  mutable std::mutex mutex_;
  blocks live_, cached_; // The cached are oldest first.
  std::size_t used_ = 0, peak_ = 0, cached_bytes_ = 0, allocations_ = 0;
  buffer room_;

  void give_back(blocks::iterator node) noexcept;

  buffer lend(blocks& from, blocks::iterator node);

  void shrink_cache(std::size_t bytes);

  /// A cached block of `bytes` to `largest`, or else a new one of `preferred`.
  buffer take(std::size_t bytes, std::size_t preferred, std::size_t largest, std::size_t limit);
};

using buffer = memory::buffer;

} // namespace YOKE_ABI
} // namespace yoke::detail

#if YOKE_DEFINITIONS

namespace yoke::detail {
inline namespace YOKE_ABI {

YOKE_INLINE memory::memory(backend& device, stream& main, std::string name, std::size_t budget)
    : device_(device), main_(main), name_(std::move(name)), budget_(budget),
      staging_(std::min(budget / 8, most_staging) / 256 * 256),
      spare_(std::max(staging_ / 4, std::min<std::size_t>(staging_, 64 << 10))) {}

YOKE_INLINE memory::~memory() {
  room_.reset();
  for (const block& b : cached_)
    device_.release(b.data, memory_kind::device);
}

YOKE_INLINE std::byte* memory::staging() {
  if (!room_) {
    room_ = take(staging_, staging_, staging_, budget_);
    const std::lock_guard lock(mutex_);
    set_aside_ = 0;
  }
  return room_.get();
}

YOKE_INLINE std::size_t memory::available() const {
  const std::lock_guard lock(mutex_);
  return budget_ - std::min(budget_, set_aside_ + spare_ + used_);
}

YOKE_INLINE memory::buffer memory::scratch(std::size_t bytes, std::size_t& slack) {
  const std::size_t excess = std::min(slack, available() - std::min(available(), bytes));
  const std::size_t largest = bytes + std::min(excess, 3 * std::min(bytes, budget_) + 4096);
  buffer got =
      take(bytes, bytes + std::min(excess, bytes / 4 + 1024), largest, budget_ - set_aside_);
  if (got) slack -= got.get_deleter().node->bytes - bytes;
  return got;
}

YOKE_INLINE void memory::give_back(blocks::iterator node) noexcept {
  const std::lock_guard lock(mutex_);
  used_ -= node->bytes;
  cached_bytes_ += node->bytes;
  cached_.splice(cached_.end(), live_, node);
}

YOKE_INLINE memory::buffer memory::lend(blocks& from, blocks::iterator node) {
  live_.splice(live_.end(), from, node);
  used_ += node->bytes;
  peak_ = std::max(peak_, used_);
  return {static_cast<std::byte*>(node->data), returner{this, node}};
}

YOKE_INLINE void memory::shrink_cache(std::size_t bytes) {
  const auto is_over = [&] { return cached_bytes_ > bytes || cached_.size() > most_cached; };
  std::unique_lock lock(mutex_);
  if (!is_over()) return;
  lock.unlock();
  main_.synchronize(); // cudaFree is no promised fence. If this throws, the cache keeps its blocks.
  lock.lock();
  for (; is_over(); cached_.pop_front()) {
    cached_bytes_ -= cached_.front().bytes;
    device_.release(cached_.front().data, memory_kind::device);
  }
}

YOKE_INLINE memory::buffer memory::take(std::size_t bytes, std::size_t preferred,
                                        std::size_t largest, std::size_t limit) {
  if (bytes == 0) return {};
  std::unique_lock lock(mutex_);
  const std::size_t left = limit - std::min(limit, used_);
  if (bytes > left)
    throw capacity_error(text({name_, " needs ", bytes_text(bytes), " more, but its budget of ",
                               bytes_text(budget_), " has ", bytes_text(left),
                               " left. Use less at a time, or raise pool_options::memory_fraction "
                               "or memory_limit."}),
                         bytes, {left});
  auto best = cached_.end();
  for (auto b = cached_.begin(); b != cached_.end(); ++b)
    if (b->bytes >= bytes && b->bytes <= largest &&
        (best == cached_.end() || b->bytes < best->bytes))
      best = b;
  if (best != cached_.end()) {
    cached_bytes_ -= best->bytes;
    return lend(cached_, best);
  }

  const std::size_t keep = std::min(left - preferred, 2 * peak_ + (std::size_t{1} << 20));
  lock.unlock();
  shrink_cache(keep);
  blocks fresh{{nullptr, preferred}};
  fresh.front().data = device_.allocate(preferred, memory_kind::device);
  if (fresh.front().data == nullptr) {
    trim();
    fresh.front() = {device_.allocate(bytes, memory_kind::device), bytes};
  }
  if (fresh.front().data == nullptr) {
    const std::size_t free = device_.free_memory();
    throw capacity_error(
        text({name_, " could not allocate ", bytes_text(bytes), ": only ", bytes_text(free),
              " is free, though the budget has ", bytes_text(left),
              " left. Another process or library took memory after the pool "
              "started. Free it, or set pool_options::memory_limit."}),
        bytes, {free});
  }
  ++allocations_;
  lock.lock();
  return lend(fresh, fresh.begin());
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
