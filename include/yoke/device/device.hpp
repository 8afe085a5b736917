#pragma once

#include <yoke/device/driver.hpp>
#include <yoke/device/host_link.hpp>
#include <yoke/device/memory.hpp>
#include <yoke/device/stream.hpp>
#include <yoke/plan/compilation.hpp>
#include <yoke/plan/device_info.hpp>

#include <algorithm>
#include <memory>
#include <span>
#include <utility>

namespace yoke::detail::inline YOKE_ABI {

/// One member of a pool. Kernels run in `main`; `in` and `out` carry transfers beside them, and
/// are joined into `main` before the call that used them returns.
class device {
public:
  const std::size_t index;
  device_info info;
  driver& api;
  event_cache events;
  stream main{events}, in{events}, out{events};
  mark bridge = main.here(); ///< Its event orders `main` with users' streams.
  memory mem;
  host_link link;
  std::size_t probe_bytes = 0; ///< A transfer of this size takes several latencies.
  double probe_seconds = 0;    ///< And this long from the host.

  device(std::size_t position, const device_info& description, driver& calls, health& state,
         std::span<std::byte> pinned, std::size_t copy_helpers);

  [[nodiscard]] bool is_gpu() const noexcept { return info.kind == device_kind::gpu; }
  [[nodiscard]] bool is_idle() const noexcept {
    return main.is_idle() && in.is_idle() && out.is_idle();
  }

  /// False if even the largest probe took little more than the latency.
  [[nodiscard]] bool is_link_measured() const { return probe_seconds >= 4 * info.latency; }

  /// The bytes that its link carries in one latency: the unit in which chunks are sized.
  [[nodiscard]] double bytes_per_latency() const { return info.link_bandwidth * info.latency; }

  /// What kind of host memory this is. Throws if it is device memory.
  [[nodiscard]] memory_kind host_kind(const void* data, std::size_t bytes) const;

  /// The least time that `operation` took in `s`. Events time it, so that a host which is slow to
  /// wake does not make a link look slow for good.
  template <class Operation>
  static double best_time(stream& s, int tries, Operation operation) {
    double best = 1e9;
    for (int i = 0; i < tries; ++i) {
      const mark start = s.time();
      operation();
      const mark stop = s.time();
      stop.wait();
      best = std::min(best, stop.seconds_after(start));
    }
    return best;
  }

  /// Measures latency, then link speed by transfers that grow until latency no longer dominates.
  void measure();

  /// Bytes a second, from a transfer that `best_time` timed.
  [[nodiscard]] double rate_of(std::size_t bytes, double seconds) const {
    return static_cast<double>(bytes) /
           std::max(seconds - one_byte_seconds_, one_byte_seconds_ / 2);
  }

private:
  double one_byte_seconds_ = 0; // By `best_time`, so without the host's part of the latency.
};

} // namespace yoke::detail::inline YOKE_ABI

#if YOKE_DEFINITIONS

namespace yoke::detail::inline YOKE_ABI {

YOKE_INLINE device::device(std::size_t position, const device_info& description, driver& calls,
                           health& state, std::span<std::byte> pinned, std::size_t copy_helpers)
    : index(position), info(description), api(calls), events(calls, state),
      mem(calls, main, device_text(position, description), description.available_memory),
      link(pinned, copy_helpers) {}

YOKE_INLINE memory_kind device::host_kind(const void* data, std::size_t bytes) const {
  if (bytes == 0) return memory_kind::pageable;
  const location first = api.locate(data);
  if (first.kind == memory_kind::device)
    throw invalid_argument(text({"a host range points into the memory of GPU ", first.ordinal,
                                 ". Pass your own device buffers as a yoke::sharded_view."}));
  if (first.kind == memory_kind::pageable) return first.kind;
  return api.locate(static_cast<const std::byte*>(data) + bytes - 1).kind;
}

YOKE_INLINE void device::measure() {
  std::size_t slack = 0;
  const std::size_t largest = std::min({mem.staging_bytes(), link.slot_bytes()});
  if (!is_gpu()) {
    info.latency = 2e-6 * (1 + info.threads); // About what waking its threads takes.
    return;
  }
  if (largest == 0) return;
  buffer target = mem.scratch(largest, slack);
  const std::byte* const source = link.outgoing(in).data;
  const auto upload = [&] { in.copy(target.get(), source, probe_bytes); };
  probe_bytes = 1;
  one_byte_seconds_ = std::max(best_time(in, 3, upload), 1e-6); // Events resolve half of that.
  info.latency = 8 * one_byte_seconds_; // A longer round trip is the host's load of the moment.
  for (int i = 0; i < 3; ++i) {
    const clock::time_point start = clock::now();
    upload();
    in.synchronize();
    info.latency = std::min(info.latency, seconds_since(start));
  }
  for (probe_bytes = 16; probe_bytes < largest && !is_link_measured();) {
    probe_bytes = std::min(4 * probe_bytes, largest);
    probe_seconds = best_time(in, 1, upload);
    if (is_link_measured() || probe_bytes == largest) // It may have been noise.
      probe_seconds = std::min(probe_seconds, best_time(in, 2, upload));
  }
  info.link_bandwidth = rate_of(probe_bytes, probe_seconds);
  target.reset();
  mem.trim();
}

} // namespace yoke::detail::inline YOKE_ABI
#endif
