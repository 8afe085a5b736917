// Whether adding the CPU to a GPU ever makes things slower. Only hardware can tell.
#include "harness.hpp"

namespace bench {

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
