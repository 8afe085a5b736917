// Operators and number types over a cluster. These cases are part of the program of cluster.cu.
// They run first, by the name of the file, since its last case loses a card for good.
#include "../support/pools.hpp"

#include <yoke/mpi.hpp>

#if __has_include(<cuda_bf16.h>)
#include <cuda_bf16.h>
#endif

namespace test::cluster_operators {

TEST_CASE("ranks that differ in the operator or the type get an error") {
  yoke::device_pool pool(options(1));
  yoke::cluster all(pool, MPI_COMM_WORLD);
  yoke::replicated<int> g(pool, std::vector{3});
  yoke::replicated<float> f(pool, 1);
  const bool is_odd_one = all.rank() == 1;
  if (all.ranks() > 1) {
    CHECK_ERROR(invalid_argument,
                "int32 by plus, and rank 1 for all_reduce of 1 elements of int32 by multiplies",
                is_odd_one ? yoke::all_reduce(all, g, std::multiplies{})
                           : yoke::all_reduce(all, g, std::plus{}));
    CHECK_ERROR(invalid_argument, "of float32",
                is_odd_one ? yoke::all_reduce(all, f, std::plus{})
                           : yoke::all_reduce(all, g, std::plus{}));
    const std::vector<int> own{1};
    CHECK_ERROR(invalid_argument, "by maximum",
                is_odd_one ? yoke::reduce(all, own, 0, cuda::maximum<>{})
                           : yoke::reduce(all, own, 0));
  }
  CHECK(g.to_host() == std::vector{3});
}

#if __has_include(<cuda_bf16.h>)
TEST_CASE("16-bit floats are rounded once over a cluster") {
  yoke::device_pool pool(options(2));
  yoke::cluster all(pool, MPI_COMM_WORLD);
  yoke::replicated<__nv_bfloat16> g(pool, 1);
  assign_copies<__nv_bfloat16>(pool, g, {{all.rank() == 0 ? 256 : 0}, {1}});
  yoke::all_reduce(all, g, std::plus{});
  CHECK(float(g.to_host(1)[0]) == float(__nv_bfloat16(256 + all.ranks())));
}
#endif

} // namespace test::cluster_operators
