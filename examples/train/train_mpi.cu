// The same training over every rank of an MPI job. Each rank reads the data for itself.
#include "program.hpp"

#include <yoke/mpi.hpp>

#include <iostream>

int main(int argc, char** argv) {
  int threads = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &threads);
  try {
    const flags given = read_flags(argc, argv);
    if (given.has("--help")) {
      std::cout << usage;
    } else {
      auto pool = make_pool(given, given.text("--devices"));
      yoke::cluster cluster(pool, MPI_COMM_WORLD);
      if (given.has("--save") && cluster.rank() == 0) check_writable(given.text("--save"));
      std::ostream silent(nullptr);
      train(cluster, pool, task(given), given, cluster.rank() == 0 ? std::cout : silent,
            cluster.rank() == 0);
    }
  } catch (const std::exception& problem) {
    std::cerr << std::string("train_mpi: ") + problem.what() + '\n';
    MPI_Abort(MPI_COMM_WORLD, 1); // The others may not have made their cluster yet.
  }
  MPI_Finalize();
}
