// nccl_reducer with the NCCL that the bundle finds on the machine.
#include "support.hpp"

#include <yoke/nccl.hpp>

namespace test::hardware {

// A pool of one GPU never calls its reducer, so this makes the calls that a larger pool would.
TEST_CASE("nccl_reducer with one rank") {
  const std::vector<int> values = dice(1).values(sized(mib, 1000));
  const std::size_t bytes = values.size() * sizeof(int);
  std::byte *from = nullptr, *to = nullptr;
  cudaStream_t stream = nullptr;
  REQUIRE_CUDA(cudaSetDevice(0));
  REQUIRE_CUDA(cudaMalloc(&from, bytes));
  REQUIRE_CUDA(cudaMalloc(&to, bytes));
  REQUIRE_CUDA(cudaStreamCreate(&stream));
  REQUIRE_CUDA(cudaMemcpy(from, values.data(), bytes, cudaMemcpyDefault));
  {
    yoke::nccl_reducer reducer;
    // A flow with one source is a broadcast. One that names its source twice is a reduction, in
    // which the only rank still gives its buffer once.
    for (const std::size_t sources : counts{1, 2}) {
      const yoke::flow flow{.sources = std::vector(sources, yoke::flow::source{0, from}),
                            .targets = {{0, to}},
                            .count = values.size(),
                            .element_bytes = sizeof(int),
                            .type = yoke::scalar_type::int32,
                            .op = yoke::operation::maximum};
      std::vector<int> result(values.size());
      REQUIRE_CUDA(cudaMemsetAsync(to, 0, bytes, stream));
      REQUIRE(reducer.take_over({.flows = {&flow, 1},
                                 .ordinals = {0},
                                 .streams = {stream},
                                 .deadline = std::chrono::seconds(180)}));
      REQUIRE_CUDA(cudaStreamSynchronize(stream));
      REQUIRE_CUDA(cudaMemcpy(result.data(), to, bytes, cudaMemcpyDefault));
      CHECK(std::ranges::equal(result, values));
    }
  }
  REQUIRE_CUDA(cudaStreamDestroy(stream));
  REQUIRE_CUDA(cudaFree(from));
  REQUIRE_CUDA(cudaFree(to));
}

TEST_CASE("nccl_reducer between cards") {
  if (usable_gpus() < 2) return skip("there is no second card");
  yoke::device_pool<yoke::equal_split, yoke::nccl_reducer> pool({.devices = "all"});
  check_every_operation(pool);
  CHECK(pool.report().bytes.by_reducer > 0);
}

} // namespace test::hardware
