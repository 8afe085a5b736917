// A compute-bound job over MPI ranks, beside an equal split by rank. Every rank runs this.
#include "harness.hpp"

#include <yoke/mpi.hpp>

#include <iostream>

namespace bench {

double over_ranks(double value, MPI_Op op) {
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, op, MPI_COMM_WORLD);
  return value;
}

SCENARIO(cluster, fp32_on_ranks) {
  yoke::device_pool pool;
  yoke::cluster cluster(pool, MPI_COMM_WORLD);
  const std::size_t own = large(arithmetic_rate, on_rig() ? 0.4 / 200000 : 0.02); // It is paced.
  const auto n = static_cast<std::size_t>(over_ranks(static_cast<double>(own), MPI_SUM));
  const kernel work = arithmetic_by_hand(arithmetic::cost::even);
  by_hand hand(time, 1);
  const std::vector<double> rates = hand.solo_rates(work, own);
  const double ideal =
      static_cast<double>(n) / over_ranks(std::reduce(rates.begin(), rates.end()), MPI_SUM);
  figures["equal_by_rank"] =
      ideal / over_ranks(hand.run(work, n / cluster.ranks(), rates), MPI_MAX);
  for (const char* name : {"first_call", "second_call", "third_call"})
    figures[name] =
        ideal / over_ranks(time([&] {
                             benchmark::DoNotOptimize(yoke::transform_reduce(
                                 cluster, yoke::indices(n), arithmetic{arithmetic::cost::even, n},
                                 0.0F, std::plus{}));
                           }),
                           MPI_MAX);
}

} // namespace bench

int main(int argc, char** argv) {
  int threads = 0, rank = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &threads);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  if (rank > 0) std::cout.rdbuf(nullptr);
  benchmark::Initialize(&argc, argv);
  benchmark::RunSpecifiedBenchmarks();
  MPI_Finalize();
}
