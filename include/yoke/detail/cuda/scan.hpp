#pragma once

#include <yoke/detail/cuda/reduce.hpp>
#include <yoke/detail/range/sink.hpp>

#if YOKE_GPU_KERNELS
#include <cub/device/device_scan.cuh>

namespace yoke::detail {
inline namespace YOKE_ABI {

/// Keeps the value at one position, and drops the rest.
template <class T>
struct keep_position {
  T* result;
  std::ptrdiff_t position;
  __host__ __device__ void operator()(std::ptrdiff_t i, const T& value) const {
    if (i == position) *result = value;
  }
};

template <class T, class In, class Op>
void fold_items(on_gpu on, std::size_t n, In in, Op op, T* result) {
  if constexpr (operation_of<Op, T>() != operation::other) {
    reduce_items(on, n, in, seed<T>{T{}, false}, op, result);
  } else { // CUB's reduction needs an operator that commutes. Its scan does not.
    const auto out = sink<T>(keep_position<T>{result, static_cast<std::ptrdiff_t>(n) - 1});
    cub_call(on, [&](void* storage, std::size_t& bytes) {
      return cub::DeviceScan::InclusiveScan(storage, bytes, in, out, returning<T>(op),
                                            chunk_count(n), on.s.stream());
    });
  }
}

/// The input, with what came before it combined into its first element.
template <class T, class In, class Op>
struct with_carry {
  In in;
  const T* carry;
  Op op;
  __host__ __device__ T operator()(std::size_t i) const {
    const T value = item(in, i);
    return i == 0 && carry != nullptr ? op(*carry, value) : value;
  }
};

/// `carry` is null at the start of an inclusive scan that has no initial value.
template <bool Inclusive, class T, class In, class Out, class Op>
void scan_items(on_gpu on, std::size_t n, In in, Out out, T* carry, Op op, bool dry_run) {
  const auto scan = [&](void* storage, std::size_t& bytes) {
    if constexpr (Inclusive) {
      return cub::DeviceScan::InclusiveScan(storage, bytes,
                                            tabulated<T>(with_carry<T, In, Op>{in, carry, op}), out,
                                            op, wide_count(n), on.s.stream());
    } else {
      return cub::DeviceScan::ExclusiveScan(storage, bytes, in, out, op, cub::FutureValue<T>(carry),
                                            wide_count(n), on.s.stream());
    }
  };
  cub_call(on, scan, dry_run);
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
