#pragma once

#include <yoke/plan/workload.hpp>
#include <yoke/pool/shard.hpp>

#include <functional>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// One call, as the pool runs it.
struct job {
  workload work{};
  std::function<void(shard&)> body{};
  std::function<void(device&)> finish{};      ///< After the last piece of each device that had any.
  const yoke::partition* partition = nullptr; ///< The split, if it is not the policy's to choose.
  std::size_t first = 0;                      ///< The number of the first item.
  bool is_resident = false;                   ///< `partition` is where data lies.
  bool may_deal = false; ///< The body does not mind pieces, so they can calibrate.
  bool is_timed = true;
  bool teaches = true;
  bool waits = false;            ///< Its stream work has ended when the call returns.
  bool reports_progress = false; ///< The body calls `execution::advance` itself.
};

} // namespace YOKE_ABI
} // namespace yoke::detail
