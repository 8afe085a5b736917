// Bodies that launch in streams of their own, and that make CUDA calls of their own.
#include "../support/pools.hpp"
#include "../support/rig.hpp"

#include <cuda/stream_ref>

namespace test::guest_streams {

__global__ void spin_and_add(const int* in, int* out, std::size_t n) {
  const std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  auto x = static_cast<float>(i);
  for (int k = 0; k < 100; ++k)
    x = x * 0.5F + 1;
  if (i < n && (out != nullptr || x < 0)) out[i] += in[i];
}

void launch(cudaStream_t stream, const int* in, int* out, std::size_t n) {
  spin_and_add<<<static_cast<unsigned>(n / 256 + 1), 256, 0, stream>>>(in, out, n);
}

std::vector<cudaStream_t> own_streams(yoke::pool_base& pool) {
  std::vector<cudaStream_t> streams(pool.size());
  pool.each_device([&](yoke::shard& s) {
    CHECK(cudaStreamCreateWithFlags(&streams[s.device()], cudaStreamNonBlocking) == cudaSuccess);
  });
  return streams;
}

TEST_CASE("a body's own stream gets the split that the pool's stream does") {
  if (!on_rig("t4 t4:speed=0.5 simulated sample=16K")) return;
  yoke::device_pool pool(options(2));
  const std::vector<cudaStream_t> mine = own_streams(pool);
  for (const bool is_own : {false, true}) {
    yoke::partition used;
    for (int call = 0; call < 5; ++call)
      used = pool.run({.items = 30'000'000, .name = printed(is_own)}, [&](yoke::shard& s) {
        if (is_own) s.use(mine[s.device()]);
        launch(is_own ? mine[s.device()] : s.stream(), nullptr, nullptr, s.size());
      });
    CHECK(static_cast<double>(used.counts()[0]) == doctest::Approx(20'000'000).epsilon(0.02));
  }
}

TEST_CASE("own streams are ordered with the pool's work, uploads and scratch") {
  if (!on_rig("rtx4090 t4")) return; // The rig stops at any access that is not ordered.
  yoke::device_pool<yoke::equal_split> pool(options(2));
  const std::vector<cudaStream_t> mine = own_streams(pool);
  const std::vector<int> ones(20'000, 1);
  yoke::sharded_vector<int> x(pool, ones.size()), y(pool, ones.size());
  for (int round = 1; round <= 3; ++round) {
    yoke::transform(pool, x, x, twice{});
    pool.run(x.partition(), [&](yoke::shard& s) {
      s.use(mine[s.device()]);
      const int* const in = s.upload(std::span(ones).first(s.size())).data();
      s.use(nullptr); // The default stream, as PyTorch's often is.
      launch(mine[s.device()], in, x.on(s).data(), s.size());
      launch(nullptr, in, y.on(s).data(), s.size());
    });
    CHECK(yoke::reduce(pool, x) == ((1 << round) - 1) * 20'000);
    CHECK(yoke::reduce(pool, y) == round * 20'000);
  }
  CHECK_ERROR(invalid_argument, "does not belong to",
              pool.each_device([&](yoke::shard& s) { s.use(mine[1 - s.device()]); }));
  CHECK(yoke::reduce(pool, y) == 60'000);
}

TEST_CASE("work in the default stream is ordered and timed") {
  if (on_rig("t4 t4:speed=0.5 simulated sample=16K")) {
    yoke::device_pool pool(options(2));
    yoke::partition used;
    for (int call = 0; call < 5; ++call)
      used = pool.run({30'000'000},
                      [&](yoke::shard& s) { launch(nullptr, nullptr, nullptr, s.size()); });
    CHECK(static_cast<double>(used.counts()[0]) == doctest::Approx(20'000'000).epsilon(0.02));
  }
  if (!on_rig("rtx4090 t4")) return;
  yoke::device_pool<yoke::equal_split> pool(options(2));
  const yoke::replicated<int> ones(pool, std::vector(5000, 1));
  yoke::replicated<int> g(pool, 5000);
  const auto add_ones = [&] {
    pool.each_device(
        [&](yoke::shard& s) { launch(nullptr, ones.on(s).data(), g.on(s).data(), 5000); });
    yoke::all_reduce(pool, g, std::plus{});
  };
  add_ones();
  const yoke::ticket open = pool.in_background(add_ones);
  CHECK(g.to_host(1) == std::vector(5000, 6));

  std::vector<cuda::std::span<int>> buffers(2);
  pool.each_device([&](yoke::shard& s) { buffers[s.device()] = g.on(s); });
  launch(nullptr, buffers[0].data(), buffers[0].data(), 5000); // Outside any body.
  CHECK(yoke::reduce(pool, yoke::sharded_view(pool, buffers)) == 5000 * 18);
}

TEST_CASE("a body may destroy a stream that no earlier body has used") {
  if (!on_rig("rtx4090 t4")) return;
  yoke::device_pool<yoke::equal_split> pool(options(2));
  const std::vector<int> ones(20'000, 1);
  yoke::sharded_vector<int> x(pool, ones.size());
  for (int round = 1; round <= 3; ++round) {
    pool.run(x.partition(), [&](yoke::shard& s) {
      for (int turn = 0; turn < 2; ++turn) {
        cudaStream_t mine = nullptr;
        CHECK(cudaStreamCreateWithFlags(&mine, cudaStreamNonBlocking) == cudaSuccess);
        s.use(mine);
        launch(mine, s.upload(ones).data(), x.on(s).data(), s.size());
        CHECK(cudaStreamDestroy(mine) == cudaSuccess);
      }
    });
    CHECK(yoke::reduce(pool, x) == 2 * round * 20'000);
  }
}

TEST_CASE("own streams are ordered with background work") {
  if (!on_rig("rtx4090 t4")) return;
  yoke::device_pool<yoke::equal_split> pool(options(2));
  const std::vector<cudaStream_t> mine = own_streams(pool), second = own_streams(pool);
  yoke::replicated<int> g(pool, std::vector(5000, 1));
  int* copy = nullptr;
  pool.run(yoke::partition({1, 0}), [&](yoke::shard& s) { copy = g.on(s).data(); });
  const auto sum = [&] { yoke::all_reduce(pool, g, std::plus{}); };
  std::vector<yoke::ticket> open;

  open.push_back(pool.in_background(sum));
  pool.order_before(0, cuda::stream_ref(mine[0]));
  launch(mine[0], copy, copy, 5000);
  open.push_back(pool.in_background([&] { pool.order_after(0, cuda::stream_ref(mine[0])); }));
  CHECK(g.to_host(0) == std::vector(5000, 4));

  for (int call = 0; call < 2; ++call) {
    open.push_back(pool.in_background(sum));
    pool.each_device([&](yoke::shard& s) {
      s.use(mine[s.device()]);
      s.use(cuda::stream_ref(second[s.device()]));
      launch(mine[s.device()], g.on(s).data(), g.on(s).data(), 5000);
    });
  }
  CHECK(g.to_host(1) == std::vector(5000, 48));
}

TEST_CASE("an error that a body has dealt with is not blamed on a launch") {
  if (!on_rig("t4")) return;
  yoke::device_pool pool(options(1));
  for (const bool clears : {false, true}) {
    const std::string message = message_of<yoke::device_error>([&] {
      pool.run({1}, [&](yoke::shard&) {
        void* block = nullptr;
        CHECK(cudaMalloc(&block, 999 * gib) == cudaErrorMemoryAllocation);
        if (clears) static_cast<void>(cudaGetLastError());
      });
    });
    CHECK_HAS(message,
              clears ? "nothing was thrown" : "should then clear the error with cudaGetLastError");
  }
}

TEST_CASE("a MIG instance is named as nvidia-smi prints it") {
  if (!on_rig("t4 h100")) return;
  const std::string uuid = yoke::list_devices().at(1).uuid;
  for (const std::string& name : {"MIG-" + uuid.substr(4), " mig-" + uuid + "/1/0 "})
    CHECK(yoke::device_pool({.devices = name}).devices().at(0).uuid == uuid);
}

} // namespace test::guest_streams
