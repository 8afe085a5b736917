#pragma once

#include <yoke/detail/device/backend_interface.hpp>
#include <yoke/detail/device/health.hpp>
#include <yoke/detail/device/worker_threads.hpp>
#include <yoke/detail/plan/compilation.hpp>

#include <array>
#include <chrono>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Polls until `done()` is true. After 2 ms it sleeps between polls, for a fiftieth of the wait so
/// far and at most 1 ms.
template <class Done>
void poll_until(Done done) {
  const clock::time_point start = clock::now();
  while (!done()) {
    const double waited = seconds_since(start);
    if (waited < 2e-3) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::duration<double>(std::min(waited / 50, 1e-3)));
    }
  }
}

/// One device's events, kept for reuse.
class event_cache {
public:
  backend& device;
  health& state;

  event_cache(backend& owner, health& shared) : device(owner), state(shared) {}
  event_cache(const event_cache&) = delete;
  event_cache& operator=(const event_cache&) = delete;
  ~event_cache() {
    for (const auto& events : spare_)
      for (void* event : events)
        device.destroy_event(event);
  }

  void* take(bool timed);

  void give(void* event, bool timed) noexcept;

private:
  std::mutex mutex_;
  std::array<std::vector<void*>, 2> spare_;
  std::array<std::size_t, 2> made_{};
};

/// A point that has been recorded in a stream. An empty event counts as reached.
///
/// A stream that is told to wait for an event remembers that point, so the event may be destroyed
/// straight afterwards.
class event {
public:
  event() = default;
  event(event_cache& cache, bool timed, stream_handle stream)
      : event_(cache.take(timed), returner{&cache, timed}) {
    cache.device.record(event_.get(), stream);
  }

  [[nodiscard]] void* get() const noexcept { return event_.get(); }
  [[nodiscard]] bool reached() const { return !event_ || cache().device.is_done(event_.get()); }

  /// Blocks the calling thread until the event is reached. Throws device_error if the pool fails.
  void wait() const;

  /// Both events must be timed, belong to one device, and have been reached.
  [[nodiscard]] double seconds_after(const event& earlier) const {
    return cache().device.seconds_between(earlier.event_.get(), event_.get());
  }

  /// Makes later work in a stream of `device` wait for this event.
  void precede(backend& device, stream_handle stream) const {
    if (event_) device.order(stream, event_.get());
  }

private:
  struct returner {
    event_cache* cache;
    bool timed;
    void operator()(void* event) const noexcept { cache->give(event, timed); }
  };

  std::unique_ptr<void, returner> event_;

  [[nodiscard]] event_cache& cache() const { return *event_.get_deleter().cache; }
};

class stream {
public:
  explicit stream(event_cache& events) : events_(events), handle_(events.device.make_stream()) {}
  stream(const stream&) = delete;
  stream& operator=(const stream&) = delete;
  ~stream() { events_.device.destroy_stream(handle_); }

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

YOKE_INLINE void* event_cache::take(bool timed) {
  const std::lock_guard lock(mutex_);
  std::vector<void*>& spare = spare_[timed];
  if (spare.empty()) {
    if (++made_[timed] > spare.capacity())
      spare.reserve(2 * made_[timed]); // With this capacity, `give` cannot throw.
    return device.make_event(timed);
  }
  void* const event = spare.back();
  spare.pop_back();
  return event;
}

YOKE_INLINE void event_cache::give(void* event, bool timed) noexcept {
  const std::lock_guard lock(mutex_);
  spare_[timed].push_back(event);
}

YOKE_INLINE void event::wait() const {
  if (!event_) return;
  health& state = cache().state;
  if (state.watching) {
    const clock::time_point start = clock::now();
    poll_until([&] {
      if (seconds_since(start) > 0.01) state.watch();
      return reached();
    });
  } else {
    state.check();
    cache().device.wait(event_.get());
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
