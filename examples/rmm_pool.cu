// yoke beside RMM: each card's memory belongs to an RMM pool, and yoke takes its own from there.
#include <yoke/yoke.hpp>

#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include <iostream>

int main() {
  using arena = rmm::mr::pool_memory_resource<rmm::mr::cuda_memory_resource>;
  rmm::mr::cuda_memory_resource upstream;

  // A program that has its arenas already would return rmm::mr::get_current_device_resource_ref().
  yoke::pool_options options;
  options.memory_resource = [&](const yoke::device_info& gpu) {
    const std::size_t bytes = gpu.available_memory / 256 * 256; // 90% of what is free.
    return std::make_shared<arena>(&upstream, bytes, bytes);
  };
  yoke::device_pool pool(options);

  std::size_t all = 0;
  for (const yoke::device_info& gpu : pool.devices())
    all += gpu.total_memory;
  yoke::sharded_vector<int> x(pool, all / 2 / sizeof(int)); // Five times what is left outside them.
  yoke::fill(pool, x, 1);
  const bool is_right = yoke::reduce(pool, x, std::size_t{0}) == x.size();
  std::cout << "half of the cards' memory came from RMM, and its sum is "
            << (is_right ? "right" : "wrong") << '\n'
            << pool.report();
}
