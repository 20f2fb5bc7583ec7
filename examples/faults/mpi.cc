// An MPI program that knows nothing of stepwatch and prints nothing, with its hangs and healthy cases.
//
//   mpicxx -O2 -o mpi examples/faults/mpi.cc
//   stepwatch --timeout 5 --max-restarts 0 mpirun -np 4 ./mpi CASE [SECONDS]

#include <mpi.h>
#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>

#define NOINLINE __attribute__((noinline, optimize("no-optimize-sibling-calls")))

// Stands in for NCCL's function, which blocks in this way once a peer has failed.
extern "C" NOINLINE int ncclCommAbort(void *) { return pause(); }

namespace solver {

int rank;
double seconds = 15;
volatile bool ready;

NOINLINE double exchange(MPI_Comm comm = MPI_COMM_WORLD, double value = 1) {
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, comm);
  return value;
}

NOINLINE void sleeping_rank() {
  if (rank == 2) sleep(3600);
  exchange();
}

NOINLINE void spinning_rank() {
  while (rank == 1 && !ready) {
  }
  exchange();
}

NOINLINE void different_collectives() {
  if (rank == 3) MPI_Barrier(MPI_COMM_WORLD);
  exchange();
}

// To the eye all ranks are in the same call, as when a link has failed.
NOINLINE void same_collective() {
  MPI_Comm comms[2];
  for (MPI_Comm &comm : comms) MPI_Comm_dup(MPI_COMM_WORLD, &comm);
  exchange(comms[rank % 2]);
}

// These two need a launcher that lets a rank go: mpirun --mca orte_allowed_exit_without_sync 1.
NOINLINE void dead_rank() {
  if (rank == 1) _exit(0);
  exchange();
}

NOINLINE void survivors_in_abort() {
  if (rank == 1) _exit(0);
  ncclCommAbort(nullptr);
}

// Healthy: one rank computes, and the others spin in a collective.
NOINLINE void long_computation() {
  volatile double sum = 0;
  for (double end = MPI_Wtime() + seconds; rank == 0 && MPI_Wtime() < end;)
    for (int i = 1; i < 10000000; i++) sum = sum + std::sqrt(i);
  exchange();
}

// Healthy: all ranks spend nearly all their time inside one and the same collective.
NOINLINE void only_collectives() {
  double end = MPI_Wtime() + seconds, late = 0;
  for (volatile long round = 0; late == 0; round = round + 1) {
    late = MPI_Wtime() > end;
    MPI_Allreduce(MPI_IN_PLACE, &late, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  }
}

}  // namespace solver

int main(int argc, char **argv) {
#define CASE(name) {#name, solver::name}
  const std::map<std::string, void (*)()> cases = {
      CASE(sleeping_rank), CASE(spinning_rank),      CASE(different_collectives), CASE(same_collective),
      CASE(dead_rank),     CASE(survivors_in_abort), CASE(long_computation),      CASE(only_collectives),
  };
  if (argc < 2 || !cases.count(argv[1])) {
    for (const auto &known : cases) std::fprintf(stderr, "usage: %s %s [SECONDS]\n", argv[0], known.first.c_str());
    return 2;
  }
  if (argc > 2) solver::seconds = std::atof(argv[2]);
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &solver::rank);
  solver::exchange();
  cases.at(argv[1])();
  return MPI_Finalize();
}
