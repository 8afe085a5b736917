#pragma once

#include <yoke/detail/device/bandwidth_sampler.hpp>
#include <yoke/detail/device/stream.hpp>
#include <yoke/detail/device/worker_threads.hpp>
#include <yoke/detail/plan/compilation.hpp>
#include <yoke/plan/partition.hpp>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <optional>
#include <span>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Moves bytes between host memory and one device.
///
/// Pageable memory goes through two rings of pinned slots, so that the host's copy of one slot
/// overlaps the transfer of others. Pinned and managed memory go directly, and a CPU device just
/// copies.
class host_link {
public:
  static constexpr std::size_t ring_size = 8;

  struct slot {
    std::byte* data = nullptr;
    std::vector<event> uses;     ///< The slot is free once these have been reached.
    std::byte* target = nullptr; ///< The host memory to which its content must still be copied.
    std::size_t target_bytes = 0;
  };

  std::size_t uploaded = 0, downloaded = 0; ///< The bytes of host ranges that it has moved so far.
  bandwidth_sampler sampler;

  /// `pinned` is empty for a CPU. Up to `helpers` more threads share large host copies.
  /// `bandwidth` is raised when an upload beats it.
  host_link(std::span<std::byte> pinned, std::size_t helpers, double& bandwidth);

  [[nodiscard]] std::size_t slot_bytes() const noexcept { return slot_bytes_; }

  /// Returns the pinned memory that is set aside for small transfers between devices.
  [[nodiscard]] std::span<std::byte> mailbox() const noexcept { return mailbox_; }

  /// Copies to the device in stream order. A pageable source may be reused on return, and any other
  /// after `flush`.
  void upload(std::byte* to, const std::byte* from, std::size_t bytes, memory_kind kind,
              stream& in);

  /// Copies to the host in stream order. The target is complete after `flush`.
  void download(std::byte* to, const std::byte* from, std::size_t bytes, memory_kind kind,
                stream& out);

  /// Returns the next download slot. The caller must order its writes after the slot's uses, and
  /// replace those with its own.
  slot& next_outgoing();

  /// Returns the next download slot, which later work in `out` may write. The caller adds its uses.
  slot& outgoing(stream& out);

  /// Waits until the host's memory is complete and no longer in use.
  void flush();

  /// Abandons unfinished downloads. The streams of all devices must be idle.
  void reset() noexcept;

private:
  /// A stream's last use of the user's own pinned or managed memory.
  struct direct_use {
    const stream* in;
    event last;
  };

  std::array<slot, ring_size> up_, down_;
  std::span<std::byte> mailbox_;
  std::size_t slot_bytes_, next_up_ = 0, next_down_ = 0, helper_count_;
  std::vector<direct_use> direct_;
  std::optional<worker_threads> helpers_;

  void copy_directly(std::byte* to, const std::byte* from, std::size_t bytes, stream& s);

  void note_direct_use(stream& s);

  /// Waits for a slot's uses, and copies its content to the host if it holds a download.
  void finish(slot& s);

  /// Copies with several threads if that pays. One thread copies about 10 GB/s, which is less than
  /// a link carries.
  void host_copy(std::byte* to, const std::byte* from, std::size_t bytes);
};

} // namespace YOKE_ABI
} // namespace yoke::detail

#if YOKE_DEFINITIONS

namespace yoke::detail {
inline namespace YOKE_ABI {

YOKE_INLINE host_link::host_link(std::span<std::byte> pinned, std::size_t helpers,
                                 double& bandwidth)
    : sampler(bandwidth), mailbox_(pinned.last(pinned.size() / 32 / 1024 * 1024)),
      slot_bytes_((pinned.size() - mailbox_.size()) / (2 * ring_size) / 64 * 64),
      helper_count_(helpers) {
  for (std::size_t i = 0; i < ring_size; ++i) {
    up_[i].data = pinned.data() + i * slot_bytes_;
    down_[i].data = pinned.data() + (ring_size + i) * slot_bytes_;
  }
}

YOKE_INLINE void host_link::upload(std::byte* to, const std::byte* from, std::size_t bytes,
                                   memory_kind kind, stream& in) {
  uploaded += bytes;
  // Managed memory may lie on the GPU already, so its copies say nothing of the link.
  if (slot_bytes_ == 0 || kind == memory_kind::managed) return copy_directly(to, from, bytes, in);
  if (kind == memory_kind::pinned) {
    sampler.upload(to, from, bytes, in);
    return note_direct_use(in);
  }
  for (std::size_t at = 0; at < bytes; at += slot_bytes_) {
    const std::size_t n = std::min(slot_bytes_, bytes - at);
    slot& s = up_[next_up_++ % ring_size];
    finish(s);
    host_copy(s.data, from + at, n);
    sampler.upload(to + at, s.data, n, in);
    s.uses.push_back(in.record());
  }
}

YOKE_INLINE void host_link::download(std::byte* to, const std::byte* from, std::size_t bytes,
                                     memory_kind kind, stream& out) {
  downloaded += bytes;
  if (slot_bytes_ == 0 || kind != memory_kind::pageable) return copy_directly(to, from, bytes, out);
  for (std::size_t at = 0; at < bytes; at += slot_bytes_) {
    const std::size_t n = std::min(slot_bytes_, bytes - at);
    slot& s = outgoing(out);
    out.copy(s.data, from + at, n);
    s.uses.push_back(out.record());
    s.target = to + at;
    s.target_bytes = n;
  }
}

YOKE_INLINE host_link::slot& host_link::next_outgoing() {
  slot& s = down_[next_down_++ % ring_size];
  if (s.target != nullptr) finish(s);
  return s;
}

YOKE_INLINE host_link::slot& host_link::outgoing(stream& out) {
  slot& s = next_outgoing();
  out.wait_for(s.uses);
  s.uses.clear();
  return s;
}

YOKE_INLINE void host_link::flush() {
  for (std::size_t i = 0; i < ring_size; ++i)
    if (slot& s = down_[(next_down_ + i) % ring_size]; s.target != nullptr) finish(s);
  for (const auto& [in, last_use] : direct_)
    if (!last_use.reached()) last_use.wait();
  direct_.clear();
}

YOKE_INLINE void host_link::reset() noexcept {
  sampler.reset();
  direct_.clear();
  for (auto* ring : {&up_, &down_})
    for (slot& s : *ring) {
      s.uses.clear();
      s.target = nullptr;
    }
}

YOKE_INLINE void host_link::copy_directly(std::byte* to, const std::byte* from, std::size_t bytes,
                                          stream& s) {
  s.copy(to, from, bytes);
  if (slot_bytes_ != 0) note_direct_use(s);
}

YOKE_INLINE void host_link::note_direct_use(stream& s) {
  event use = s.record();
  for (direct_use& earlier : direct_)
    if (earlier.in == &s) return std::swap(earlier.last, use);
  direct_.push_back({&s, std::move(use)});
}

YOKE_INLINE void host_link::finish(slot& s) {
  for (const event& use : s.uses)
    if (!use.reached()) use.wait();
  s.uses.clear();
  if (s.target != nullptr) host_copy(std::exchange(s.target, nullptr), s.data, s.target_bytes);
}

YOKE_INLINE void host_link::host_copy(std::byte* to, const std::byte* from, std::size_t bytes) {
  constexpr std::size_t least_per_thread = std::size_t{128} << 10;
  const std::size_t helpers = std::min(helper_count_, bytes / 2 / least_per_thread);
  if (helpers == 0) {
    std::memcpy(to, from, bytes);
    return;
  }
  if (!helpers_) helpers_.emplace(helper_count_);
  const std::size_t part = ceil_div(bytes, 64 * (helpers + 1)) * 64;
  const auto copy_part = [&](std::size_t member) {
    const std::size_t at = std::min(member, helpers) * part;
    std::memcpy(to + at, from + at, std::min(part, bytes - at));
  };
  helpers_->run(helpers_->everyone().first(helpers), copy_part, copy_part);
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
