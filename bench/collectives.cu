// all_reduce beside a ring.
#include "harness.hpp"
#include "ring.hpp"

#include <cmath>

namespace bench {

/// From the call until the host knows that it has ended, in a pool that is awake.
double time_all_reduce(stopwatch& time, yoke::pool_base& pool, std::size_t bytes,
                       double* calls = nullptr) {
  yoke::replicated<float> g(pool, bytes / sizeof(float), yoke::no_init);
  const auto call = [&] {
    const double before = on_rig() ? vrig_count(-1, "api_calls") : 0;
    yoke::all_reduce(pool, g, std::plus{});
    if (on_rig() && calls != nullptr) *calls = vrig_count(-1, "api_calls") - before;
    pool.wait();
  };
  for (int warm = bytes <= 1 << 20 ? 10 : 1; warm > 0; --warm)
    call();
  return time.median(on_rig() ? 1 : 9, call, [&] { pool.each_device([](yoke::shard&) {}); });
}

/// On hardware, NCCL's time. On the rig, that of a ring which needs one launch in all, and whose
/// 2 (n - 1) steps each take 4 microseconds and their bytes at the slowest link's rate.
class ring_time {
public:
  ring_time(stopwatch& time, std::size_t most_bytes)
      : time_(time), hand_(time, most_bytes / sizeof(float)) {
    if (!on_rig()) return;
    const double small = measure(1 << 10), large = measure(1 << 20);
    per_byte_ = (large - small) / ((1 << 20) - (1 << 10));
    const double other_launches = 3e-6 * static_cast<double>(hand_.cards.size() - 1);
    const double other_waits = 1.5e-6 * static_cast<double>(hand_.cards.size() - 1);
    fixed_ = small - per_byte_ * (1 << 10) - other_launches - other_waits;
  }

  double operator()(std::size_t bytes) {
    return on_rig() ? fixed_ + per_byte_ * static_cast<double>(bytes) : measure(bytes);
  }

private:
  stopwatch& time_;
  by_hand hand_;
  ring nccl_{hand_};
  double fixed_ = 0, per_byte_ = 0;

  double measure(std::size_t bytes) {
    return time_.median(5, [&] {
      nccl_.all_reduce(bytes / sizeof(float));
      hand_.wait();
    });
  }
};

/// Sizes from 1 KiB to 256 MiB, in steps of a factor of the root of two up to 16 MiB.
SCENARIO(collective, over_ring) {
  constexpr std::size_t largest = std::size_t{256} << 20, large = std::size_t{16} << 20;
  ring_time ideal(time, on_rig() ? 1 << 20 : largest);
  yoke::device_pool pool;
  double worst = 0, worst_large = 0, steepest = 0, previous = 1e9;
  for (int step = 20; step <= 56; step += step < 48 ? 1 : 4) {
    const auto bytes = static_cast<std::size_t>(std::exp2(step / 2.0)) / 1024 * 1024;
    const double seconds = time_all_reduce(time, pool, bytes), ratio = seconds / ideal(bytes);
    if (step % 4 == 0) figures["at_" + size_text(bytes)] = ratio;
    if (ratio > worst) figures["worst_at_kib"] = static_cast<double>(bytes) / 1024;
    worst = std::max(worst, ratio);
    if (bytes >= large) worst_large = std::max(worst_large, ratio);
    if (bytes <= large) steepest = std::max(steepest, seconds / std::exchange(previous, seconds));
  }
  figures["worst"] = worst;
  figures["worst_from_16M"] = worst_large;
  figures["steepest_step"] = steepest;
  double calls = 0;
  figures["257K_over_256K"] =
      time_all_reduce(time, pool, 257 << 10) / time_all_reduce(time, pool, 256 << 10);
  time_all_reduce(time, pool, 1 << 20, &calls);
  figures["calls_at_1M"] = calls;
}

/// Four cards, of which two share an uplink. That link must carry a buffer one and a half times
/// each way, as in a ring, or twice if they are not peers.
SCENARIO(uplink, over_best_plan) {
  yoke::device_pool pool;
  const bool is_direct = pool.links().at(0).way == yoke::route::direct;
  for (const std::size_t bytes : {16 << 20, 256 << 20})
    figures["at_" + size_text(bytes)] =
        time_all_reduce(time, pool, bytes) /
        ((is_direct ? 1.5 : 2) * static_cast<double>(bytes) / pool.devices()[0].link_bandwidth);
}

} // namespace bench
