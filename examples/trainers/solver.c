/* An MPI program in C that reports its steps with stepwatch.h. Rank 1 hangs at step 25, unless the job has resumed.
 *
 *   mpicc -Iclients/c examples/trainers/solver.c -o solver && stepwatch --timeout 10 mpirun -np 2 ./solver
 */

#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

#include "stepwatch.h"

#define CHECKPOINT "solver-example.txt"

static void save(int step, double value) {
  FILE *checkpoint = fopen(CHECKPOINT, "w");
  if (!checkpoint) return;
  fprintf(checkpoint, "%d %.17g\n", step, value);
  fclose(checkpoint);
}

int main(int argc, char **argv) {
  int rank;
  int start = 0;
  double value = 1;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  FILE *checkpoint = fopen(CHECKPOINT, "r");
  if (checkpoint) {
    if (fscanf(checkpoint, "%d %lf", &start, &value) != 2) MPI_Abort(MPI_COMM_WORLD, 1);
    fclose(checkpoint);
  }
  for (int step = start + 1; step <= 40; step++) {
    if (step == 25 && rank == 1 && start == 0) pause();
    value *= 0.45;
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    stepwatch_beat(step);
    if (step % 10 == 0 && rank == 0) save(step, value);
  }
  puts("finished at step 40");
  return MPI_Finalize();
}
