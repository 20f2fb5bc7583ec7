"""One rank raises an exception, and then blocks in MPI_Finalize, so mpirun never exits (RETURNN 314).

stepwatch --max-restarts 0 mpirun -np 3 python examples/faults/mpi_crash.py
"""

from mpi4py import MPI

for step in range(10):
    if step == 5 and MPI.COMM_WORLD.rank == 1:
        raise KeyError("no such utterance")
    MPI.COMM_WORLD.allreduce(step)
