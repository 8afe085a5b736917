#pragma once

#include "harness.hpp"

#include <nccl.h>

#include <vector>

namespace bench {

/// NCCL between the cards. On the rig it is a model of its ring.
class ring {
public:
  explicit ring(by_hand& hand) : hand_(hand), ranks_(hand.cards.size()) {
    check_nccl(ncclCommInitAll(ranks_.data(), static_cast<int>(ranks_.size()), nullptr));
  }
  ring(const ring&) = delete;
  ring& operator=(const ring&) = delete;
  ~ring() {
    for (ncclComm_t rank : ranks_)
      ncclCommDestroy(rank);
  }

  /// Sums the first `floats` of the cards' inputs in place.
  void all_reduce(std::size_t floats) {
    check_nccl(ncclGroupStart());
    for (const card& c : hand_.cards)
      all_reduce(floats, c);
    check_nccl(ncclGroupEnd());
  }

  /// One card's part, for that card's thread.
  void all_reduce(std::size_t floats, const card& c) {
    check_nccl(ncclAllReduce(c.in, c.in, floats, ncclFloat, ncclSum, ranks_[c.ordinal], c.stream));
  }

private:
  by_hand& hand_;
  std::vector<ncclComm_t> ranks_;

  static void check_nccl(ncclResult_t code) {
    if (code != ncclSuccess) throw std::runtime_error(ncclGetErrorString(code));
  }
};

} // namespace bench
