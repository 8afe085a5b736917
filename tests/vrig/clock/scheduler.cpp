#include "scheduler.hpp"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <utility>

namespace vrig::clock {
namespace {

struct Schedule {
  std::list<Thread> threads;
  std::list<Thread> spare; ///< Never freed, since a thread may still be waking one of them.
  Nanoseconds now = 1'000'000'000;
  std::uint64_t arrivals = 0;
};

constinit Schedule* instance = nullptr;
constinit thread_local Thread* self = nullptr;

/// The first caller is the main thread. Only one thread runs at a time, so they all stay on its
/// core, where switching is several times faster.
Schedule& schedule() {
  if (instance) return *instance;
  instance = new Schedule;
  self = &instance->threads.emplace_back();
  cpu_set_t one{};
  CPU_SET(sched_getcpu(), &one);
  sched_setaffinity(0, sizeof one, &one);
  return *instance;
}

void futex(Thread& thread, int operation, int value) {
  system_call(SYS_futex, reinterpret_cast<long>(&thread.may_run), operation, value);
}

void make_due(Thread& thread, Nanoseconds time) {
  thread.due = time;
  thread.arrival = ++schedule().arrivals;
}

Thread& advance() {
  const auto urgency = [](const Thread& t) { return std::pair(t.due, t.arrival); };
  Thread& next = *std::ranges::min_element(schedule().threads, {}, urgency);
  if (next.due == never) {
    std::fputs("vrig: every thread waits for another\n", stderr);
    std::abort();
  }
  schedule().now = std::max(schedule().now, next.due);
  return next;
}

void resume(Thread& thread) {
  thread.may_run = 1;
  futex(thread, FUTEX_WAKE_PRIVATE, 1);
}

void suspend() {
  while (self->may_run.exchange(0) == 0)
    futex(*self, FUTEX_WAIT_PRIVATE, 0);
}

} // namespace

Nanoseconds now() { return schedule().now; }

bool is_scheduled() {
  schedule();
  return self != nullptr;
}

bool block(Nanoseconds deadline, const void* awaited) {
  if (!is_scheduled()) return system_call(SYS_sched_yield, 0, 0) == 0;
  make_due(*self, deadline);
  self->awaited = awaited;
  if (Thread& next = advance(); &next != self) {
    resume(next);
    suspend();
  }
  return std::exchange(self->awaited, nullptr) != awaited;
}

int wake(const void* awaited, int most, Nanoseconds delay) {
  int woken = 0;
  for (Thread& thread : schedule().threads) {
    if (thread.awaited != awaited || woken == most) continue;
    thread.awaited = nullptr;
    make_due(thread, std::min(thread.due, now() + delay));
    ++woken;
  }
  return woken;
}

Thread& add_thread() {
  Schedule& all = schedule();
  if (all.spare.empty()) all.spare.emplace_back();
  all.threads.splice(all.threads.end(), all.spare, all.spare.begin());
  make_due(all.threads.back(), now());
  return all.threads.back();
}

void enter(Thread& thread) {
  self = &thread;
  suspend();
}

void leave() {
  Schedule& all = schedule();
  Thread* const leaving = std::exchange(self, nullptr);
  wake(leaving, std::numeric_limits<int>::max());
  all.spare.splice(all.spare.end(), all.threads,
                   std::ranges::find(all.threads, leaving, [](Thread& t) { return &t; }));
  resume(advance());
}

void await_exit(pthread_t handle) {
  const auto found = std::ranges::find(schedule().threads, handle, &Thread::handle);
  if (found != schedule().threads.end()) block(never, &*found);
}

long system_call(long number, long a, long b, long c, long d, long e, long f) {
  long result = 0;
  asm volatile("mov %5, %%r10; mov %6, %%r8; mov %7, %%r9; syscall"
               : "=a"(result)
               : "0"(number), "D"(a), "S"(b), "d"(c), "g"(d), "g"(e), "g"(f)
               : "rcx", "r8", "r9", "r10", "r11", "memory");
  return result;
}

} // namespace vrig::clock
