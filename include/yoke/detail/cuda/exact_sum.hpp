#pragma once

#include <yoke/detail/math/exact_sum.hpp>
#include <yoke/detail/range/backends.hpp>

#if YOKE_GPU_KERNELS
namespace yoke::detail {
inline namespace YOKE_ABI {

template <class T>
struct add_copies {
  const std::uint64_t* copies;
  std::size_t count;
  std::uint64_t* sums;
  __host__ __device__ void operator()(std::size_t limb) const {
    std::uint64_t sum = 0;
    for (std::size_t k = 0; k < count; ++k)
      sum += copies[k * exact_sum<T>::size + limb];
    sums[limb] = sum;
  }
};

template <class T, class In>
void sum_items_exactly(on_gpu on, std::size_t n, In in, exact_sum<T>* result) {
  using sum = exact_sum<T>;
  // Neighbouring threads add to different copies, so that their atomics do not queue.
  const std::size_t copies = n > 1 << 16 ? 32 : 1;
  const std::size_t each = std::clamp<std::size_t>(n >> 12, 16, sum::most_each);
  const std::size_t threads = ceil_div(n, each);
  auto* const total = reinterpret_cast<std::uint64_t*>(result);
  std::uint64_t* const limbs =
      copies > 1 ? on.s.scratch<std::uint64_t>(copies * sum::size).data() : total;
  zero_on_device(on.s, limbs, copies * sum::size);
  launch(on.s, threads, add_exactly<T, In>{in, n, 1, threads, each, limbs, copies});
  if (copies > 1) launch(on.s, sum::size, add_copies<T>{limbs, copies, total});
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
