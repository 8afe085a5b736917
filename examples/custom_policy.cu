// A policy is one member function. This one spares the card that drives the display.
#include <yoke/yoke.hpp>

#include <iostream>

struct spare_the_display {
  [[nodiscard]] std::vector<double> weights(std::span<const yoke::device_info> devices,
                                            const yoke::workload& /*work*/) const {
    std::vector<double> weights;
    for (const yoke::device_info& device : devices)
      weights.push_back(device.display ? 0.25 : 1.0);
    return weights;
  }
};

int main() {
  // Neither of these needs a GPU.
  const std::vector<yoke::device_info> machine{{.name = "desktop", .display = true},
                                               {.name = "spare"}};
  std::cout << "100 items: " << yoke::plan(spare_the_display{}, machine, {.items = 100}) << '\n';
  std::cout << "conformance: " << yoke::check_policy(spare_the_display{});

  yoke::device_pool<spare_the_display> pool;
  std::cout << "sum: " << yoke::reduce(pool, yoke::indices(1000)) << '\n' << pool.report();
}
