// Simulated time. One thread of the process runs at a time, and its code takes no time. The clock
// moves only when that thread blocks, to the earliest time at which any thread is due.
//
// Only the running thread calls these functions, so they need no lock.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <limits>

namespace vrig::clock {

using Nanoseconds = std::int64_t;
constexpr Nanoseconds never = std::numeric_limits<Nanoseconds>::max();

struct Thread {
  std::atomic<std::uint32_t> may_run{0};
  Nanoseconds due = 0;
  std::uint64_t arrival = 0; ///< Threads that are due together run in this order.
  const void* awaited = nullptr;
  pthread_t handle{};
};

Nanoseconds now();

/// False in a thread that has left, and now runs the destructors of its thread-local objects.
bool is_scheduled();

/// Lets other threads run until `deadline`, or until `wake` is called for `awaited`. Returns
/// whether it was woken.
bool block(Nanoseconds deadline, const void* awaited = nullptr);

/// Makes up to `most` of the threads that wait for `awaited` due after `delay`. Returns how many.
int wake(const void* awaited, int most, Nanoseconds delay = 0);

/// Adds a thread that is about to start. It must call `enter` first and `leave` last.
Thread& add_thread();
void enter(Thread&);
void leave();

/// Blocks until that thread has left.
void await_exit(pthread_t);

/// A system call that bypasses this library.
long system_call(long number, long a, long b, long c = 0, long d = 0, long e = 0, long f = 0);

} // namespace vrig::clock
