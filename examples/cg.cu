// Conjugate gradient on a sparse matrix with very uneven rows, which are split by their lengths.
// A device fetches only the elements of p that its rows name. The scalars stay on the devices, so
// the host waits only when it checks for convergence.
#include "inputs.hpp"

#include <yoke/yoke.hpp>

#include <cmath>
#include <iostream>

int main() {
  using yoke::views::transform, yoke::views::whole, yoke::views::zip;
  using scalar = cuda::std::span<const double>;
  const auto column = [] __host__ __device__(entry e) { return e.column; };
  const auto times = [] __host__ __device__(entry e, double v) { return e.value * v; };
  const auto descend = [] __host__
                       __device__(double& x, double& r, double p, double q, scalar rr, scalar pq) {
                         x += rr[0] / pq[0] * p;
                         r -= rr[0] / pq[0] * q;
                         return r * r;
                       };
  const auto turn = [] __host__ __device__(double& p, double r, scalar next, scalar rr) {
    p = r + next[0] / rr[0] * p;
  };

  constexpr std::size_t n = 10'000;
  const sparse_matrix host = make_sparse_matrix(n);
  yoke::device_pool pool;
  yoke::ragged_vector<entry> a(pool, host.entries, host.offsets);
  // The vectors line up with a. The right-hand side is all ones.
  yoke::sharded_vector<double> x(pool, n), r(pool, n, 1.0), p = r.clone(), q(pool, n);
  yoke::replicated<double> rr(pool, 1), next(pool, 1), pq(pool, 1);
  yoke::index_map columns(pool, transform(a.elements(), column), p.partition());

  yoke::reduce_into(pool, transform(zip(r, r), std::multiplies{}), rr);
  int steps = 0;
  while (std::sqrt(rr.to_host()[0] / n) > 1e-8 && steps < 1000) {
    for (const int check = steps + 10; steps < check; ++steps) {
      yoke::reduce_rows(pool, yoke::views::gather<double>(a, columns, p, times), q);
      yoke::reduce_into(pool, transform(zip(p, q), std::multiplies{}), pq);
      yoke::for_each_reduce(pool, zip(x, r, p, q, whole(rr), whole(pq)), descend, next);
      yoke::for_each(pool, zip(p, r, whole(next), whole(rr)), turn);
      std::swap(rr, next);
    }
    if (yoke::rebalance(pool, a, x, r, p, q)) {
      columns = yoke::index_map(pool, transform(a.elements(), column), p.partition());
    }
  }

  std::cout << steps << " steps, with the rows split " << a.partition() << "\nsolution: sum "
            << yoke::reduce(pool, x) << ", norm " << std::sqrt(yoke::inner_product(pool, x, x, 0.0))
            << '\n'
            << pool.report();
}
