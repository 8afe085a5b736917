// Heat spreads over an insulated plate.
#include <yoke/yoke.hpp>

#include <iostream>

int main() {
  constexpr std::size_t side = 128;
  const auto hot_square = [] __host__ __device__(std::size_t i) {
    return i / side / 16 == 4 && i % side / 16 == 4 ? 100.0F : 0.0F;
  };
  const auto diffuse = [] __host__ __device__(yoke::neighbours_2d<float> t) {
    return t(0, 0) + 0.2F * (t(-1, 0) + t(1, 0) + t(0, -1) + t(0, 1) - 4 * t(0, 0));
  };

  yoke::device_pool pool;
  yoke::sharded_matrix<float> now(pool, side, side), next(pool, side, side);
  yoke::tabulate(pool, now.elements(), hot_square);
  for (int step = 0; step <= 200; ++step) {
    if (step % 50 == 0)
      std::cout << "step " << step << ": hottest "
                << yoke::reduce(pool, now.elements(), 0.0F, cuda::maximum<>{}) << ", total heat "
                << yoke::reproducible_sum(pool, now.elements()) << '\n';
    yoke::stencil(pool, now, next, 1, yoke::edges::clamped, diffuse);
    std::swap(now, next);
  }
  std::cout << pool.report();
}
