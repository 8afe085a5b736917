// A program that has its own buffers, streams and per-device handles, and uses yoke for two steps.
#include <yoke/yoke.hpp>

#include <thrust/device_vector.h>
#include <thrust/sequence.h>

#include <iostream>

/// Stands for a library handle, such as cuBLAS's: made with its device current, tied to a stream.
struct handle {
  int ordinal = -1;
  cudaStream_t stream = nullptr;
};

int main() {
  yoke::device_pool pool;
  std::vector<handle> handles(pool.size());
  std::vector<thrust::device_vector<int>> buffers(pool.size());
  pool.each_device([&](yoke::shard& s) {
    handle& h = handles[s.device()];
    cudaGetDevice(&h.ordinal);
    cudaStreamCreateWithFlags(&h.stream, cudaStreamNonBlocking);
    buffers[s.device()].resize(1000);
  });

  // The program's own work, in its own streams. The pool's next work comes after it.
  for (std::size_t d = 0; d < pool.size(); ++d) {
    cudaSetDevice(handles[d].ordinal);
    thrust::sequence(thrust::cuda::par_nosync.on(handles[d].stream), buffers[d].begin(),
                     buffers[d].end());
    pool.order_after(d, handles[d].stream);
  }

  // Views copy nothing. The same buffers are one long vector, and then one copy a device.
  const yoke::sharded_view all(pool, buffers);
  yoke::transform(pool, all, all, std::negate{});
  yoke::all_reduce(pool, yoke::replicated_view(pool, buffers), std::plus{});

  // The program's stream goes on after the pool. This is the first time that the host waits.
  int last = 0;
  cudaSetDevice(handles[0].ordinal);
  pool.order_before(0, handles[0].stream);
  cudaMemcpyAsync(&last, buffers[0].data().get() + 999, sizeof last, cudaMemcpyDeviceToHost,
                  handles[0].stream);
  cudaStreamSynchronize(handles[0].stream);
  std::cout << "the last element is " << last << " on " << pool.size() << " devices\n";

  pool.wait(); // Before freeing what it may be using.
  pool.each_device([&](yoke::shard& s) {
    cudaStreamDestroy(handles[s.device()].stream);
    buffers[s.device()] = {};
  });
}
