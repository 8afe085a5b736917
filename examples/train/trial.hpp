// Finds the devices that train fastest. A small model is often fastest on one card.
#pragma once

#include "program.hpp"

#include <chrono>
#include <cstdlib>
#include <set>

/// Any other policy, and `--batch max`, are statements about the whole pool.
inline bool may_choose_devices(const flags& given, const task& job) {
  return !given.has("--devices") && std::getenv("YOKE_DEVICES") == nullptr &&
         given.word("--policy", "throughput") == "throughput" && job.batch > 0;
}

/// Trains a model that is thrown away, and returns the seconds that a warm step takes.
inline double time_step(yoke::pool_base& pool, const task& job) {
  constexpr int steps = 8;
  softmax model(pool, job.training.features, job.classes);
  std::chrono::duration<double> taken{};
  for (int round = 0; round < 2; ++round) { // The first loads the kernels and learns the split.
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < steps; ++i)
      model.step(pool, job.training, 0, job.batch, 1e-3F);
    pool.wait();
    taken = std::chrono::steady_clock::now() - start;
  }
  return taken.count() / steps;
}

/// Times the whole pool, the subset that its report names and its busiest card alone, and replaces
/// the pool with the fastest.
template <class Pool>
void keep_fastest_devices(Pool& pool, const flags& given, const task& job, std::ostream& out) {
  const std::size_t all = pool.size();
  if (all == 1) return;
  const double on_all = time_step(pool, job);
  const yoke::pool_report report = pool.report();
  const auto& shares = report.work.at(0).shares;
  const auto busiest = std::ranges::max_element(shares, {}, [](auto& s) { return s.items; });
  const int alone = report.devices[static_cast<std::size_t>(busiest - shares.begin())].ordinal;

  std::string best;
  double least = on_all;
  for (const std::string& devices : std::set{report.best_devices, std::to_string(alone)}) {
    Pool smaller = make_pool(given, devices);
    const double seconds = smaller.size() < all ? time_step(smaller, job) : least;
    if (seconds >= least) continue;
    least = seconds;
    best = devices;
  }
  if (best.empty()) {
    out << "Going on with all " << all << " devices, which were fastest in a trial.\n";
    return;
  }
  out << "Going on with --devices " << best << ", where a trial step took "
      << std::lround(1e6 * least) << " us. On all " << all << " devices it took "
      << std::lround(1e6 * on_all) << " us.\n";
  pool = make_pool(given, best);
}
