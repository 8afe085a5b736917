// What the algorithms share whose result is shorter than their input.
#pragma once

#include <yoke/algorithm/detail/reduce_chunk.hpp>

#if YOKE_GPU_KERNELS
#include <cub/device/device_select.cuh>
#endif

#include <memory>
#include <numeric>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// A host range as a new vector, split like `partner` if that is sharded. Others stay as they are.
template <class R, class Partner>
decltype(auto) made_resident(pool_base& pool, const R& range,
                             [[maybe_unused]] const Partner& partner) {
  if constexpr (!host_range<const R>) {
    return range;
  } else if constexpr (sharded_range<const Partner>) {
    return sharded_vector<value_t<const R>>(pool, range, partner.partition());
  } else {
    return sharded_vector<value_t<const R>>(pool, range);
  }
}

/// Room for a result whose length is not known until it has been written.
template <class T>
class growing_result {
public:
  growing_result(pool_base& pool, const partition& most, std::string_view what)
      : room_(std::make_unique<storage>(access::inside(pool), most, sizeof(T), what)) {}

  [[nodiscard]] T* on(std::size_t device) const { return reinterpret_cast<T*>(room_->at(device)); }

  /// It keeps its room, unless so little is used that a copy costs next to nothing.
  sharded_vector<T> finish(const std::vector<std::size_t>& counts) {
    runtime& pool = *room_->owner;
    const partition used(counts);
    if (used.total() <= room_->partition.total() / 64 &&
        has_memory(pool, bytes_by_device(used, sizeof(T)))) {
      auto exact = std::make_unique<storage>(room_->owner, used, sizeof(T), "the result");
      pool.on_devices(
          "shrink", used,
          [&](shard& s) {
            access::device_of(s).main.copy(exact->at(s.device()), on(s.device()),
                                           counts[s.device()] * sizeof(T));
          },
          false);
      room_ = std::move(exact);
    }
    room_->partition = used;
    return access::make<sharded_vector<T>>(std::move(room_));
  }

private:
  std::unique_ptr<storage> room_;
};

#if YOKE_HAS_CPU
/// Copies the in[i] for which keep(i), in parallel and with no memory in proportion to n.
template <class T, class In, class Keep>
std::size_t select_on_cpu(In in, std::size_t n, Keep keep, T* out) {
  const std::size_t block = ceil_div(n, 256);
  std::vector<std::size_t> starts(ceil_div(n, block) + 1);
  const auto each_kept = [=](std::size_t b, auto act) {
    for (std::size_t i = b * block; i < std::min(n, (b + 1) * block); ++i)
      if (keep(i)) act(i);
  };
  cpu_for(starts.size() - 1, [&](std::size_t b) {
    std::size_t count = 0;
    each_kept(b, [&](std::size_t) { ++count; });
    starts[b + 1] = count;
  });
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  cpu_for(starts.size() - 1, [&](std::size_t b) {
    T* next = out + starts[b];
    each_kept(b, [&](std::size_t i) { *next++ = in[static_cast<std::ptrdiff_t>(i)]; });
  });
  return starts.back();
}
#endif

#if YOKE_GPU_KERNELS
/// Runs a CUB selection over `n` items, in parts that are safe for it. `select(storage, bytes,
/// first, items, out, kept)` is one part. Returns the number that it kept, and so waits.
template <class T, class Select>
std::size_t select_on_gpu(chunk& c, T* out, Select select, std::size_t most = max_chunk_items) {
  std::size_t* const kept = c.s.scratch<std::size_t>(1).data();
  std::size_t total = 0;
  for (std::size_t first = 0; first < c.size; first += most) {
    cub_call(c.s, [&](void* storage, std::size_t& bytes) {
      return select(storage, bytes, wide_count(first), wide_count(std::min(most, c.size - first)),
                    out + total, kept);
    });
    std::size_t count = 0;
    fetch(c.d, &count, kept);
    c.d.link.flush();
    total += count;
  }
  return total;
}
#endif

/// Whether element i starts a run. `before` is the element ahead of the shard, if it has one.
template <class T, class Equal>
struct starts_run {
  const T* in;
  seed<T> before;
  Equal equal;
  __host__ __device__ bool operator()(std::size_t i) const {
    if (i > 0) return !equal(in[i - 1], in[i]);
    return !before.is_present || !equal(before.value, in[0]);
  }
};

/// Copies the first element of each run in a chunk, and returns their number.
template <class T, class Equal>
std::size_t select_run_starts(chunk& c, starts_run<T, Equal> starts, T* out) {
#if YOKE_GPU_KERNELS
  if (c.d.is_gpu())
    return select_on_gpu(c, out,
                         [&](void* storage, std::size_t& bytes, std::int64_t first, std::int64_t n,
                             T* to, std::size_t* kept) {
                           return cub::DeviceSelect::Flagged(storage, bytes, starts.in + first,
                                                             tabulated(starts) + first, to, kept, n,
                                                             c.s.stream());
                         });
#endif
#if YOKE_HAS_CPU
  return select_on_cpu(starts.in, c.size, starts, out);
#else
  return 0;
#endif
}

} // namespace YOKE_ABI
} // namespace yoke::detail
