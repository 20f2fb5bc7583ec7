// Hangs and healthy cases in an MPI program that does not use stepwatch's header and prints nothing.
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

// Each case must keep a frame of its own, so that the case's name appears in the stack.
#define NOINLINE __attribute__((noinline, optimize("no-optimize-sibling-calls")))

// This stands in for NCCL's function of the same name, which can block in this way after another rank has failed.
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

// The ranks use different communicators. Their stacks all show the same call, as they do when a link has failed.
NOINLINE void same_collective() {
  MPI_Comm comms[2];
  for (MPI_Comm &comm : comms) MPI_Comm_dup(MPI_COMM_WORLD, &comm);
  exchange(comms[rank % 2]);
}

// The next two cases need a launcher that ignores a rank's exit: mpirun --mca orte_allowed_exit_without_sync 1.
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
  const double end = MPI_Wtime() + seconds;
  while (rank == 0 && MPI_Wtime() < end) {
    for (int i = 1; i < 10000000; i++) sum = sum + std::sqrt(i);
  }
  exchange();
}

// Healthy: all ranks spend nearly all their time inside one and the same collective.
NOINLINE void only_collectives() {
  double end = MPI_Wtime() + seconds;
  double time_is_up = 0;
  for (volatile long round = 0; time_is_up == 0; round = round + 1) {
    time_is_up = MPI_Wtime() > end;
    MPI_Allreduce(MPI_IN_PLACE, &time_is_up, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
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
