// A program with per-thread default streams, for the rig. That stops at any use of memory which is
// not ordered.
#define CUDA_API_PER_THREAD_DEFAULT_STREAM 1 // As nvcc's --default-stream per-thread does.
#include "../support/checks.hpp"

#include <yoke/container/replicated.hpp>
#include <yoke/container/sharded_vector.hpp>
#include <yoke/pool/device_pool.hpp>

namespace test::per_thread {

using bytes = std::vector<unsigned char>;

TEST_CASE("a body's work in its thread's default stream is ordered and timed") {
  yoke::device_pool pool;
  yoke::sharded_vector<unsigned char> x(pool, 16 * mib);
  for (int round = 1; round <= 3; ++round) {
    pool.run(x.partition(), "fill", [&](yoke::shard& s) {
      CHECK(cudaMemsetAsync(x.on(s).data(), round, s.size(), nullptr) == cudaSuccess);
    });
    CHECK(x.to_host() == bytes(x.size(), static_cast<unsigned char>(round)));
  }
  CHECK(*pool.expected_seconds({.items = x.size(), .name = "fill"}) > 20e-6);
}

TEST_CASE("the caller's default stream is ordered with the work on a view") {
  yoke::device_pool pool({.devices = "0"});
  unsigned char* mine = nullptr;
  REQUIRE(cudaMalloc(reinterpret_cast<void**>(&mine), mib) == cudaSuccess);
  const yoke::sharded_view<unsigned char> view(pool, {{mine, mib}});
  CHECK(cudaMemsetAsync(mine, 1, mib, nullptr) == cudaSuccess);
  CHECK(view.to_host() == bytes(mib, 1));
  pool.each_device([&](yoke::shard& s) {
    CHECK(cudaMemsetAsync(view.local(s).data(), 2, mib, s.stream()) == cudaSuccess);
  });
  unsigned char last = 0;
  CHECK(cudaMemcpy(&last, mine + mib - 1, 1, cudaMemcpyDeviceToHost) == cudaSuccess);
  CHECK(last == 2);
  CHECK(cudaFree(mine) == cudaSuccess);
}

} // namespace test::per_thread
