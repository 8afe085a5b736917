#pragma once

#include <yoke/detail/device/gpu_backend.hpp>
#include <yoke/detail/device/stream.hpp>
#include <yoke/plan/error.hpp>

#include <nccl.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace yoke::detail::inline YOKE_ABI {

/// One NCCL rank for each GPU of a pool, all driven by one of the pool's threads.
///
/// The communicators do not block, which is the only mode in which they can be aborted safely.
class nccl_group {
public:
  /// `start_limit` bounds each wait for NCCL's host side, which connects on first use as well.
  nccl_group(std::span<const int> ordinals, std::chrono::duration<double> start_limit)
      : comms_(ordinals.size()), allowed_(start_limit.count()) {
    for (const int ordinal : ordinals) {
      device_info gpu;
      gpu.name = "NCCL";
      gpu.ordinal = ordinal;
      gpus_.push_back(std::make_unique<gpu_backend>(gpu, health_));
    }
    ordinals_.assign(ordinals.begin(), ordinals.end());
    ncclUniqueId id;
    check(ncclGetUniqueId(&id), -1);
    call([&](std::size_t rank, ncclComm_t& comm) {
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = 0;
      return ncclCommInitRankConfig(&comm, static_cast<int>(comms_.size()), id,
                                    static_cast<int>(rank), &config);
    });
  }
  nccl_group(const nccl_group&) = delete;
  nccl_group& operator=(const nccl_group&) = delete;
  /// The pool's streams are idle by now, so aborting loses nothing. Unlike destroying, it cannot
  /// hang.
  ~nccl_group() { abort(); }

  [[nodiscard]] const std::vector<int>& ordinals() const { return ordinals_; }
  [[nodiscard]] backend& gpu(std::size_t rank) const { return *gpus_[rank]; }

  /// Calls `add(rank, communicator)` for every rank in one NCCL group, and returns once all of it
  /// is enqueued.
  template <class Add>
  void call(Add add) {
    check(ncclGroupStart(), -1);
    ncclResult_t result = ncclSuccess;
    int ordinal = -1;
    try {
      for (std::size_t rank = 0; rank < comms_.size() && is_fine(result); ++rank) {
        gpus_[rank]->select(); // NCCL restores the current device, which must be one of ours.
        ordinal = ordinals_[rank];
        result = add(rank, comms_[rank]);
      }
    } catch (...) {
      ncclGroupEnd();
      abort();
      throw;
    }
    const ncclResult_t ended = ncclGroupEnd();
    check(result, ordinal);
    check(ended, -1);
    await_enqueued();
  }

  void abort() noexcept {
    for (ncclComm_t& comm : comms_)
      if (comm != nullptr) ncclCommAbort(std::exchange(comm, nullptr));
  }

  static bool is_fine(ncclResult_t result) {
    return result == ncclSuccess || result == ncclInProgress;
  }

private:
  health health_;
  std::vector<std::unique_ptr<gpu_backend>> gpus_;
  std::vector<int> ordinals_;
  std::vector<ncclComm_t> comms_;
  double allowed_;

  [[noreturn]] void fail(const std::string& what, ncclResult_t result, int ordinal) {
    abort();
    const char* const hint =
        result == ncclSystemError
            ? " NCCL needs shared memory: in Docker, pass --shm-size=1g or --ipc=host."
            : "";
    throw device_error(
        text({"NCCL ", what, ordinal < 0 ? "" : text({" on GPU ", ordinal}), ".", hint,
              " NCCL_DEBUG=WARN shows more, and yoke::auto_reducer needs no NCCL."}),
        ordinal, result);
  }

  void check(ncclResult_t result, int ordinal) {
    if (!is_fine(result))
      fail(text({"reported \"", ncclGetErrorString(result), "\""}), result, ordinal);
  }

  void await_enqueued() {
    const clock::time_point start = clock::now();
    poll_until([&] {
      bool is_done = true;
      for (std::size_t rank = 0; rank < comms_.size(); ++rank) {
        ncclResult_t state = ncclSuccess;
        check(ncclCommGetAsyncError(comms_[rank], &state), ordinals_[rank]);
        check(state, ordinals_[rank]);
        is_done = is_done && state == ncclSuccess;
      }
      if (!is_done && seconds_since(start) > allowed_)
        fail("did not start or connect within its start limit of " + seconds_text(allowed_) +
                 ". Pass a longer one to yoke::nccl_reducer",
             ncclInProgress, -1);
      return is_done;
    });
  }
};

} // namespace yoke::detail::inline YOKE_ABI
