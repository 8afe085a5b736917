// shard's functions.
#pragma once

#include <yoke/pool/shard.hpp>

#if YOKE_DEFINITIONS

namespace yoke {
inline namespace YOKE_ABI {

YOKE_INLINE shard::shard(detail::device& d, const detail::placement& place,
                         std::size_t planned_bytes)
    : device_(d), place_(place), slack_(d.mem.available()), held_(&d.heap), used_streams_(&d.heap) {
  slack_ = (slack_ - std::min(slack_, planned_bytes)) / 8;
}

YOKE_INLINE shard::~shard() {
  try {
    join_streams();
  } catch (...) { // NOLINT(bugprone-empty-catch): the body has thrown already.
  }
}

YOKE_INLINE void shard::start_using(stream_handle theirs) {
  detail::device& d = device_;
  if (!d.is_gpu() || theirs == stream() || theirs == own_stream_) return;
  d.api.check_launches(true);
  detail::order_streams(theirs, stream(), d.bridge.get(), d.api, d.info);
  detail::order_streams(stream(), theirs, d.bridge.get(), d.api, d.info);
  used_streams_.push_back(theirs);
  stream_handle replaced = d.main.exchange(theirs);
  if (own_stream_ == nullptr) own_stream_ = replaced;
}

YOKE_INLINE void shard::join_streams() {
  if (own_stream_ == nullptr) return;
  static_cast<void>(device_.main.exchange(std::exchange(own_stream_, nullptr)));
  for (; !used_streams_.empty(); used_streams_.pop_back())
    detail::order_streams(used_streams_.back(), stream(), device_.bridge.get(), device_.api,
                          device_.info);
}

YOKE_INLINE std::byte* shard::take(std::size_t bytes, std::size_t last_release) {
  held_.push_back({device_.mem.scratch(bytes, slack_, last_release), bytes});
  most_asked_for_ = std::max(most_asked_for_, asked_for_ += bytes);
  device_.peak_scratch = std::max(device_.peak_scratch, asked_for_);
  return held_.back().memory.get();
}

YOKE_INLINE std::byte* shard::upload_bytes(const std::byte* source, std::size_t bytes) {
  detail::device& d = device_;
  const detail::memory_kind kind = d.host_kind(source, bytes);
  const bool overlaps = d.is_gpu() && kind == detail::memory_kind::pageable && bytes <= slack_ &&
                        static_cast<double>(bytes) >= std::max(d.bytes_per_latency() / 4, 4096.0);
  if (!overlaps) {
    std::byte* const copy = take(bytes);
    d.link.upload(copy, source, bytes, kind, d.main);
    return copy;
  }
  // A block that was free before the previous body's kernels can be filled while they run.
  if (!previous_upload_) {
    const std::size_t releases = d.mem.releases();
    previous_upload_ = std::exchange(d.last_upload, {d.main.record(), releases});
  }
  const std::size_t allocations = d.mem.allocations();
  std::byte* const copy = take(bytes, previous_upload_->releases);
  const bool is_new_in_main = d.mem.has_resource() && d.mem.allocations() != allocations;
  d.in.wait_for(is_new_in_main ? d.main.record() : previous_upload_->reached);
  d.link.upload(copy, source, bytes, kind, d.in);
  d.main.wait_for(d.in.record());
  return copy;
}

YOKE_INLINE void shard::drop(const void* data) noexcept {
  for (const block& b : held_)
    asked_for_ -= b.memory.get() == data ? b.asked_for : 0;
  std::erase_if(held_, [&](const block& b) { return b.memory.get() == data; });
}

} // namespace YOKE_ABI
} // namespace yoke
#endif
