// Lets a cluster divide a machine's GPUs between its ranks before any of them has made a context.
#pragma once

#include <yoke/detail/transfer/pool_reducer.hpp>
#include <yoke/device/options.hpp>
#include <yoke/plan/any_policy.hpp>

#include <atomic>
#include <memory>
#include <mutex>
#include <utility>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// What a pool keeps until its first use, if it did not start its devices when it was made.
struct deferred_start {
  /// Says whether a default pool should wait to start. Including <yoke/mpi.hpp> sets it.
  YOKE_PER_PROCESS static inline constinit std::atomic<bool (*)()> is_wanted{nullptr};

  pool_options options;
  std::shared_ptr<any_policy> policy;
  pool_reducer reducer;
  std::mutex mutex; ///< The first use may come from several threads at once.
};

} // namespace YOKE_ABI
} // namespace yoke::detail
