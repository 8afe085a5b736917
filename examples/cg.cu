// Conjugate gradient on a sparse matrix with very uneven rows, which are split by their lengths.
// The scalars stay on the devices, so the host waits only when it checks for convergence.
#include "inputs.hpp"

#include <yoke/yoke.hpp>

#include <cmath>
#include <iostream>

using doubles = cuda::std::span<const double>;

/// One row's products with a vector. reduce_rows shares a long row among many threads.
struct products {
  cuda::std::span<const entry> row;
  doubles x;

  [[nodiscard]] __host__ __device__ std::size_t size() const { return row.size(); }
  __host__ __device__ double operator[](std::size_t i) const {
    return row[i].value * x[static_cast<std::size_t>(row[i].column)];
  }
};

int main() {
  using yoke::views::transform, yoke::views::whole, yoke::views::zip;
  const auto times = []
      __host__ __device__(cuda::std::span<const entry> row, doubles v) { return products{row, v}; };
  const auto descend = []
      __host__ __device__(double& x, double& r, double p, double q, doubles rr, doubles pq) {
        x += rr[0] / pq[0] * p;
        r -= rr[0] / pq[0] * q;
      };
  const auto turn = [] __host__ __device__(double& p, double r, doubles next, doubles rr) {
    p = r + next[0] / rr[0] * p;
  };

  constexpr std::size_t n = 10'000;
  const sparse_matrix host = make_sparse_matrix(n);
  const std::vector<double> b(n, 1);
  yoke::device_pool pool;
  yoke::ragged_vector<entry> a(pool, host.entries, host.offsets);
  yoke::sharded_vector<double> x(pool, n), r(pool, b), p(pool, b),
      q(pool, n); // They line up with a.
  yoke::replicated<double> all_of_p(pool, n), rr(pool, 1), next(pool, 1), pq(pool, 1);

  yoke::reduce_into(pool, transform(zip(r, r), std::multiplies{}), rr);
  int steps = 0;
  for (; std::sqrt(rr.to_host()[0] / n) > 1e-8 && steps < 1000;
       yoke::rebalance(pool, a, x, r, p, q))
    for (const int check = steps + 10; steps < check; ++steps) {
      yoke::all_gather(pool, p, all_of_p);
      yoke::reduce_rows(pool, transform(zip(a, whole(all_of_p)), times), q);
      yoke::reduce_into(pool, transform(zip(p, q), std::multiplies{}), pq);
      yoke::for_each(pool, zip(x, r, p, q, whole(rr), whole(pq)), descend);
      yoke::reduce_into(pool, transform(zip(r, r), std::multiplies{}), next);
      yoke::for_each(pool, zip(p, r, whole(next), whole(rr)), turn);
      std::swap(rr, next);
    }

  std::cout << steps << " steps, with the rows split " << a.partition() << "\nsolution: sum "
            << yoke::reduce(pool, x) << ", norm " << std::sqrt(yoke::inner_product(pool, x, x, 0.0))
            << '\n'
            << pool.report();
}
