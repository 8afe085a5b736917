// Sorts and merges what is on one device.
#pragma once

#include <yoke/algorithm/detail/cpu_sort.hpp>
#include <yoke/algorithm/detail/cub_call.hpp>
#include <yoke/algorithm/detail/operators.hpp>
#include <yoke/detail/device/cccl.hpp>

#include <thrust/merge.h>
#if YOKE_GPU_KERNELS
#include <cub/device/device_merge_sort.cuh>
#include <cub/device/device_radix_sort.cuh>
#endif

#include <array>
#include <cstdint>
#include <type_traits>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// The order of a radix sort. For floating point it is `<` made total: NaNs go to the ends.
template <class K, bool Descending>
struct radix_order {
  __host__ __device__ static auto rank(K key) {
    if constexpr (is_floating<K>) {
      using format = float_format<K>;
      const auto all = format::bits_of(key);
      const auto magnitude =
          static_cast<std::conditional_t<sizeof(K) == 8, std::int64_t, std::int32_t>>(
              all & format::magnitude);
      return (all & format::sign) != 0 ? -magnitude : magnitude;
    } else {
      return key;
    }
  }
  __host__ __device__ bool operator()(K a, K b) const {
    return Descending ? rank(b) < rank(a) : rank(a) < rank(b);
  }
};

/// The same order for long double, which has no radix sort.
template <bool Descending>
struct wide_float_order {
  template <class K>
  __host__ __device__ bool operator()(K a, K b) const {
    if (!is_nan(a) && !is_nan(b)) return Descending ? b < a : a < b;
    return radix_order<double, Descending>{}(static_cast<double>(a), static_cast<double>(b));
  }
};

template <class K, class Less>
auto order_for(Less less) {
  constexpr bool is_less = is_standard<Less, ::cuda::std::less, K>,
                 is_greater = is_standard<Less, ::cuda::std::greater, K>;
  if constexpr ((is_less || is_greater) && (std::is_arithmetic_v<K> || is_half<K>) &&
                sizeof(K) <= 8) {
    return radix_order<K, is_greater>{};
  } else if constexpr ((is_less || is_greater) && is_floating<K>) {
    return wide_float_order<is_greater>{};
  } else {
    return returning<bool>(less);
  }
}

/// The value type of a sort that has only keys.
struct no_values {};

/// A shard and a spare of its size. Its elements are in one or the other, as `current` says.
template <class K, class V, class Less>
struct sort_shard {
  static constexpr bool has_values = !std::is_same_v<V, no_values>;
  static constexpr bool is_descending = std::is_same_v<Less, radix_order<K, true>>;
  static constexpr bool is_radix = is_descending || std::is_same_v<Less, radix_order<K, false>>;

  std::array<K*, 2> keys{};
  std::array<V*, 2> values{};
  std::size_t count = 0, current = 0;

  [[nodiscard]] static std::size_t aligned(std::size_t bytes) { return ceil_div(bytes, 256) * 256; }
  [[nodiscard]] std::size_t spare_bytes() const {
    return aligned(count * sizeof(K)) + (has_values ? aligned(count * sizeof(V)) : 0);
  }

  /// The workspace starts with the spare. A merge sort brings its own spare, and so gets it all.
  [[nodiscard]] std::size_t workspace_bytes([[maybe_unused]] device& d,
                                            [[maybe_unused]] Less less) {
    std::size_t bytes = 0;
#if YOKE_GPU_KERNELS
    if (d.is_gpu())
      bytes = cub_bytes(
          d, [&](void* storage, std::size_t& n) { return sort_on_gpu(storage, n, d, less); });
#endif
    return is_radix ? spare_bytes() + bytes : std::max(spare_bytes(), bytes);
  }

  void sort([[maybe_unused]] device& d, std::byte* workspace, [[maybe_unused]] std::size_t bytes,
            Less less) {
    keys[1] = reinterpret_cast<K*>(workspace);
    values[1] = reinterpret_cast<V*>(workspace + aligned(count * sizeof(K)));
#if YOKE_GPU_KERNELS
    const std::size_t skipped = is_radix ? spare_bytes() : 0;
    if (d.is_gpu())
      return check_cub(d, sort_on_gpu(workspace + skipped, bytes -= skipped, d, less));
#endif
#if YOKE_HAS_CPU
    current = sort_on_cpu<has_values>(keys, values, count, less);
#endif
  }

  /// Merges the sorted runs that end at `ends`, neighbours first, which keeps the sort stable.
  void merge(shard& s, std::vector<std::size_t> ends, Less less) {
    while (ends.size() > 1) {
      std::vector<std::size_t> merged;
      for (std::size_t i = 0, begin = 0; i < ends.size(); i += 2, begin = merged.back())
        merge_two(s, begin, ends[i], merged.emplace_back(ends[std::min(i + 1, ends.size() - 1)]),
                  less);
      ends = std::move(merged);
      current ^= 1;
    }
  }

  /// Leaves the elements in the shard.
  void come_home(device& d) {
    if (std::exchange(current, 0) == 0) return;
    d.main.copy(keys[0], keys[1], count * sizeof(K));
    if (has_values) d.main.copy(values[0], values[1], count * sizeof(V));
  }

private:
  void merge_two(shard& s, std::size_t begin, std::size_t middle, std::size_t end, Less less) {
    const K* const k = keys[current];
    [[maybe_unused]] const V* const v = values[current];
    s.visit([&](auto policy) {
      if constexpr (has_values) {
        thrust::merge_by_key(policy, k + begin, k + middle, k + middle, k + end, v + begin,
                             v + middle, keys[current ^ 1] + begin, values[current ^ 1] + begin,
                             less);
      } else {
        thrust::merge(policy, k + begin, k + middle, k + middle, k + end, keys[current ^ 1] + begin,
                      less);
      }
    });
  }

#if YOKE_GPU_KERNELS
  cudaError_t sort_on_gpu(void* storage, std::size_t& bytes, device& d,
                          [[maybe_unused]] Less less) {
    const cudaStream_t in = d.main.handle();
    if constexpr (is_radix) {
      using radix = cub::DeviceRadixSort;
      constexpr int bits = 8 * sizeof(K);
      cub::DoubleBuffer<K> k(keys[0], keys[1]);
      [[maybe_unused]] cub::DoubleBuffer<V> v(values[0], values[1]);
      cudaError_t code{};
      if constexpr (has_values && is_descending) {
        code = radix::SortPairsDescending(storage, bytes, k, v, count, 0, bits, in);
      } else if constexpr (has_values) {
        code = radix::SortPairs(storage, bytes, k, v, count, 0, bits, in);
      } else if constexpr (is_descending) {
        code = radix::SortKeysDescending(storage, bytes, k, count, 0, bits, in);
      } else {
        code = radix::SortKeys(storage, bytes, k, count, 0, bits, in);
      }
      if (storage != nullptr) current = static_cast<std::size_t>(k.selector);
      return code;
    } else if constexpr (has_values) {
      return cub::DeviceMergeSort::StableSortPairs(storage, bytes, keys[0], values[0], count, less,
                                                   in);
    } else {
      return cub::DeviceMergeSort::StableSortKeys(storage, bytes, keys[0], count, less, in);
    }
  }
#endif
};

} // namespace YOKE_ABI
} // namespace yoke::detail
