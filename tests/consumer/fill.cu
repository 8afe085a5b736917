#include "parts.hpp"

#include <yoke/algorithm/tabulate.hpp>

void fill_with_squares(yoke::pool_base& pool, yoke::sharded_vector<int>& x) {
  yoke::tabulate(pool, x,
                 [] __host__ __device__(std::size_t i) { return static_cast<int>(i * i); });
}
