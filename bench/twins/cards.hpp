// What the twins of the programs that move data share: a stream on each card, and its memory.
#pragma once

#include "../crew.hpp"
#include "../harness.hpp"

#include <optional>

namespace bench {

/// Every GPU, with peer access wherever CUDA offers it. The driver stages the other copies.
class cards {
public:
  const std::size_t count = yoke::list_devices().size();
  std::vector<cudaStream_t> streams{count}, copy_streams{count};
  std::vector<cudaEvent_t> events{count};

  mutable std::optional<crew> threads; ///< If they are started, each card's calls are on its own.

  cards() {
    each([&](std::size_t d) {
      check(cudaStreamCreateWithFlags(&streams[d], cudaStreamNonBlocking));
      check(cudaStreamCreateWithFlags(&copy_streams[d], cudaStreamNonBlocking));
      check(cudaEventCreateWithFlags(&events[d], cudaEventDisableTiming));
      for (std::size_t peer = 0; peer < count; ++peer)
        if (cudaDeviceEnablePeerAccess(static_cast<int>(peer), 0) != cudaSuccess)
          cudaGetLastError();
    });
  }
  cards(const cards&) = delete;
  cards& operator=(const cards&) = delete;
  ~cards() {
    wait();
    for (void* block : blocks_)
      cudaFree(block);
    for (void* block : pinned_)
      cudaFreeHost(block);
    for (std::size_t d = 0; d < count; ++d) {
      cudaStreamDestroy(streams[d]);
      cudaStreamDestroy(copy_streams[d]);
      cudaEventDestroy(events[d]);
    }
  }

  void each(const std::function<void(std::size_t)>& work) const {
    if (threads) return (*threads)(work);
    for (std::size_t d = 0; d < count; ++d) {
      check(cudaSetDevice(static_cast<int>(d)));
      work(d);
    }
  }

  /// The same for calls that need no current card.
  void each_stream(const std::function<void(std::size_t)>& work) const {
    if (threads) return (*threads)(work);
    for (std::size_t d = 0; d < count; ++d)
      work(d);
  }

  void wait() const {
    each([](std::size_t) { check(cudaDeviceSynchronize()); });
    check(cudaSetDevice(0));
  }

  /// Allocates `n` elements on the current card, of which the first are `values`.
  template <class T>
  T* allocate(std::size_t n, std::span<const T> values = {}) {
    T* block = nullptr;
    check(cudaMalloc(&block, (n + 1) * sizeof(T)));
    if (!values.empty())
      check(cudaMemcpy(block, values.data(), values.size_bytes(), cudaMemcpyDefault));
    check(cudaDeviceSynchronize());
    return static_cast<T*>(blocks_.emplace_back(block));
  }

  template <class T>
  T* allocate_pinned(std::size_t n) {
    check(cudaMallocHost(&pinned_.emplace_back(), n * sizeof(T)));
    return static_cast<T*>(pinned_.back());
  }

  template <class T>
  void copy(std::size_t d, T* to, const T* from, std::size_t n) const {
    if (n > 0) check(cudaMemcpyAsync(to, from, n * sizeof(T), cudaMemcpyDefault, streams[d]));
  }
  void record(std::size_t d) const { check(cudaEventRecord(events[d], streams[d])); }
  void await(std::size_t d, std::size_t other) const {
    if (other != d) check(cudaStreamWaitEvent(streams[d], events[other]));
  }

private:
  std::vector<void*> blocks_, pinned_;
};

} // namespace bench
