// The sum of squares of a vector, on every device there is.
#include <yoke/yoke.hpp>

#include <iostream>

int main() {
  yoke::device_pool pool; // Every usable GPU.
  yoke::sharded_vector<float> x(pool, std::vector<float>(1 << 20, 0.5F));
  auto square = [] __host__ __device__(float v) { return v * v; };
  std::cout << yoke::transform_reduce(pool, x, square, 0.0, std::plus{}) << '\n' << pool.report();
}
