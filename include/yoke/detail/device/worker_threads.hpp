#pragma once

#include <yoke/detail/plan/compilation.hpp>
#include <yoke/detail/plan/function_ref.hpp>
#include <yoke/device/backend.hpp>

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <numeric>
#include <span>
#include <thread>
#include <utility>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

using clock = std::chrono::steady_clock;

inline double seconds_since(clock::time_point start) {
  return std::chrono::duration<double>(clock::now() - start).count();
}

/// Threads that last, and run one task each when asked. One caller at a time.
class worker_threads {
public:
  using task = function_ref<void(std::size_t member)>;

  explicit worker_threads(std::size_t size);
  worker_threads(const worker_threads&) = delete;
  worker_threads& operator=(const worker_threads&) = delete;
  ~worker_threads() { dismiss(); }

  /// Whether the calling thread belongs to any crew.
  [[nodiscard]] static bool& is_worker();

  [[nodiscard]] std::span<const std::size_t> everyone() const { return everyone_; }

  /// Runs `work` on those members at once, and `meanwhile` here. When all have returned, rethrows
  /// the exception of the first in the list that threw.
  void run(std::span<const std::size_t> who, task work, task meanwhile = {});

private:
  struct alignas(64) member {
    std::atomic<std::uint32_t> tasks{0};
    std::exception_ptr thrown;
    std::thread thread;
  };

  std::vector<std::size_t> everyone_;
  std::vector<member> members_;
  const task* work_ = nullptr; // Null tells a member to leave.
  std::atomic<std::uint32_t> running_{0};

  /// Calls come in bursts and waking a sleeper costs more than a launch, so it stays up a moment.
  static void await_change(const std::atomic<std::uint32_t>& value, std::uint32_t from);

  static void wake(member& m);

  void serve(std::size_t index, member& me);

  void dismiss() noexcept;
};

} // namespace YOKE_ABI
} // namespace yoke::detail

#if YOKE_DEFINITIONS

namespace yoke::detail {
inline namespace YOKE_ABI {

YOKE_INLINE worker_threads::worker_threads(std::size_t size) : everyone_(size), members_(size) {
  std::iota(everyone_.begin(), everyone_.end(), std::size_t{0});
  try {
    for (const std::size_t i : everyone_)
      members_[i].thread = std::thread([this, i] { serve(i, members_[i]); });
  } catch (...) {
    dismiss();
    throw;
  }
}

YOKE_INLINE bool& worker_threads::is_worker() {
  thread_local bool flag = false;
  return flag;
}

YOKE_INLINE void worker_threads::run(std::span<const std::size_t> who, task work, task meanwhile) {
  work_ = &work;
  running_ = static_cast<std::uint32_t>(who.size());
  for (const std::size_t i : who)
    wake(members_[i]);
  if (meanwhile) meanwhile(members_.size());
  for (std::uint32_t left = running_; left != 0; left = running_)
    await_change(running_, left);
  std::exception_ptr first;
  for (const std::size_t i : who)
    if (auto thrown = std::exchange(members_[i].thrown, nullptr); !first) first = std::move(thrown);
  if (first) std::rethrow_exception(first);
}

YOKE_INLINE void worker_threads::await_change(const std::atomic<std::uint32_t>& value,
                                              std::uint32_t from) {
  const clock::time_point start = clock::now();
  while (value == from && seconds_since(start) < 50e-6)
    std::this_thread::yield();
  value.wait(from);
}

YOKE_INLINE void worker_threads::wake(member& m) {
  ++m.tasks;
  m.tasks.notify_one();
}

YOKE_INLINE void worker_threads::serve(std::size_t index, member& me) {
  is_worker() = true;
  for (std::uint32_t done = 0;; ++done) {
    await_change(me.tasks, done);
    if (work_ == nullptr) return;
    try {
      (*work_)(index);
    } catch (...) {
      me.thrown = std::current_exception();
    }
    if (--running_ == 0) running_.notify_one();
  }
}

YOKE_INLINE void worker_threads::dismiss() noexcept {
  work_ = nullptr;
  for (member& m : members_) {
    wake(m);
    if (m.thread.joinable()) m.thread.join();
  }
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
