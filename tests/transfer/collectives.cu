#include "collectives.hpp"

#if YOKE_GPU_KERNELS
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include <cmath>

namespace test::collectives {

TEST_CASE("collectives match the host") { on_hard_partitions(check_collectives); }

TEST_CASE("collectives work in many rounds through little staging") {
  dice random(9);
  yoke::device_pool<yoke::equal_split, yoke::host_staged_reducer> staged(options(4, 96 * kib));
  check_collectives(staged, yoke::partition({900, 0, 1, 2000}), random);
  yoke::device_pool automatic(options(3, 96 * kib));
  check_collectives(automatic, yoke::partition({900, 1, 2000}), random);
}

TEST_CASE("all_reduce is right at the sizes where its method changes") {
  for (const std::size_t devices : counts{2, 3, 5}) {
    yoke::device_pool pool(options(devices, 64 * mib));
    dice random(devices);
    for (const std::size_t n : counts{65, 5001, 40'003, 300'007}) {
      std::vector<std::vector<int>> copies(devices);
      for (std::vector<int>& copy : copies)
        copy = random.values(n);
      yoke::replicated<int> g(pool, n);
      assign_copies(pool, g, copies);
      yoke::all_reduce(pool, yoke::views::slice(g, 0, 1), std::plus{});
      yoke::all_reduce(pool, yoke::views::slice(g, 1, n - 1), std::plus{}); // It is not aligned.
      for (std::size_t d = 0; d < devices; ++d)
        CHECK(g.to_host(d) == combined(copies, std::plus{}));
    }
  }
}

TEST_CASE("reduce_to_host works on devices that are full") {
  yoke::device_pool pool(options(2, 256 * kib));
  const std::vector<int> v = dice(3).values(pool.devices()[0].available_memory / sizeof(int));
  const yoke::replicated g(pool, v);
  CHECK(std::ranges::equal(v, yoke::reduce_to_host(pool, g, std::plus{}), {}, twice{}));
}

TEST_CASE("a device with no items is not read") {
  yoke::device_pool pool(options(3));
  yoke::replicated<float> g(pool, 2);
  assign_copies<float>(pool, g, {{1, 2}, {NAN, NAN}, {10, 20}});
  yoke::all_reduce(pool, g, std::plus{}, yoke::partition({4, 0, 1}));
  CHECK(g.to_host(1) == std::vector<float>{11, 22});
  yoke::all_reduce(pool, g, std::multiplies{}, yoke::partition({0, 0, 0}));
  CHECK(g.to_host(2) == std::vector<float>{1, 1});
  CHECK_ERROR(invalid_argument, "2 counts for 3",
              yoke::all_reduce(pool, g, std::plus{}, yoke::partition({1, 1})));
  CHECK_ERROR(invalid_argument, "no device 3", yoke::broadcast(pool, g, 3));
}

#if YOKE_GPU_KERNELS
TEST_CASE_TEMPLATE("16-bit floats are reduced", T, __half, __nv_bfloat16) {
  yoke::device_pool pool(options(3));
  yoke::replicated<T> g(pool, std::vector<T>(5000, T(1.5F)));
  yoke::all_reduce(pool, g, std::plus{});
  CHECK(std::ranges::count(g.to_host(2), 4.5F, [](T v) { return static_cast<float>(v); }) == 5000);
}
#endif

struct first_only {
  int* offers;
  [[nodiscard]] yoke::route route_between(const yoke::device_info&,
                                          const yoke::device_info&) const {
    return yoke::route::staged;
  }
  bool take_over(const yoke::collective&) { return ++*offers == 1; } // And does nothing.
  void abort() {}
};

TEST_CASE("a reducer that gets its test wrong is not used") {
  int offers = 0;
  yoke::device_pool<yoke::equal_split, first_only> pool(options(2), {}, {&offers});
  yoke::replicated<int> g(pool, std::vector{4});
  yoke::all_reduce(pool, g, std::plus{});
  CHECK(g.to_host(1) == std::vector{8});
  CHECK(offers == (yoke::detail::has_cpu ? 0 : 1));
}

} // namespace test::collectives
