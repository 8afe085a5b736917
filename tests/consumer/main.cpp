#include "parts.hpp"

#include <yoke/pool/device_pool.hpp>

#include <iostream>

int main() {
  yoke::device_pool pool;
  yoke::sharded_vector<int> x(pool, 100);
  fill_with_squares(pool, x);
  std::cout << "sum " << sum(pool, x) << ", last " << x.to_host().back() << ", devices "
            << pool.size() << '\n';
}
