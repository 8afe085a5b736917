// Functors that stop the program if they are given a value that is not of the input.
#pragma once

#include "../support/pools.hpp"

#include <cstdlib>

namespace test {

__host__ __device__ inline void require_input(bool is_input) {
#ifdef __CUDA_ARCH__
  if (!is_input) __trap();
#else
  if (!is_input) std::abort();
#endif
}

/// Every factor is odd. The rig fills new memory with 0xA5.
struct strict_compose {
  __host__ __device__ affine operator()(affine f, affine g) const {
    require_input(f.a % 2 == 1 && g.a % 2 == 1 && f.a != 0xA5A5A5A5 && g.a != 0xA5A5A5A5);
    return compose{}(f, g);
  }
};

} // namespace test
