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

/// One device's memory budget, and a cache of the blocks that have been freed.
///
/// Before a call returns, the device's main stream is made to wait for every use of a block. So a
/// block can be freed from any thread, and reused at once in that stream. Background work is the
/// exception, so the main stream waits for that before it reuses a block that such work may use.
class memory {
  struct block {
    void* data;
    std::size_t bytes;
    bool is_scratch = false, awaits_background = false;
    std::size_t release = 0; // The number of blocks that had been freed when this one was.
  };
  using blocks = std::list<block>; // Moving a node between lists cannot throw.

  struct deleter {
    memory* owner;
    blocks::iterator node;
    void operator()(std::byte* /*data*/) const noexcept { owner->give_back(node); }
  };

public:
  using buffer = std::unique_ptr<std::byte, deleter>;

  /// `name` is the device's, for errors.
  memory(backend& device, stream& main, std::string name, std::size_t budget);
  memory(const memory&) = delete;
  memory& operator=(const memory&) = delete;
  ~memory();

  [[nodiscard]] std::size_t staging_bytes() const noexcept { return staging_; }
  /// Returns the number of allocations from the system so far. A timing that includes one is too
  /// long.
  [[nodiscard]] std::size_t allocations() const noexcept { return allocations_; }

  /// Returns the memory that is set aside for transfers. It is allocated when first used.
  [[nodiscard]] std::byte* staging();

  /// Returns the bytes that containers and plans may use, including those of cached blocks.
  [[nodiscard]] std::size_t available() const;

  /// Returns the bytes of the live blocks, apart from the staging memory.
  [[nodiscard]] std::size_t used() const {
    const std::lock_guard lock(mutex_);
    return used_ - (staging_block_ ? staging_ : 0);
  }

  /// Allocates exactly `bytes`, for a container. Throws capacity_error if they do not fit.
  [[nodiscard]] buffer allocate(std::size_t bytes) {
    return take(bytes, bytes, bytes, budget_ - set_aside_ - spare_, false);
  }

  /// Allocates at least `bytes`, so that a slightly larger share can reuse the block. The excess is
  /// taken from `slack`. A little memory is kept back for this, so that a full device can still run
  /// an algorithm.
  [[nodiscard]] buffer scratch(std::size_t bytes, std::size_t& slack,
                               std::size_t last_release = SIZE_MAX);

  /// Returns the number of blocks that have been freed. Given such a number, `scratch` reuses only
  /// blocks that were free by then.
  [[nodiscard]] std::size_t releases() const {
    const std::lock_guard lock(mutex_);
    return releases_;
  }

  /// Lowers the budget to `bytes`, or to what is set aside if that is more. Live blocks stay.
  void lower_budget(std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    budget_ = std::min(budget_, std::max(bytes, staging_ + spare_));
  }

  /// Returns the cached blocks to the system.
  void trim() { shrink_cache(0); }

  /// Until `leave_background`, the main stream is that of background work.
  void enter_background() noexcept;

  /// `end` follows all background work so far.
  void leave_background(event end) noexcept;

  /// Says that the main stream now follows all background work.
  void forget_background() noexcept;

private:
  static constexpr std::size_t most_staging = std::size_t{32} << 20, most_cached = 256;

  backend& device_;
  stream& main_;
  std::string name_;
  std::size_t budget_, staging_, spare_, set_aside_ = staging_;
  mutable std::mutex mutex_;
  blocks live_, cached_; // The oldest cached block is first.
  std::size_t used_ = 0, peak_ = 0, cached_bytes_ = 0, allocations_ = 0, releases_ = 0;
  buffer staging_block_;
  event background_end_;
  bool is_in_background_ = false, staging_awaits_background_ = false;

  void give_back(blocks::iterator node) noexcept;

  buffer lend(blocks& from, blocks::iterator node, bool is_scratch);

  void shrink_cache(std::size_t bytes);

  /// Returns a cached block of between `bytes` and `largest`, or else a new one of `preferred`.
  /// Throws capacity_error if the live blocks would exceed `limit`.
  buffer take(std::size_t bytes, std::size_t preferred, std::size_t largest, std::size_t limit,
              bool is_scratch, std::size_t last_release = SIZE_MAX);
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
  staging_block_.reset();
  for (const block& b : cached_)
    device_.release(b.data, memory_kind::device);
}

YOKE_INLINE std::byte* memory::staging() {
  if (!staging_block_) {
    staging_block_ = take(staging_, staging_, staging_, budget_, true);
    const std::lock_guard lock(mutex_);
    set_aside_ = 0;
  }
  if (staging_awaits_background_ != is_in_background_) {
    if (!is_in_background_) main_.wait_for(background_end_);
    staging_awaits_background_ = is_in_background_;
  }
  return staging_block_.get();
}

YOKE_INLINE std::size_t memory::available() const {
  const std::lock_guard lock(mutex_);
  return budget_ - std::min(budget_, set_aside_ + spare_ + used_);
}

YOKE_INLINE memory::buffer memory::scratch(std::size_t bytes, std::size_t& slack,
                                           std::size_t last_release) {
  const std::size_t excess = std::min(slack, available() - std::min(available(), bytes));
  const std::size_t largest = bytes + std::min(excess, 3 * std::min(bytes, budget_) + 4096);
  buffer got = take(bytes, bytes + std::min(excess, bytes / 4 + 1024), largest,
                    budget_ - set_aside_, true, last_release);
  if (got) slack -= got.get_deleter().node->bytes - bytes;
  return got;
}

YOKE_INLINE void memory::enter_background() noexcept {
  const std::lock_guard lock(mutex_);
  is_in_background_ = true;
}

YOKE_INLINE void memory::leave_background(event end) noexcept {
  const std::lock_guard lock(mutex_);
  is_in_background_ = false;
  background_end_ = std::move(end);
}

YOKE_INLINE void memory::forget_background() noexcept {
  const std::lock_guard lock(mutex_);
  background_end_ = {};
  staging_awaits_background_ = false;
  for (block& b : cached_)
    b.awaits_background = false;
}

YOKE_INLINE void memory::give_back(blocks::iterator node) noexcept {
  const std::lock_guard lock(mutex_);
  node->awaits_background = is_in_background_ || (background_end_ && !node->is_scratch);
  node->release = ++releases_;
  used_ -= node->bytes;
  cached_bytes_ += node->bytes;
  cached_.splice(cached_.end(), live_, node);
}

YOKE_INLINE memory::buffer memory::lend(blocks& from, blocks::iterator node, bool is_scratch) {
  node->is_scratch = is_scratch;
  live_.splice(live_.end(), from, node);
  used_ += node->bytes;
  peak_ = std::max(peak_, used_);
  return {static_cast<std::byte*>(node->data), deleter{this, node}};
}

YOKE_INLINE void memory::shrink_cache(std::size_t bytes) {
  const auto is_over = [&] { return cached_bytes_ > bytes || cached_.size() > most_cached; };
  std::unique_lock lock(mutex_);
  if (!is_over()) return;
  lock.unlock();
  // cudaFree does not promise to wait for kernels. If this throws, the cache keeps its blocks.
  main_.synchronize();
  background_end_.wait();
  lock.lock();
  for (; is_over(); cached_.pop_front()) {
    cached_bytes_ -= cached_.front().bytes;
    device_.release(cached_.front().data, memory_kind::device);
  }
}

YOKE_INLINE memory::buffer memory::take(std::size_t bytes, std::size_t preferred,
                                        std::size_t largest, std::size_t limit, bool is_scratch,
                                        std::size_t last_release) {
  if (bytes == 0) return {};
  std::unique_lock lock(mutex_);
  const std::size_t left = limit - std::min(limit, used_);
  if (bytes > left)
    throw capacity_error(text({name_, " needs ", bytes_text(bytes), " more, but its budget of ",
                               bytes_text(budget_), " has ", bytes_text(left),
                               " left. Use less at a time, or raise pool_options::memory_fraction "
                               "or memory_limit."}),
                         bytes, {left});
  const auto rank = [&](const block& b) {
    return std::pair(b.awaits_background != is_in_background_, b.bytes);
  };
  auto best = cached_.end();
  for (auto b = cached_.begin(); b != cached_.end(); ++b)
    if (b->bytes >= bytes && b->bytes <= largest && b->release <= last_release &&
        !(b->awaits_background && last_release != SIZE_MAX) &&
        (best == cached_.end() || rank(*b) < rank(*best)))
      best = b;
  if (best != cached_.end()) {
    if (best->awaits_background) main_.wait_for(background_end_);
    cached_bytes_ -= best->bytes;
    return lend(cached_, best, is_scratch);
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
  return lend(fresh, fresh.begin(), is_scratch);
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
