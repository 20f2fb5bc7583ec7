"""One of three ranks, on the stub of PyTorch. Rank 0 waits for 1 in one group, and 1 waits for 2 in another."""

import os
import sys
import time

import torch

rank = int(os.environ["RANK"])
print(sys.modules["stepwatch"].__file__, flush=True)
world = int(os.environ["WORLD_SIZE"])
torch.distributed.init_process_group(rank, world_size=world)
remote_ranks = range(3, world)  # No process is started for these ranks.
groups = [torch.distributed.new_group([0, 1, *remote_ranks]), torch.distributed.new_group([1, 2, *remote_ranks])]

# No rank steps before all have started, so that a slow start cannot use up the timeout.
open(f"started{rank}", "w").close()
while not all(os.path.exists(f"started{other}") for other in range(3)):
    time.sleep(0.01)

optimizer = torch.optim.Optimizer()
for _ in range(5):
    optimizer.step()
if rank == 2:
    time.sleep(600)
torch.distributed.all_reduce(groups[rank])
