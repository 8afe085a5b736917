// The README's sum in plain Thrust, to compare compile times with.
#include <thrust/device_vector.h>
#include <thrust/transform_reduce.h>

#include <iostream>
#include <vector>

int main() {
  thrust::device_vector<float> x(std::vector<float>(1 << 20, 0.5F));
  auto square = [] __host__ __device__(float v) { return v * v; };
  std::cout << thrust::transform_reduce(x.begin(), x.end(), square, 0.0, cuda::std::plus{}) << '\n';
}
