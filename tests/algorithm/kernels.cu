// How kernels are launched, on rigs that show it.
#include "../support/pools.hpp"
#include "../support/rig.hpp"

namespace test::kernels {

struct far_pair {
  std::ptrdiff_t reach;
  __host__ __device__ int operator()(yoke::neighbours<int> x) const { return x[-reach] + x[reach]; }
};

#ifndef NDEBUG
TEST_CASE("a debug build catches a stencil that reads past its width") {
  if (!on_rig("t4")) return;
  yoke::device_pool pool(options(1));
  yoke::sharded_vector<int> x(pool, 100), y(pool, 100);
  const auto nine_points = [&] {
    yoke::stencil(pool, x, y, 10, yoke::edges::clamped, far_pair{11});
    pool.wait();
  };
  CHECK_ERROR(device_error, "cudaErrorAssert", nine_points());
}
#endif

struct is_greater {
  __host__ __device__ bool operator()(int a, int b) const { return a > b; }
};

TEST_CASE("no kernel may start early on Hopper") {
  if (!on_rig("2xh100")) return;
  yoke::device_pool pool(options(2));
  std::vector<int> v = dice(1).values(20'000);
  yoke::sharded_vector x(pool, v);
  yoke::sort(pool, x, is_greater{});
  std::ranges::sort(v, is_greater{});
  CHECK(x.to_host() == v);
}

struct is_negative {
  __host__ __device__ bool operator()(int v) const { return v < 0; }
};

TEST_CASE("min_element makes no second trip, and a search skips the blocks after a hit") {
  if (!on_rig("2xt4")) return;
  yoke::device_pool<yoke::equal_split> pool(options(2));
  std::vector<int> v(400'000, 1);
  const auto cost_of = [&](const char* counter, auto call) {
    const yoke::sharded_vector x(pool, v);
    pool.wait();
    const double before = count_all(2, counter);
    static_cast<void>(call(x));
    return count_all(2, counter) - before;
  };
  const auto least = [&](const auto& x) { return yoke::min_element(pool, x); };
  const auto sum = [&](const auto& x) { return yoke::reduce(pool, x); };
  CHECK(cost_of("kernels", least) == cost_of("kernels", sum));
  CHECK(cost_of("host_waits", least) == cost_of("host_waits", sum));

  const auto search = [&](const auto& x) { return yoke::any_of(pool, x, is_negative{}); };
  const double with_no_hit = cost_of("instructions", search);
  v[5] = v[200'005] = -1;
  CHECK(cost_of("instructions", search) < with_no_hit / 3);
}

} // namespace test::kernels
