// A view runs no more instructions than the kernel that one would fuse by hand.
#include "../support/pools.hpp"
#include "../support/rig.hpp"

#include <cub/device/device_reduce.cuh>

namespace test::cost {

namespace views = yoke::views;

__device__ std::size_t thread_index() { return std::size_t{blockIdx.x} * blockDim.x + threadIdx.x; }

__global__ void saxpy(std::size_t n, float* y, const float* x) {
  if (const std::size_t i = thread_index(); i < n) y[i] += 2 * x[i];
}

__global__ void gather(std::size_t n, float* y, const int* index, const float* table) {
  if (const std::size_t i = thread_index(); i < n) y[i] = table[index[i]];
}

__global__ void scaled_steps(std::size_t n, float* y, const float* x, float scale) {
  if (const std::size_t i = thread_index(); i < n) y[i] = (x[i + 1] - x[i] * x[i]) * scale;
}

struct product_at {
  const float *x, *y;
  __device__ float operator()(int i) const { return x[i] * y[i]; }
};

TEST_CASE("a view costs no instructions and no memory") {
  if (!on_rig("rtx4090")) return;
  constexpr std::size_t n = 1 << 17;
  constexpr unsigned threads = 256, blocks = n / threads;
  yoke::device_pool pool(options(1));
  yoke::sharded_vector<float> x(pool, n), y(pool, n);
  const yoke::sharded_vector<int> index(pool, n);
  const yoke::replicated<float> table(pool, 16);

  const auto instructions = [&](const auto& call) {
    const double before = vrig_count(0, "instructions");
    call();
    pool.wait();
    return vrig_count(0, "instructions") - before;
  };
  const auto compare = [&](const std::string& name, double most, const auto& with_views,
                           const auto& by_hand) {
    pool.trim();
    const double allocated = vrig_count(0, "allocated");
    const double own = instructions(with_views);
    CHECK(vrig_count(0, "allocated") - allocated < n);
    const double ratio = own / instructions([&] { pool.run(x.partition(), by_hand); });
    MESSAGE(name, ": ", ratio);
    CHECK(ratio <= most);
  };

  const auto add_twice = [] __device__(float& a, float b) { a += 2 * b; };
  compare(
      "saxpy", 0.65, [&] { yoke::for_each(pool, views::zip(y, x), add_twice); },
      [&](yoke::shard& s) {
        saxpy<<<blocks, threads, 0, s.stream()>>>(n, y.on(s).data(), x.on(s).data());
      });

  const auto look_up = [] __device__(int i, cuda::std::span<const float> t) { return t.data()[i]; };
  compare(
      "gather", 0.65,
      [&] { yoke::transform(pool, views::zip(index, views::whole(table)), y, look_up); },
      [&](yoke::shard& s) {
        gather<<<blocks, threads, 0, s.stream()>>>(n, y.on(s).data(), index.on(s).data(),
                                                   table.on(s).data());
      });

  const auto squares = views::transform<float>(x, [] __device__(float v) { return v * v; });
  const auto step = [] __device__(float a, float b, float scale) { return (a - b) * scale; };
  const auto nested =
      views::zip(views::slice(x, 1, n - 1), views::slice(squares, 0, n - 1), views::repeat(0.5F));
  compare(
      "nested", 0.75, [&] { yoke::transform(pool, nested, views::slice(y, 0, n - 1), step); },
      [&](yoke::shard& s) {
        scaled_steps<<<blocks, threads, 0, s.stream()>>>(n - 1, y.on(s).data(), x.on(s).data(),
                                                         0.5F);
      });

  compare(
      "inner_product", 1.05, [&] { std::ignore = yoke::inner_product(pool, x, y, 0.0F); },
      [&](yoke::shard& s) {
        std::size_t bytes = 64 * kib;
        cub::DeviceReduce::TransformReduce(
            s.scratch<std::byte>(bytes).data(), bytes, thrust::counting_iterator<int>(0),
            s.scratch<float>(1).data(), int{n}, cuda::std::plus{},
            product_at{x.on(s).data(), y.on(s).data()}, 0.0F, s.stream());
      });
}

} // namespace test::cost
