#pragma once

#include <yoke/detail/device/backend_interface.hpp>
#include <yoke/detail/device/health.hpp>
#include <yoke/detail/device/waiting.hpp>
#include <yoke/detail/plan/compilation.hpp>

#include <array>
#include <atomic>
#include <list>
#include <mutex>
#include <utility>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// One device's events, kept for reuse.
class event_cache {
public:
  struct entry {
    event_cache* cache = nullptr;
    void* handle = nullptr;
    bool is_timed = false;
    stream_handle stream = nullptr; ///< Where it was recorded.
    std::atomic<std::size_t> owners{0};
    entry* next_spare = nullptr;
  };

  backend& device;
  health& state;

  event_cache(backend& owner, health& shared) : device(owner), state(shared) {}
  event_cache(const event_cache&) = delete;
  event_cache& operator=(const event_cache&) = delete;
  ~event_cache() {
    for (const entry& made : entries_)
      if (made.handle != nullptr) device.destroy_event(made.handle);
  }

  entry& take(bool timed);

  void give(entry& unused) noexcept;

private:
  std::mutex mutex_;
  std::list<entry> entries_;
  std::array<entry*, 2> spare_{};
};

/// A point that has been recorded in a stream. An empty event counts as reached, and copies share
/// one CUDA event.
///
/// A stream that is told to wait for an event remembers that point, so the event may be destroyed
/// straight afterwards.
class event {
public:
  event() = default;
  event(event_cache& cache, bool timed, stream_handle stream) : event(&cache.take(timed)) {
    entry_->stream = stream;
    cache.device.record(get(), stream);
  }
  event(const event& other) noexcept : event(other.entry_) {}
  event(event&& other) noexcept : entry_(std::exchange(other.entry_, nullptr)) {}
  event& operator=(event other) noexcept {
    std::swap(entry_, other.entry_);
    return *this;
  }
  ~event() {
    if (entry_ != nullptr && --entry_->owners == 0) cache().give(*entry_);
  }

  explicit operator bool() const noexcept { return entry_ != nullptr; }
  [[nodiscard]] void* get() const noexcept { return entry_->handle; }
  [[nodiscard]] bool reached() const { return entry_ == nullptr || cache().device.is_done(get()); }

  /// Blocks the calling thread until the event is reached. Throws device_error if the pool fails.
  void wait() const;

  /// Both events must be timed, belong to one device, and have been reached.
  [[nodiscard]] double seconds_after(const event& earlier) const {
    return cache().device.seconds_between(earlier.get(), get());
  }

  /// Makes later work in a stream of `device` wait for this event.
  void precede(backend& device, stream_handle stream) const {
    if (entry_ != nullptr && entry_->stream != stream) device.order(stream, get());
  }

private:
  event_cache::entry* entry_ = nullptr;

  explicit event(event_cache::entry* shared) noexcept : entry_(shared) {
    if (entry_ != nullptr) ++entry_->owners;
  }

  [[nodiscard]] event_cache& cache() const { return *entry_->cache; }
};

class stream {
public:
  /// The kernels of an urgent stream overtake those of the others.
  explicit stream(event_cache& events, bool is_urgent = false)
      : events_(events), handle_(events.device.make_stream(is_urgent)) {}
  stream(const stream&) = delete;
  stream& operator=(const stream&) = delete;
  ~stream() { events_.device.destroy_stream(handle_); }

  /// Both must belong to one device.
  void swap(stream& other) noexcept { std::swap(handle_, other.handle_); }

  /// Makes it stand for another stream of its device, until it is given its own back.
  [[nodiscard]] stream_handle exchange(stream_handle other) noexcept {
    return std::exchange(handle_, other);
  }

  [[nodiscard]] stream_handle handle() const noexcept { return handle_; }
  [[nodiscard]] bool is_idle() const noexcept { return events_.device.is_idle(handle_); }

  /// Records an event after the work so far. It is empty on a CPU, whose work is done already.
  [[nodiscard]] event record() {
    return handle_ != nullptr ? event(events_, false, handle_) : event();
  }
  [[nodiscard]] event record_timed() { return {events_, true, handle_}; }

  /// Orders later work after `point`, which may come from `record` on any device.
  void wait_for(const event& point);

  void wait_for(const std::vector<event>& points) {
    for (const event& point : points)
      wait_for(point);
  }

  void synchronize() {
    if (events_.state.watching) return record().wait();
    events_.state.check();
    events_.device.synchronize(handle_);
  }

  void copy(void* to, const void* from, std::size_t bytes) {
    if (bytes != 0) events_.device.copy(to, from, bytes, handle_);
  }
  void fill(void* to, std::byte value, std::size_t bytes) {
    if (bytes != 0) events_.device.fill(to, value, bytes, handle_);
  }

private:
  event_cache& events_;
  stream_handle handle_;
};

} // namespace YOKE_ABI
} // namespace yoke::detail

#if YOKE_DEFINITIONS

namespace yoke::detail {
inline namespace YOKE_ABI {

YOKE_INLINE event_cache::entry& event_cache::take(bool timed) {
  const std::lock_guard lock(mutex_);
  if (entry* const spare = spare_[timed]) {
    spare_[timed] = spare->next_spare;
    return *spare;
  }
  entry& made = entries_.emplace_back();
  made.cache = this;
  made.is_timed = timed;
  made.handle = device.make_event(timed);
  return made;
}

YOKE_INLINE void event_cache::give(entry& unused) noexcept {
  const std::lock_guard lock(mutex_);
  unused.next_spare = std::exchange(spare_[unused.is_timed], &unused);
}

YOKE_INLINE void event::wait() const {
  if (entry_ == nullptr) return;
  health& state = cache().state;
  if (state.watching) {
    const clock::time_point start = clock::now();
    poll_until([&] {
      if (seconds_since(start) > 0.01) state.watch();
      return reached();
    });
  } else {
    state.check();
    cache().device.wait(get());
  }
  state.check();
}

YOKE_INLINE void stream::wait_for(const event& point) {
  if (handle_ == nullptr) return point.wait();
  point.precede(events_.device, handle_);
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
