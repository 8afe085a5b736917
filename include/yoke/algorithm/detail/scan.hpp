// Both scans: total the shards, carry the totals across borders, then scan.
#pragma once

#include <yoke/algorithm/detail/reduce_chunk.hpp>

#if YOKE_GPU_KERNELS
#include <cub/device/device_scan.cuh>
#endif
#if YOKE_HAS_CPU
#include <thrust/scan.h>
#endif

#include <iterator>
#include <optional>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// An output iterator that keeps one position and drops the rest.
template <class T>
struct keep_one {
  using iterator_category = std::random_access_iterator_tag;
  using value_type = T;
  using difference_type = std::ptrdiff_t;
  using pointer = void;
  using reference = keep_one;

  T* result;
  std::ptrdiff_t ahead; ///< How far on that position is.

  __host__ __device__ keep_one operator+(std::ptrdiff_t n) const { return {result, ahead - n}; }
  __host__ __device__ keep_one operator[](std::ptrdiff_t n) const { return *this + n; }
  __host__ __device__ keep_one operator*() const { return *this; }
  __host__ __device__ keep_one& operator=(const T& value) {
    if (ahead == 0) *result = value;
    return *this;
  }
};

/// Writes the combination of a chunk's values, in order, to device memory.
template <class T, class In, class Op>
void total_chunk(chunk& c, In in, Op op, T* result) {
#if YOKE_GPU_KERNELS
  if constexpr (operation_of<Op, T>() == operation::other) {
    if (c.d.is_gpu()) { // CUB's reduction needs an operator that commutes. Its scan does not.
      const keep_one<T> out{result, static_cast<std::ptrdiff_t>(c.size) - 1};
      return cub_call(c.s, [&](void* storage, std::size_t& bytes) {
        return cub::DeviceScan::InclusiveScan(storage, bytes, in, out, returning<T>(op),
                                              chunk_count(c.size), c.s.stream());
      });
    }
  } else {
    return reduce_chunk(c, in, seed<T>{T{}, false}, op, result);
  }
#endif
#if YOKE_HAS_CPU
  *result = reduce_on_cpu<T>(in, c.size, returning<T>(op));
#endif
}

/// The input, with what came before combined into its first element.
template <class T, class In, class Op>
struct carried {
  In in;
  const T* carry;
  Op op;
  __host__ __device__ T operator()(std::size_t i) const {
    const T value = in[static_cast<std::ptrdiff_t>(i)];
    return i == 0 && carry != nullptr ? op(*carry, value) : value;
  }
};

template <class T, class Op>
struct advance_carry {
  T* carry;
  const T* total;
  bool has_value;
  Op op;
  __host__ __device__ void operator()(std::size_t /*only*/) const {
    *carry = has_value ? op(*carry, *total) : *total;
  }
};

/// `carry` is in device memory, or null at the start of an inclusive scan.
template <bool Inclusive, class T, class In, class Out, class Op>
void scan_items(chunk& c, std::size_t n, In in, Out* out, T* carry, Op op,
                [[maybe_unused]] bool rehearse) {
  [[maybe_unused]] const auto with_carry = tabulated(carried<T, In, Op>{in, carry, op});
#if YOKE_GPU_KERNELS
  if (c.d.is_gpu())
    return cub_call(
        c.s,
        [&](void* storage, std::size_t& bytes) {
          if constexpr (Inclusive) {
            return cub::DeviceScan::InclusiveScan(storage, bytes, with_carry, out, op,
                                                  wide_count(n), c.s.stream());
          } else {
            return cub::DeviceScan::ExclusiveScan(storage, bytes, in, out, op,
                                                  cub::FutureValue<T>(carry), wide_count(n),
                                                  c.s.stream());
          }
        },
        rehearse);
#endif
#if YOKE_HAS_CPU
  const auto count = static_cast<std::ptrdiff_t>(n);
  if (rehearse || c.d.is_gpu()) return;
  if constexpr (Inclusive) {
    thrust::inclusive_scan(thrust::omp::par, with_carry, with_carry + count, out, op);
  } else {
    thrust::exclusive_scan(thrust::omp::par, in, in + count, out, *carry, op);
  }
#endif
}

template <bool Inclusive, class T, class In, class Out, class Op>
void scan_in(pool_base& pool, const In& in, Out& out, std::optional<T> init, Op op) {
  auto source = reading(in);
  auto target = writing(out);
  sweep items(pool,
              work_key::of<void(value_t<const In>, value_t<Out>, T, Op)>(
                  Inclusive ? "inclusive_scan" : "exclusive_scan"),
              {&source, &target});
  const partition& split = items.fix_split();
  const auto combine = returning<T>(op);
  const auto values = [&](chunk& c) { return mapped<T>(source.at(c), unchanged{}); };
  const bool is_streamed = source.is_on_host() || target.is_on_host();

  std::vector<partial<T>> totals;
  if (init) totals.push_back({0, *init});
  if (std::ranges::max(split.counts()) < split.total()) {
    partials<T> results(items.pool());
    items.prepares = items.waits = true;
    items.run([&](chunk& c) {
      const std::size_t end = split.offset(c.d.index + 1);
      T* const total = c.s.scratch<T>(1).data();
      // No device may start to write while another might yet run out of memory.
      if (c.first == split.offset(c.d.index))
        scan_items<Inclusive>(c, is_streamed ? c.size : end - c.first, values(c), target.at(c),
                              total, combine, true);
      if (end == split.total()) return; // Nobody needs the last shard's total.
      total_chunk(c, values(c), op, total);
      fetch(c.d, results.add(c), total);
    });
    results.append_to(totals);
    accumulate(items.pool(), results.some_device(), totals, op);
  }

  std::vector<buffer> carries(pool.size());
  items.prepares = items.waits = false;
  if (!is_streamed) items.longest_chunk = item_limit;
  items.run([&](chunk& c) {
    if (c.first == split.offset(c.d.index)) {
      std::size_t slack = 0;
      carries[c.d.index] = c.d.mem.scratch(sizeof(T), slack);
      const auto later = c.first == 0
                             ? totals.begin() + init.has_value()
                             : std::ranges::lower_bound(totals, c.first, {}, &partial<T>::first);
      if (later != totals.begin())
        deposit(c.d, reinterpret_cast<T*>(carries[c.d.index].get()), &std::prev(later)->value);
    }
    T* const carry = reinterpret_cast<T*>(carries[c.d.index].get());
    const bool has_carry = init || c.first > 0;
    T* const total = c.is_last ? nullptr : c.s.scratch<T>(1).data();
    if (!c.is_last) total_chunk(c, values(c), op, total); // Before the scan overwrites it.
    scan_items<Inclusive>(c, c.size, values(c), target.at(c), has_carry ? carry : nullptr, combine,
                          false);
    if (!c.is_last)
      launch(c.d, 1, advance_carry<T, decltype(combine)>{carry, total, has_carry, combine});
  });
}

template <bool Inclusive, class T, class In, class Out, class Op>
void scan(pool_base& pool, const In& in, Out& out, std::optional<T> init, Op op) {
  scan_in<Inclusive, accumulator_t<T, Op>>(pool, in, out, init, accumulating<T>(op));
}

} // namespace YOKE_ABI
} // namespace yoke::detail
