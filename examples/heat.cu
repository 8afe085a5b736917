// Heat spreads over an insulated plate. The grid is stored by rows, so the stencil's width is a
// row.
#include <yoke/yoke.hpp>

#include <iostream>
#include <utility>

int main() {
  constexpr std::ptrdiff_t side = 128;
  const auto hot_square = [] __host__ __device__(std::size_t i) {
    return i / side / 16 == 4 && i % side / 16 == 4 ? 100.0F : 0.0F;
  };
  const auto diffuse = [] __host__ __device__(yoke::neighbours<float> t) {
    const std::size_t row = t.index() / side, column = t.index() % side;
    const float up = row > 0 ? t[-side] : t[0], down = row + 1 < side ? t[side] : t[0];
    const float left = column > 0 ? t[-1] : t[0], right = column + 1 < side ? t[1] : t[0];
    return t[0] + 0.2F * (up + down + left + right - 4 * t[0]);
  };

  yoke::device_pool pool;
  yoke::sharded_vector<float> now(pool, side * side), next(pool, side * side);
  yoke::tabulate(pool, now, hot_square);
  for (int step = 0; step <= 200; ++step) {
    if (step % 50 == 0)
      std::cout << "step " << step << ": hottest "
                << yoke::reduce(pool, now, 0.0F, cuda::maximum<>{}) << ", total heat "
                << yoke::reproducible_sum(pool, now) << '\n';
    yoke::stencil(pool, now, next, side, yoke::edges::clamped, diffuse);
    std::swap(now, next);
  }
  std::cout << pool.report();
}
