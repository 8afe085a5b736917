// Reduces what is on one device.
#pragma once

#include <yoke/algorithm/detail/cub_call.hpp>
#include <yoke/algorithm/detail/partials.hpp>

#include <thrust/iterator/transform_iterator.h>
#if YOKE_GPU_KERNELS
#include <cub/device/device_reduce.cuh>
#endif

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Reads f(i) at position i.
template <class F>
auto tabulated(F f) {
  return thrust::transform_iterator<F, index_iterator>(index_iterator(0), f);
}

/// Reads f(in[i]), as a T.
template <class T, class In, class F>
auto mapped(In in, F f) {
  if constexpr (std::is_same_v<F, unchanged> && std::is_same_v<In, const T*>) {
    return in; // CUB loads vectors from a plain pointer.
  } else {
    return thrust::transform_iterator<callable<T, portable_t<F>>, In>(in, returning<T>(f));
  }
}

/// CUB wants an initial value, but an operator need have no identity. This one may be absent.
template <class T>
struct seed {
  T value;
  bool is_present;
  __host__ __device__ operator T() const { return value; }
};

template <class T, class Op>
struct seeded {
  Op op;
  __host__ __device__ T operator()(const T& a, const T& b) const { return op(a, b); }
  __host__ __device__ T operator()(const seed<T>& a, const T& b) const {
    return a.is_present ? op(a.value, b) : b;
  }
};

#if YOKE_HAS_CPU
/// In order, and in blocks, so that rounding error grows as slowly as on a GPU.
template <class T, class In, class Op>
T reduce_on_cpu(In in, std::size_t n, Op op) {
  const std::size_t block = std::clamp<std::size_t>(n / 1024, 1, 1 << 14);
  std::vector<partial<T>> sums(ceil_div(n, block));
  cpu_for(sums.size(), [=, out = sums.data()](std::size_t b) {
    const auto first = static_cast<std::ptrdiff_t>(b * block),
               last = static_cast<std::ptrdiff_t>(std::min(n, (b + 1) * block));
    T sum = in[first];
    for (std::ptrdiff_t i = first + 1; i < last; ++i)
      sum = op(sum, static_cast<T>(in[i]));
    out[b].value = sum;
  });
  for (std::size_t step = 1; step < sums.size(); step *= 2)
    for (std::size_t b = 0; b + step < sums.size(); b += 2 * step)
      sums[b].value = op(sums[b].value, sums[b + step].value);
  return sums[0].value;
}
#endif

/// Writes the reduction of a chunk's values, after `start`, to device memory. `op` commutes.
template <class T, class In, class Op>
void reduce_chunk(chunk& c, In in, seed<T> start, Op op, T* result) {
  const seeded<T, callable<T, portable_t<Op>>> combine{returning<T>(op)};
#if YOKE_GPU_KERNELS
  if (c.d.is_gpu())
    return cub_call(c.s, [&](void* storage, std::size_t& bytes) {
      const auto n = chunk_count(c.size);
      if constexpr (std::is_arithmetic_v<T> && operation_of<Op, T>() == operation::sum) {
        const T zero = static_cast<T>(-0.0); // CUB has faster code for a plain sum.
        return cub::DeviceReduce::Reduce(storage, bytes, in, result, n, ::cuda::std::plus<>{},
                                         start.is_present ? start.value : zero, c.s.stream());
      } else {
        return cub::DeviceReduce::Reduce(storage, bytes, in, result, n, combine, start,
                                         c.s.stream());
      }
    });
#endif
#if YOKE_HAS_CPU
  *result = combine(start, reduce_on_cpu<T>(in, c.size, combine.op));
#endif
}

/// Reduces each chunk's `values(chunk)`. A chunk that is the whole sweep starts from `init`, and
/// takes it away, so that nothing is left to combine.
template <class T, class Op, class Values>
partials<T> reduce_chunks(sweep& items, std::optional<T>& init, Op op, Values values) {
  partials<T> results(items.pool());
  items.waits = true;
  items.run([&](chunk& c) {
    const bool is_whole = c.size == items.size();
    T* const result = c.s.scratch<T>(1).data();
    reduce_chunk(c, values(c), seed<T>{init.value_or(T{}), is_whole && init}, op, result);
    fetch(c.d, results.add(c), result);
    if (is_whole) init.reset();
  });
  return results;
}

/// Reduces `values(chunk)` over a sweep, after `init`. Empty if there is neither.
template <class T, class Op, class Values>
std::optional<T> reduce_sweep(sweep& items, std::optional<T> init, Op op, Values values) {
  const partials<T> results = reduce_chunks(items, init, op, values);
  std::vector<partial<T>> parts;
  if (init) parts.push_back({0, *init});
  results.append_to(parts);
  accumulate(items.pool(), results.some_device(), parts, op);
  return parts.empty() ? std::nullopt : std::optional<T>(parts.back().value);
}

/// Reduces f of each element, after `init`. The result is not yet rounded to T.
template <class T, class In, class F, class Op, class A = accumulator_t<T, Op>>
std::optional<A> reduce_range(pool_base& pool, const char* label, const In& in, F f,
                              std::optional<T> init, Op op) {
  auto source = reading(in);
  sweep items(pool, work_key::of<void(value_t<const In>, F, T, Op)>(label), {&source});
  return reduce_sweep<A>(items, init, accumulating<T>(op),
                         [&](chunk& c) { return mapped<A>(source.at(c), f); });
}

} // namespace YOKE_ABI
} // namespace yoke::detail
