// The functions of `memory`.
#pragma once

#include <yoke/detail/device/memory.hpp>
#include <yoke/detail/plan/text.hpp>
#include <yoke/plan/error.hpp>

#if YOKE_DEFINITIONS
namespace yoke::detail {
inline namespace YOKE_ABI {

YOKE_INLINE memory::memory(backend& device, stream& main, std::string name, memory_source source,
                           budget limit)
    : device_(device), main_(main), name_(std::move(name)), source_(std::move(source)),
      budget_(limit) {
  set_aside(std::min(limit.bytes() / 8, most_staging));
}

YOKE_INLINE memory::~memory() {
  if (staging_block_ != nullptr) device_.release(staging_block_, memory_kind::device);
  for (const auto& [bytes, b] : cached_)
    source_.release(b.data, bytes);
}

YOKE_INLINE std::byte* memory::staging() {
  for (int tries = 0; staging_block_ == nullptr && staging_ > 0; ++tries) {
    if (tries > 0) trim();
    if (tries > 1) {
      refresh(true);
      throw capacity_error(text({name_, " has no room for ", bytes_text(staging_),
                                 " of staging. Another process or library took memory after the "
                                 "pool started. Free some, or set pool_options::memory_limit."}),
                           staging_, {0});
    }
    staging_block_ = device_.allocate(staging_, memory_kind::device);
    ++allocations_;
  }
  if (staging_awaits_background_ != is_in_background_) {
    if (!is_in_background_) main_.wait_for(background_end_);
    staging_awaits_background_ = is_in_background_;
  }
  return static_cast<std::byte*>(staging_block_);
}

YOKE_INLINE std::size_t memory::available() const { return left(false); }

YOKE_INLINE void memory::refresh(bool thoroughly) {
  if (has_resource() && !thoroughly) return;
  std::unique_lock lock(mutex_);
  const std::size_t held = used_ + cached_bytes_ + (staging_block_ != nullptr ? reserved() : 0);
  lock.unlock();
  budget_.follow(held, source_.free_bytes(budget_.ceiling() - std::min(budget_.ceiling(), held)),
                 has_resource());
}

YOKE_INLINE void memory::fit_staging() {
  // It never grows again, so a card with next to no memory is left out instead.
  const std::size_t smaller = budget_.bytes() / 8;
  if (staging_block_ == nullptr && is_lowered() && smaller >= most_staging / 8)
    set_aside(std::min(staging_, smaller));
}

YOKE_INLINE memory::buffer memory::allocate(std::size_t bytes) {
  if (bytes == 0) return {};
  if (bytes > left(false)) refresh(true);
  if (bytes > left(false)) refuse(bytes, false);
  const std::size_t slack = bytes > left(false) / 2 ? 0 : bytes / 16 + 64;
  if (buffer cached = reuse(bytes, bytes + slack, false)) return cached;
  std::unique_lock lock(mutex_);
  const auto near = cached_.lower_bound(bytes - std::min(bytes, slack));
  const bool nearly_fitted =
      near != cached_.end() && near->first < bytes && !near->second.is_scratch;
  lock.unlock();
  return create(bytes, bytes + (nearly_fitted ? slack / 2 : 0), false);
}

YOKE_INLINE memory::buffer memory::scratch(std::size_t bytes, std::size_t& slack,
                                           std::size_t last_release) {
  if (bytes == 0) return {};
  const std::size_t excess = std::min(slack, available() - std::min(available(), bytes));
  // A device whose budget has been lowered still has the blocks that it used before.
  const std::size_t roomy = 3 * std::min(bytes, budget_.bytes()) + 4096;
  buffer got =
      reuse(bytes, bytes + (is_lowered() ? roomy : std::min(excess, roomy)), true, last_release);
  if (!got) got = create(bytes, bytes + std::min(excess, bytes / 4 + 1024), true);
  slack -= std::min(slack, got.get_deleter().node->first - bytes);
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
  joined_releases_ = releases_;
}

YOKE_INLINE void memory::refuse(std::size_t bytes, bool is_scratch) const {
  throw capacity_error(
      text({name_, " needs ", bytes_text(bytes), " more, but its budget of ",
            bytes_text(budget_.bytes()), " has ", bytes_text(left(is_scratch)), " left. ", blame(),
            is_lowered()
                ? "Free some, or use less at a time."
                : "Use less at a time, or raise pool_options::memory_fraction or memory_limit."}),
      bytes, {left(is_scratch)});
}

YOKE_INLINE void memory::give_back(blocks::iterator node) noexcept {
  const std::lock_guard lock(mutex_);
  block& b = node->second;
  b.awaits_background = is_in_background_ || (background_end_ && !b.is_scratch);
  b.release = ++releases_;
  used_ -= node->first;
  cached_bytes_ += node->first;
  cached_.insert(live_.extract(node));
}

YOKE_INLINE memory::buffer memory::lend(blocks::node_type node, bool is_scratch) {
  const auto lent = live_.insert(std::move(node));
  lent->second.is_scratch = is_scratch;
  used_ += lent->first;
  peak_ = std::max(peak_, used_);
  return {static_cast<std::byte*>(lent->second.data), deleter{this, lent}};
}

YOKE_INLINE void memory::shrink_cache(std::size_t bytes, bool keeps_scratch) {
  std::unique_lock lock(mutex_);
  if (cached_bytes_ <= bytes && cached_.size() <= most_cached) return;
  const std::size_t releases = releases_;
  lock.unlock();
  if (has_resource()) {
    main_.wait_for(background_end_);
  } else { // cudaFree does not promise to wait for kernels. If this throws, the cache keeps its
           // blocks.
    main_.synchronize();
    background_end_.wait();
  }
  lock.lock();
  std::map<std::size_t, blocks::iterator> by_age;
  for (auto b = cached_.begin(); b != cached_.end(); ++b)
    if (b->second.release <= releases && !(keeps_scratch && b->second.is_scratch))
      by_age.emplace(b->second.release, b);
  for (const auto& [release, oldest] : by_age) {
    if (cached_bytes_ <= bytes && cached_.size() <= most_cached / 2) break;
    cached_bytes_ -= oldest->first;
    source_.release(oldest->second.data, oldest->first);
    cached_.erase(oldest);
  }
}

YOKE_INLINE memory::buffer memory::reuse(std::size_t bytes, std::size_t largest, bool is_scratch,
                                         std::size_t last_release) {
  const std::lock_guard lock(mutex_);
  const auto awaits_background = [&](const block& b) {
    return b.awaits_background && b.release > joined_releases_;
  };
  auto best = cached_.end(), b = cached_.lower_bound(bytes);
  for (std::size_t seen = 0; seen < most_cached && b != cached_.end() && b->first <= largest;
       ++seen, ++b) {
    const bool awaits = awaits_background(b->second);
    if (b->second.release > last_release || (awaits && last_release != SIZE_MAX)) continue;
    if (best == cached_.end() || awaits == is_in_background_) best = b;
    if (awaits == is_in_background_) break;
  }
  if (best == cached_.end()) return {};
  if (awaits_background(best->second)) main_.wait_for(background_end_);
  cached_bytes_ -= best->first;
  return lend(cached_.extract(best), is_scratch);
}

YOKE_INLINE memory::buffer memory::create(std::size_t bytes, std::size_t preferred,
                                          bool is_scratch) {
  if (bytes > left(is_scratch)) refresh(true);
  const std::size_t room = left(is_scratch);
  if (bytes > room) refuse(bytes, is_scratch);
  shrink_cache(std::min(room - std::min(room, preferred), 2 * peak_ + (std::size_t{1} << 20)));

  blocks holder{{preferred, block{nullptr}}};
  blocks::node_type fresh = holder.extract(holder.begin());
  fresh.mapped().data = source_.allocate(preferred);
  if (fresh.mapped().data == nullptr) {
    trim();
    fresh.mapped().data = source_.allocate(fresh.key() = bytes);
  }
  if (fresh.mapped().data == nullptr) {
    refresh(true);
    throw capacity_error(text({name_, " could not allocate ", bytes_text(bytes),
                               ", though its budget had ", bytes_text(room),
                               " left. Another process or library took memory after the pool "
                               "started. Free it, or set pool_options::memory_limit."}),
                         bytes, {left(is_scratch)});
  }
  ++allocations_;
  const std::lock_guard lock(mutex_);
  return lend(std::move(fresh), is_scratch);
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
