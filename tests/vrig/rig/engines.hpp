// How operations share the SMs and the links.
#pragma once

#include "costs.hpp"
#include "rig.hpp"

namespace vrig {

/// The seconds for which an operation would keep the whole of an engine busy.
struct Demand {
  Engine* engine = nullptr;
  double seconds = 0;
};

struct Job {
  Demand sms;
  std::vector<Demand> links;
  double least_seconds = 0; ///< What it takes even on idle engines, if that is longer.
  int priority = 0;         ///< As CUDA's: lower goes first.
  double block_seconds = 0; ///< For a kernel that fills its card, the time of one block.
  Clock::duration latency = costs::operation; ///< What it takes beyond its work, if `simulated`.
};

/// Runs a job that is ready at that time, and returns its end.
///
/// On a `simulated` rig, kernels get the SMs by priority and then by age, each what the earlier
/// ones leave, and links are shared evenly. The call then blocks until the job ends. A `paced` rig
/// reserves the engines whole, and returns at once.
Time occupy(Lock&, Job, Time ready);

void sleep_until(Lock&, Time);

} // namespace vrig
