#pragma once

#include <yoke/detail/device/cccl.hpp>

// Thrust's iterator is deprecated in favour of one that the older versions of CCCL lack.
#if CCCL_VERSION >= 3002000
#include <cuda/iterator>
#else
#include <thrust/iterator/tabulate_output_iterator.h>
#endif

namespace yoke::detail {
inline namespace YOKE_ABI {

/// An output iterator that calls `f(position, value)` for each value that is written to it.
template <class F>
auto sink(F f) {
#if CCCL_VERSION >= 3002000
  return ::cuda::make_tabulate_output_iterator(f);
#else
  return thrust::make_tabulate_output_iterator(f);
#endif
}

} // namespace YOKE_ABI
} // namespace yoke::detail
