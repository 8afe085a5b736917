// all_reduce beside NCCL's ring.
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

} // namespace bench
