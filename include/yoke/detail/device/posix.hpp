// Every POSIX call that yoke makes. Another system gets an answer that is always safe.
#pragma once

#include <yoke/detail/plan/compilation.hpp>

#include <thread>

#if __has_include(<unistd.h>)
#include <sched.h>
#include <unistd.h>
#define YOKE_HAS_POSIX 1
#else
#define YOKE_HAS_POSIX 0
#endif

namespace yoke::detail {

/// Returns a number that changes in the child of a fork.
inline long process_id() noexcept {
#if YOKE_HAS_POSIX
  return getpid();
#else
  return 0;
#endif
}

/// Returns the number of cores that the calling thread, and any that it starts, may run on.
inline int allowed_cores() noexcept {
#if YOKE_HAS_POSIX && defined(CPU_COUNT)
  if (cpu_set_t mask; sched_getaffinity(0, sizeof mask, &mask) == 0) return CPU_COUNT(&mask);
#endif
  return static_cast<int>(std::thread::hardware_concurrency());
}

} // namespace yoke::detail
