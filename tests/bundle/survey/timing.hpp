// How the survey times things on the host's clock.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <functional>
#include <thread>
#include <vector>

namespace survey {

using action = std::function<void()>;
using steady = std::chrono::steady_clock;

inline double seconds_since(steady::time_point start) {
  return std::chrono::duration<double>(steady::now() - start).count();
}

inline double seconds_of(const action& work) {
  const steady::time_point start = steady::now();
  work();
  return seconds_since(start);
}

/// Returns the least of a few trials. That leaves out the first, which loads code, and those that
/// another process disturbed.
inline double least_of(const std::function<double()>& trial, int trials = 4) {
  double least = HUGE_VAL;
  for (int i = 0; i < trials; ++i)
    least = std::min(least, trial());
  return least;
}

/// Runs `work(i)` on `count` threads that start together, and returns the seconds until the last
/// has finished.
inline double seconds_on_threads(std::size_t count, const std::function<void(std::size_t)>& work) {
  std::atomic<std::size_t> ready = 0;
  std::vector<steady::time_point> starts(count), ends(count);
  std::vector<std::thread> threads;
  for (std::size_t i = 0; i < count; ++i)
    threads.emplace_back([&, i] {
      for (++ready; ready < count;)
        std::this_thread::yield();
      starts[i] = steady::now();
      work(i);
      ends[i] = steady::now();
    });
  for (std::thread& thread : threads)
    thread.join();
  return std::chrono::duration<double>(std::ranges::max(ends) - std::ranges::min(starts)).count();
}

} // namespace survey
