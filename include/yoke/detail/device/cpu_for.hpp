#pragma once

#include <yoke/device/backend.hpp>

#include <cstddef>

/// Unrolls the next loop in host code. nvcc's front end does not know GCC's pragma.
#ifdef __CUDACC__
#define YOKE_UNROLL
#else
#define YOKE_UNROLL _Pragma("GCC unroll 16")
#endif

#if YOKE_HAS_CPU
namespace yoke::detail {
inline namespace YOKE_ABI {

/// Calls f(i) for i in [0, n) on the threads of the selected CPU device.
template <class F>
void cpu_for(std::size_t n, F f) {
#pragma omp parallel for schedule(static) firstprivate(f) if (n > 1)
  for (std::size_t i = 0; i < n; ++i)
    f(i);
}

/// Returns where block `b` starts, if `n` items are cut into so many blocks of about one size.
inline std::size_t block_start(std::size_t n, std::size_t blocks, std::size_t b) {
  return n / blocks * b + n % blocks * b / blocks;
}

/// Calls f(block, first, last) for each of those blocks, in parallel.
template <class F>
void cpu_for_blocks(std::size_t n, std::size_t blocks, F f) {
  cpu_for(blocks,
          [=](std::size_t b) { f(b, block_start(n, blocks, b), block_start(n, blocks, b + 1)); });
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
