// How a host thread waits: it yields at first, unless that would hand its core to a busy neighbour.
#pragma once

#include <yoke/detail/device/posix.hpp>
#include <yoke/detail/plan/compilation.hpp>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

namespace yoke::detail {
inline namespace YOKE_ABI {

using clock = std::chrono::steady_clock;

inline double seconds_since(clock::time_point start) {
  return std::chrono::duration<double>(clock::now() - start).count();
}

/// A yield lets a busy thread keep the core for a time slice of milliseconds, while a thread that
/// is woken takes it back at once. So after one such delay, waits sleep for a while instead.
class yield_backoff {
public:
  static constexpr std::chrono::milliseconds long_delay{1}, pause{100};

  [[nodiscard]] YOKE_PER_PROCESS static yield_backoff& of_process() {
    static yield_backoff backoff;
    return backoff;
  }

  [[nodiscard]] bool allows(clock::time_point now) const { return now >= resume_.load(); }

  /// Notes a yield from `start` to `end`, by a thread that could have gone on from `ready`.
  void observe(clock::time_point start, clock::time_point ready, clock::time_point end) {
    if (std::max(start, ready) < end - long_delay) resume_ = end + pause;
  }

private:
  std::atomic<clock::time_point> resume_{clock::time_point::min()};
};

/// Yields and returns true, unless yields are paused. `ready_since()` returns when the wait could
/// have ended, or the latest time there is if it cannot end yet.
template <class ReadySince>
bool try_yield(ReadySince ready_since) {
  yield_backoff& backoff = yield_backoff::of_process();
  const clock::time_point start = clock::now();
  if (!backoff.allows(start)) return false;
  std::this_thread::yield();
  backoff.observe(start, ready_since(), clock::now());
  return true;
}

/// Polls until `done()` is true. After 2 ms it sleeps between polls, for a fiftieth of the wait so
/// far and at most 1 ms.
template <class Done>
void poll_until(Done done) {
  const clock::time_point start = clock::now();
  while (!done()) {
    const double waited = seconds_since(start);
    if (waited >= 2e-3 || !try_yield([&] { return start; }))
      std::this_thread::sleep_for(std::chrono::duration<double>(std::min(waited / 50, 1e-3)));
  }
}

/// A count on which one thread may sleep.
class waitable_count {
public:
  std::atomic<std::uint32_t> value{0};

  /// Sleeps until `value` is not `old`.
  void wait(std::uint32_t old) {
    if (value != old) return;
    has_sleeper_ = true;
    while (value == old)
      futex_wait(value, old);
    has_sleeper_ = false;
  }

  /// Call this after a change that the sleeper must see.
  void notify() {
    if (has_sleeper_) futex_wake(value);
  }

private:
  std::atomic<bool> has_sleeper_{false};
};

} // namespace YOKE_ABI
} // namespace yoke::detail
