// A user's own streams, buffers, pinned memory and managed memory.
#include "support.hpp"

#include <array>

namespace test::hardware {

/// Writes `value` only after a long chain of arithmetic, so that work which is not ordered after
/// this one sees the old contents.
struct slow_fill {
  int* data;
  int value;
  std::size_t rounds;

  __host__ __device__ void operator()(std::size_t i) const {
    float x = 1;
    for (std::size_t round = 0; round < rounds; ++round)
      x = x * 0.5F + 1;
    data[i] = x > 0 ? value : 0;
  }
};

__global__ void fill_slowly(slow_fill fill, std::size_t n) {
  if (threadIdx.x < n) fill(threadIdx.x);
}

/// A buffer and a non-blocking stream on each device of a pool, made without yoke.
class user_resources {
public:
  std::vector<cuda::std::span<int>> buffers;
  std::vector<cudaStream_t> streams;

  user_resources(yoke::pool_base& pool, std::size_t n) : pool_(pool), devices_(pool.devices()) {
    for (std::size_t d = 0; d < pool.size(); ++d) {
      int* data = nullptr;
      select(d);
      REQUIRE_CUDA(cudaMalloc(&data, n * sizeof(int)));
      REQUIRE_CUDA(cudaStreamCreateWithFlags(&streams.emplace_back(), cudaStreamNonBlocking));
      buffers.emplace_back(data, n);
    }
  }
  user_resources(const user_resources&) = delete;
  user_resources& operator=(const user_resources&) = delete;
  ~user_resources() {
    CHECK_NOTHROW(pool_.wait());
    for (std::size_t d = 0; d < buffers.size(); ++d) {
      cudaSetDevice(devices_[d].ordinal);
      cudaStreamDestroy(streams[d]);
      cudaFree(buffers[d].data());
    }
  }

  void select(std::size_t d) const { REQUIRE_CUDA(cudaSetDevice(devices_[d].ordinal)); }

  void write(std::size_t d, const std::vector<int>& values) const {
    copy(d, buffers[d].data(), values.data());
  }

  [[nodiscard]] std::vector<int> read(std::size_t d) const {
    std::vector<int> values(buffers[d].size());
    copy(d, values.data(), buffers[d].data());
    return values;
  }

private:
  yoke::pool_base& pool_;
  std::vector<yoke::device_info> devices_;

  /// Copies a whole buffer in the user's stream, and waits for that stream alone.
  void copy(std::size_t d, int* to, const int* from) const {
    select(d);
    REQUIRE_CUDA(cudaMemcpyAsync(to, from, buffers[d].size_bytes(), cudaMemcpyDefault, streams[d]));
    REQUIRE_CUDA(cudaStreamSynchronize(streams[d]));
  }
};

constexpr std::array gpu_lists{"0", "0,0", "all"};

// Loading a kernel can synchronise the device, so the tests of order take several rounds.
TEST_CASE("order_after makes the pool wait for a user's stream") {
  for (const std::string devices : gpu_lists) {
    CAPTURE(devices);
    yoke::device_pool pool({.devices = devices});
    const user_resources mine(pool, 256);
    const yoke::sharded_view<int> x(pool, mine.buffers);
    for (int round = 1; round <= 3; ++round) {
      for (std::size_t d = 0; d < pool.size(); ++d) {
        mine.select(d);
        const slow_fill fill{mine.buffers[d].data(), round, sized(20'000'000, 10)};
        fill_slowly<<<1, 256, 0, mine.streams[d]>>>(fill, 256);
        REQUIRE_CUDA(cudaGetLastError());
        pool.order_after(d, mine.streams[d]);
      }
      CHECK(yoke::reduce(pool, x) == round * static_cast<int>(x.size()));
    }
  }
}

void fill_slowly_in_pool(yoke::pool_base& pool, const user_resources& mine, int value) {
  pool.each_device([&](yoke::shard& s) {
    const cuda::std::span<int> buffer = mine.buffers[s.device()];
    s.for_each(buffer.size(), slow_fill{buffer.data(), value, sized(20'000'000, 10)});
  });
}

TEST_CASE("order_before makes a user's stream wait for the pool") {
  for (const std::string devices : gpu_lists) {
    CAPTURE(devices);
    yoke::device_pool pool({.devices = devices});
    const user_resources mine(pool, 256);
    for (int round = 1; round <= 3; ++round) {
      fill_slowly_in_pool(pool, mine, round);
      for (std::size_t d = 0; d < pool.size(); ++d) {
        pool.order_before(d, mine.streams[d]);
        CHECK(mine.read(d) == std::vector(256, round));
      }
    }
  }
}

TEST_CASE("views work in place on a user's buffers") {
  for (const std::string devices : gpu_lists) {
    CAPTURE(devices);
    yoke::device_pool pool({.devices = devices});
    const user_resources mine(pool, sized(3'000'001, 1001));
    dice random(8);
    std::vector<std::vector<int>> copies;
    std::vector<cuda::std::span<int>> tails; // These start at addresses that are not aligned to 16.
    for (std::size_t d = 0; d < pool.size(); ++d) {
      std::vector<int>& values = copies.emplace_back(random.values(mine.buffers[d].size()));
      mine.write(d, values);
      tails.push_back(mine.buffers[d].subspan(1));
      std::transform(values.begin() + 1, values.end(), values.begin() + 1, twice{});
    }
    const yoke::sharded_view<int> x(pool, tails);
    yoke::transform(pool, x, x, twice{});
    yoke::all_reduce(pool, yoke::replicated_view<int>(pool, mine.buffers), std::plus{});
    pool.wait();
    for (std::size_t d = 0; d < pool.size(); ++d)
      CHECK(std::ranges::equal(mine.read(d), combined(copies, std::plus{})));
  }
}

/// Streams `range` through pools whose budgets it exceeds, and changes it on the host in between.
void check_streaming(std::span<int> range) {
  for (const std::string devices : {"0", "0,0", "0,cpu"}) {
    CAPTURE(devices);
    yoke::device_pool pool({.devices = devices, .memory_limit = sized(16 * mib, 64 * kib)});
    const std::vector<int> values = dice(9).values(range.size());
    std::ranges::copy(values, range.begin());
    yoke::transform(pool, range, range, twice{});
    CHECK(std::ranges::equal(values, range, {}, twice{}));
    CHECK(yoke::reduce(pool, range) == 2 * sum_of(values));
  }
}

TEST_CASE("pageable memory is streamed") {
  std::vector<int> values(sized(20'000'003, 20'003));
  check_streaming(values);
}

TEST_CASE("pinned memory is streamed") {
  const std::size_t n = sized(20'000'003, 20'003);
  int* data = nullptr;
  REQUIRE_CUDA(cudaHostAlloc(&data, n * sizeof(int), cudaHostAllocPortable));
  check_streaming({data, n});
  REQUIRE_CUDA(cudaFreeHost(data));
}

TEST_CASE("managed memory is streamed, and can be viewed") {
  int is_supported = 0;
  REQUIRE_CUDA(cudaDeviceGetAttribute(&is_supported, cudaDevAttrManagedMemory, 0));
  if (is_supported == 0) return skip("GPU 0 has no managed memory");
  const std::size_t n = sized(20'000'003, 20'003);
  int* data = nullptr;
  REQUIRE_CUDA(cudaSetDevice(0));
  REQUIRE_CUDA(cudaMallocManaged(&data, n * sizeof(int)));
  check_streaming({data, n});

  yoke::device_pool pool({.devices = "0"});
  std::fill_n(data, n, 3);
  const yoke::sharded_view<int> x(pool, {{data, n}});
  yoke::transform(pool, x, x, twice{});
  pool.wait();
  CHECK(static_cast<std::size_t>(std::count(data, data + n, 6)) == n);
  REQUIRE_CUDA(cudaFree(data));
}

} // namespace test::hardware
