#pragma once

#include "harness.hpp"

#include <atomic>
#include <functional>
#include <thread>
#include <vector>

namespace bench {

/// A thread for each card, as a program without yoke would have them. They never sleep.
class crew {
public:
  using task = std::function<void(std::size_t card)>;

  explicit crew(std::size_t cards) {
    for (std::size_t i = 0; i < cards; ++i)
      threads_.emplace_back([this, i](const std::stop_token& stop) {
        check(cudaSetDevice(static_cast<int>(i)));
        for (std::size_t done = 0; !stop.stop_requested(); std::this_thread::yield()) {
          if (given_ == done) continue;
          (*work_)(i);
          ++done;
          --busy_;
        }
      });
  }

  /// Returns when every thread has issued its part.
  void operator()(const task& work) {
    work_ = &work;
    busy_ = threads_.size();
    ++given_;
    while (busy_ > 0)
      std::this_thread::yield();
  }

private:
  const task* work_ = nullptr;
  std::atomic<std::size_t> given_{0}, busy_{0};
  std::vector<std::jthread> threads_;
};

} // namespace bench
