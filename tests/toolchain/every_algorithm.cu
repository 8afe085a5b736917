// Instantiates each kernel once, for compilers and versions of CCCL that the tests do not run on.
#include <yoke/yoke.hpp>

#include <thrust/fill.h>

struct add {
  __host__ __device__ int operator()(int a, int b) const { return a + b; }
};

void use_everything(yoke::sharded_vector<int>& x, yoke::sharded_vector<int>& y,
                    yoke::replicated<int>& g) {
  yoke::device_pool pool;
  const auto is_odd = [] __device__(int v) { return v % 2 != 0; };
  pool.run(x.partition(),
           [&](yoke::shard& s) { thrust::fill_n(s.exec(), x.on(s).data(), s.size(), 1); });
  yoke::sequence(pool, x);
  yoke::transform(pool, x, y, y, add{});
  yoke::inclusive_scan(pool, x, y, add{});
  yoke::exclusive_scan(pool, x, y, yoke::reduce(pool, x));
  yoke::sort(pool, x, [] __device__(int a, int b) { return a < b; });
  yoke::stable_sort_by_key(pool, x, y);
  yoke::stencil(pool, x, y, 1, yoke::edges::clamped,
                [] __device__(yoke::neighbours<int> v) { return v[1]; });
  yoke::all_reduce(pool, g, add{});
  static_cast<void>(yoke::copy_if(pool, yoke::indices(yoke::max_element(pool, x)), is_odd));
  static_cast<void>(yoke::reduce_by_key(pool, yoke::unique(pool, x), y));
  static_cast<void>(yoke::histogram_even(pool, x, 4, 0, 8));
  static_cast<void>(yoke::reproducible_sum(pool, std::vector<float>(1)));
}
