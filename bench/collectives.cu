// all_reduce beside NCCL's ring, and one device beside bare CUB.
#include "harness.hpp"

#include <yoke/nccl.hpp>

namespace bench {

double time_all_reduce(stopwatch& time, yoke::pool_base& pool, std::size_t n, int times) {
  static_cast<void>(pool.links());
  yoke::replicated<float> g(pool, n);
  const auto call = [&] {
    yoke::all_reduce(pool, g, std::plus{});
    pool.wait();
  };
  unpaced(call);
  return time.median(times, call);
}

yoke::pool_options staging_only() { return {.memory_limit = on_rig() ? std::size_t{16} << 20 : 0}; }

SCENARIO(collective, large_buffer) {
  const std::size_t n = on_rig() ? 1 << 15 : 1 << 26;
  yoke::device_pool pool(staging_only());
  const double ours = time_all_reduce(time, pool, n, 3);
  yoke::device_pool<yoke::equal_split, yoke::nccl_reducer> ring(staging_only());
  figures["over_ring"] = ours / time_all_reduce(time, ring, n, 3);
}

/// Over the time of gathering to the host, adding there and copying back.
SCENARIO(collective, small_buffer) {
  yoke::device_pool pool(staging_only());
  for (const std::size_t n : on_rig() ? std::vector<std::size_t>{4, 64, 1024}
                                      : std::vector<std::size_t>{4, 4096, 65536}) {
    const double ours = time_all_reduce(time, pool, n, n < 1000 ? 51 : 9);
    by_hand hand(time, n);
    float* rows = nullptr;
    check(cudaHostAlloc(&rows, hand.cards.size() * n * sizeof(float), cudaHostAllocPortable));
    std::vector<double> all(hand.cards.size(), 1.0);
    const double gathered = time.median(n < 1000 ? 51 : 9, [&] {
      hand.run(
          [&](card& c, std::size_t) {
            check(cudaMemcpyAsync(rows + c.ordinal * n, c.in, n * sizeof(float), cudaMemcpyDefault,
                                  c.stream));
          },
          n, all);
      for (std::size_t i = n; i < all.size() * n; ++i)
        rows[i % n] += rows[i];
      hand.run(
          [&](card& c, std::size_t) {
            check(cudaMemcpyAsync(c.in, rows, n * sizeof(float), cudaMemcpyDefault, c.stream));
          },
          n, all);
    });
    check(cudaFreeHost(rows));
    figures["at_" + std::to_string(n) + "_floats"] = ours / gathered;
  }
}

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
  if (on_rig()) vrig_set("unpaced");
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

} // namespace bench
