#pragma once

#include <yoke/detail/cuda/reduce.hpp>
#include <yoke/detail/cuda/select.hpp>
#include <yoke/detail/range/runs.hpp>

#if YOKE_GPU_KERNELS
#include <thrust/iterator/discard_iterator.h>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Stands for a key, since CUB compares keys only by `==`. It holds the key's position, and in the
/// lowest bit whether a run starts there. Two neighbours are equal unless the later starts a run.
struct run_marker {
  std::uint32_t bits;
  __host__ __device__ friend bool operator==(run_marker a, run_marker b) {
    return a.bits == b.bits || ((a.bits > b.bits ? a.bits : b.bits) & 1) == 0;
  }
};

template <class Starts>
struct marker_at {
  Starts starts;
  __host__ __device__ run_marker operator()(std::size_t i) const {
    return {static_cast<std::uint32_t>(i) << 1 | (item(starts, i) ? 1U : 0U)};
  }
};

/// It calls CUB, because Thrust's own reduce_by_key finds too many runs if a key is NaN. The values
/// and the operator's results are of type Sum.
template <class Sum, class Keys, class Values, class Equal, class Op, class RunKeys, class Sums>
void reduce_runs(on_gpu on, std::size_t n, Keys keys, Values values, [[maybe_unused]] Equal equal,
                 Op op, RunKeys run_keys, Sums sums, std::size_t* runs) {
  using K = iter_value<Keys>;
  const auto reduce = [&](auto from, auto to) {
    cub_call(on, [&](void* storage, std::size_t& bytes) {
      return cub::DeviceReduce::ReduceByKey(storage, bytes, from, to, values, sums, runs, op,
                                            chunk_count(n), on.s.stream());
    });
  };
  if constexpr (std::is_integral_v<K> && is_standard<Equal, ::cuda::std::equal_to, K>) {
    reduce(keys, run_keys);
  } else { // CUB would also give a run's last key, and keys that count as equal can differ.
    auto starts = run_starts(keys, {}, returning<bool>(equal));
    reduce(tabulated<run_marker>(marker_at<decltype(starts)>{starts}),
           thrust::make_discard_iterator());
    select_flagged(on, n, keys, starts, run_keys, runs);
  }
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
