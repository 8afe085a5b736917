#pragma once

#include <yoke/detail/device/budget.hpp>
#include <yoke/detail/plan/compilation.hpp>

#include <algorithm>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <string>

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
    bool is_scratch = false, awaits_background = false;
    std::size_t release = 0; // The number of blocks that had been freed when this one was.
  };
  using blocks = std::multimap<std::size_t, block>; // By size. Moving a node cannot throw.

  struct deleter {
    memory* owner;
    blocks::iterator node;
    void operator()(std::byte* /*data*/) const noexcept { owner->give_back(node); }
  };

public:
  using buffer = std::unique_ptr<std::byte, deleter>;

  /// `name` is the device's, for errors.
  memory(backend& device, stream& main, std::string name, memory_source source, budget limit);
  memory(const memory&) = delete;
  memory& operator=(const memory&) = delete;
  ~memory();

  [[nodiscard]] std::size_t staging_bytes() const noexcept { return staging_; }

  /// Whether its blocks come from the user's resource, and so exist only from a point in `main` on.
  [[nodiscard]] bool has_resource() const noexcept { return source_.is_stream_ordered(); }

  /// Returns the number of allocations from the system so far. A timing that includes one is too
  /// long.
  [[nodiscard]] std::size_t allocations() const noexcept { return allocations_; }

  /// Returns the memory that is set aside for transfers. It is allocated when first used, and never
  /// by a resource, since peer access must cover it.
  [[nodiscard]] std::byte* staging();

  /// Returns the bytes that containers and plans may use, including those of cached blocks.
  [[nodiscard]] std::size_t available() const;

  /// Returns the bytes of the live blocks.
  [[nodiscard]] std::size_t used() const {
    const std::lock_guard lock(mutex_);
    return used_;
  }

  /// Whether others have taken some of its budget, and whether so much that it cannot start work.
  [[nodiscard]] bool is_lowered() const noexcept { return budget_.is_lowered(); }
  [[nodiscard]] bool is_starved() const {
    return is_lowered() &&
           budget_.bytes() < used() + reserved() + std::min<std::size_t>(spare_, 64 << 10);
  }

  /// Returns a sentence for a capacity_error if others have taken memory, and otherwise nothing.
  [[nodiscard]] const char* blame() const noexcept {
    return is_lowered() ? "Another process or library took memory after the pool started. " : "";
  }

  /// Makes the budget follow the memory that is free now. A resource is asked only if `thoroughly`.
  void refresh(bool thoroughly);

  /// Sets less aside for staging if the budget has been lowered and staging has not been used. No
  /// transfer may have been sized yet.
  void fit_staging();

  /// Lowers the budget to one of `sharers` equal parts of `free`. Live blocks stay.
  void share(std::size_t sharers, std::size_t free) {
    budget_.share(sharers, free, reserved() + spare_);
  }

  /// Allocates for a container, or throws capacity_error. The block is exactly that large, unless
  /// containers of about this size come and go.
  [[nodiscard]] buffer allocate(std::size_t bytes);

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

  /// Returns the cached blocks to the system or the resource.
  void trim(bool keeps_scratch = false) { shrink_cache(0, keeps_scratch); }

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
  memory_source source_;
  budget budget_;
  std::size_t staging_ = 0, spare_ = 0;
  mutable std::mutex mutex_;
  blocks live_, cached_;
  std::size_t used_ = 0, peak_ = 0, cached_bytes_ = 0, allocations_ = 0, releases_ = 0;
  std::size_t joined_releases_ =
      0; // Blocks that were freed by then no longer await the background.
  void* staging_block_ = nullptr;
  event background_end_;
  bool is_in_background_ = false, staging_awaits_background_ = false;

  void set_aside(std::size_t staging) noexcept {
    staging_ = staging / 256 * 256;
    spare_ = std::max(staging_ / 4, std::min<std::size_t>(staging_, 64 << 10));
  }

  /// The part of the budget that is for staging.
  [[nodiscard]] std::size_t reserved() const noexcept { return has_resource() ? 0 : staging_; }

  /// Returns what the live blocks leave of the budget.
  [[nodiscard]] std::size_t left(bool is_scratch) const {
    return budget_.bytes() -
           std::min(budget_.bytes(), reserved() + (is_scratch ? 0 : spare_) + used());
  }

  [[noreturn]] void refuse(std::size_t bytes, bool is_scratch) const;
  void give_back(blocks::iterator node) noexcept;
  void shrink_cache(std::size_t bytes, bool keeps_scratch = false);

  /// The caller holds the lock.
  buffer lend(blocks::node_type node, bool is_scratch);

  /// Returns a cached block of between `bytes` and `largest`, if there is one.
  buffer reuse(std::size_t bytes, std::size_t largest, bool is_scratch,
               std::size_t last_release = SIZE_MAX);

  /// Returns a new block of `preferred` bytes, or at least `bytes`. Throws capacity_error.
  buffer create(std::size_t bytes, std::size_t preferred, bool is_scratch);
};

using buffer = memory::buffer;

} // namespace YOKE_ABI
} // namespace yoke::detail

#if YOKE_DEFINITIONS
#include <yoke/detail/device/memory_definitions.hpp>
#endif
