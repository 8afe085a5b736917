// Rank 0 throws its way to MPI_Abort, while rank 1 is in an MPI call of its own.
#include <yoke/mpi.hpp>

int main(int argc, char** argv) {
  int threads = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &threads);
  try {
    yoke::device_pool pool;
    const yoke::cluster cluster(pool, MPI_COMM_WORLD);
    if (cluster.rank() == 0) throw std::runtime_error("no input");
    MPI_Bcast(&threads, 1, MPI_INT, 0, MPI_COMM_WORLD);
  } catch (...) {
    MPI_Abort(MPI_COMM_WORLD, 5);
  }
  MPI_Finalize();
}
