// The figures that need only one GPU: one device beside bare CUB, and a GPU with the CPU added.
// The times mean something only on hardware, where tests/hardware reports them.
#include "harness.hpp"

namespace bench {

struct plus_one {
  __host__ __device__ float operator()(float v) const { return v + 1; }
};

/// On the rig the cost is counted in instructions, and on hardware in time.
SCENARIO(one_device, over_cub) {
  const std::size_t n = on_rig() ? 1 << 20 : 1 << 28;
  yoke::device_pool pool({.devices = "0"});
  yoke::sharded_vector<float> x(pool, n), y(pool, n), tiny(pool, 1);
  card c(0, n);
  const auto pinned = std::shared_ptr<float>(
      [&] {
        float* data = nullptr;
        check(cudaMallocHost(&data, n * sizeof(float)));
        return data;
      }(),
      cudaFreeHost);
  const auto cost = [&](const std::function<void()>& call) {
    call();
    if (!on_rig()) return time.median(21, call);
    const double before = vrig_count(0, "instructions");
    time(call);
    return vrig_count(0, "instructions") - before;
  };
  const auto bare_sum = [&](std::size_t items) {
    sum_by_hand(c, items);
    check(cudaMemcpyAsync(pinned.get(), c.result, sizeof(float), cudaMemcpyDefault, c.stream));
    check(cudaStreamSynchronize(c.stream));
  };
  figures["reduce"] =
      cost([&] { benchmark::DoNotOptimize(yoke::reduce(pool, x)); }) / cost([&] { bare_sum(n); });
  figures["transform"] = cost([&] {
                           yoke::transform(pool, x, y, plus_one{});
                           pool.wait();
                         }) /
                         cost([&] {
                           check(cub::DeviceTransform::Transform(c.in, c.out, static_cast<int>(n),
                                                                 plus_one{}, c.stream));
                           check(cudaStreamSynchronize(c.stream));
                         });
  if (on_rig()) return; // The rest depends on the host's true speed.

  figures["added_microseconds"] = 1e6 * (time.median(1001, [&] {
                                    benchmark::DoNotOptimize(yoke::reduce(pool, tiny));
                                  }) - time.median(1001, [&] { bare_sum(1); }));
  const std::vector<float> pageable(n);
  figures["streaming_of_pinned"] =
      cost([&] { check(cudaMemcpy(c.in, pinned.get(), n * sizeof(float), cudaMemcpyDefault)); }) /
      cost([&] { benchmark::DoNotOptimize(yoke::reduce(pool, pageable)); });
}

/// Finds whether adding the CPU to a GPU ever makes a job slower.
SCENARIO(mixed, cpu_beside_gpu) {
  yoke::device_pool<> alone({.devices = "0"}), both({.devices = "0,cpu"});
  double worst = 0;
  for (std::size_t n = 1; n <= (on_rig() ? 1U << 12 : 1U << 28); n *= 16) {
    const auto warm_time = [&](yoke::pool_base& pool) {
      return time.median(21, [&] {
        benchmark::DoNotOptimize(
            yoke::transform_reduce(pool, yoke::indices(n), arithmetic{}, 0.0F, std::plus{}));
      });
    };
    worst = std::max(worst, warm_time(both) / warm_time(alone));
  }
  figures["worst_ratio"] = worst;
}

} // namespace bench
