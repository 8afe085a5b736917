#pragma once

#include <yoke/detail/cluster/communicator.hpp>
#include <yoke/detail/cluster/packet.hpp>
#include <yoke/detail/plan/function_ref.hpp>
#include <yoke/plan/error.hpp>

#include <algorithm>
#include <array>
#include <cstdint>
#include <exception>
#include <string>
#include <vector>

namespace yoke::detail {

/// An exception in a form that can cross to other ranks.
struct failure {
  enum class type : std::uint8_t { other, argument, capacity, no_device, device, cancel };

  type kind = type::other;
  std::string message;
  std::size_t needed = 0;
  std::vector<std::size_t> available;
  int ordinal = -1, code = 0;

  failure() = default;
  explicit failure(const std::exception_ptr& thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const std::exception& e) {
      message = e.what();
      if (message.starts_with("yoke: ")) message.erase(0, 6);
      if (dynamic_cast<const invalid_argument*>(&e) != nullptr) kind = type::argument;
      if (dynamic_cast<const no_device_error*>(&e) != nullptr) kind = type::no_device;
      if (dynamic_cast<const cancelled*>(&e) != nullptr) kind = type::cancel;
      if (const auto* full = dynamic_cast<const capacity_error*>(&e))
        std::tie(kind, needed, available) =
            std::tuple(type::capacity, full->needed(), full->available());
      if (const auto* broken = dynamic_cast<const device_error*>(&e))
        std::tie(kind, ordinal, code) = std::tuple(type::device, broken->ordinal(), broken->code());
    } catch (...) {
      message = "an exception that is no std::exception was thrown.";
    }
  }

  template <class IO>
  IO pass_through(IO io) {
    io(kind, message, needed, available, ordinal, code);
    return io;
  }

  [[noreturn]] void raise(std::size_t rank) const {
    const std::string what = text({"on rank ", rank, ": ", message});
    switch (kind) {
    case type::argument: throw invalid_argument(what);
    case type::capacity: throw capacity_error(what, needed, available);
    case type::no_device: throw no_device_error(what);
    case type::device: throw device_error(what, ordinal, code);
    case type::cancel: throw cancelled(what);
    default: throw error(what);
    }
  }
};

/// Keeps the ranks of a cluster in step. Every call starts with the same small exchange. So if a
/// rank fails, makes a different call or leaves, the others get an error instead of hanging.
class rank_consensus {
public:
  communicator world;

  explicit rank_consensus(MPI_Comm comm) : world(checked(comm), 0) {
    // MPI_Finalize deletes this attribute first, so a rank that ends early still tells the others.
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_finalize, &key_, nullptr);
    MPI_Comm_set_attr(MPI_COMM_SELF, key_, this);
  }
  rank_consensus(const rank_consensus&) = delete;
  rank_consensus& operator=(const rank_consensus&) = delete;
  ~rank_consensus() {
    if (!is_mpi_running()) return;
    MPI_Comm_delete_attr(MPI_COMM_SELF, key_);
    MPI_Comm_free_keyval(&key_);
  }

  /// Throws on every rank if any has `thrown`, or if they do not all give the same `call`.
  void agree(const std::string& call, const std::exception_ptr& thrown = nullptr) {
    if (!is_mpi_running()) throw invalid_argument("a cluster was used after MPI_Finalize.");
    const std::uint64_t hash = stable_hash(call);
    const auto [least, inverted_most, failed] =
        departed_ == nobody ? vote(hash, thrown != nullptr, false) : ballot{};
    if (departed_ != nobody)
      throw error(text({"rank ", departed_, " has left the cluster, perhaps by an exception, so ",
                        call, " cannot be done."}));
    if (failed != nobody) {
      failure first = failed == world.rank() ? failure(thrown) : failure();
      first.pass_through(unpacker{world.broadcast(first.pass_through(packer{}).bytes, failed)});
      first.raise(failed);
    }
    if (least == ~inverted_most) return;
    const std::vector<std::string> calls = world.gather(call);
    const auto odd =
        std::ranges::find_if(calls, [&](const std::string& c) { return c != calls[0]; });
    throw invalid_argument(
        text({"the ranks disagree: rank 0 asked for ", calls[0], ", and rank ", odd - calls.begin(),
              " for ", *odd,
              ". Every rank must make the same calls, with the same workloads and policy."}));
  }

  /// Runs this rank's part of a call, and then agrees on its outcome.
  void together(const std::string& call, function_ref<void()> part) { agree(call, attempt(part)); }

  static std::exception_ptr attempt(function_ref<void()> part) noexcept {
    try {
      part();
      return nullptr;
    } catch (...) {
      return std::current_exception();
    }
  }

private:
  using ballot = std::array<std::uint64_t, 3>;
  static constexpr std::uint64_t nobody = INT64_MAX;

  int key_ = MPI_KEYVAL_INVALID;
  std::uint64_t departed_ = nobody;

  static MPI_Comm checked(MPI_Comm comm) {
    if (!is_mpi_running())
      throw invalid_argument(
          "a cluster needs MPI. Call MPI_Init_thread first, with MPI_THREAD_FUNNELED or more.");
    if (comm == MPI_COMM_NULL) throw invalid_argument("a cluster cannot be made on MPI_COMM_NULL.");
    return comm;
  }

  ballot vote(std::uint64_t hash, bool has_failed, bool leaves) {
    std::array<std::uint64_t, 4> votes{hash, ~hash, has_failed ? world.rank() : nobody,
                                       leaves ? world.rank() : nobody};
    MPI_Allreduce(MPI_IN_PLACE, votes.data(), votes.size(), MPI_INT64_T, MPI_MIN, world.get());
    departed_ = votes[3];
    return {votes[0], votes[1], votes[2]};
  }

  static int on_finalize(MPI_Comm /*self*/, int /*key*/, void* value, void* /*extra*/) {
    auto* const self = static_cast<rank_consensus*>(value);
    if (self->departed_ == nobody) self->vote(0, false, true);
    return MPI_SUCCESS;
  }
};

} // namespace yoke::detail
