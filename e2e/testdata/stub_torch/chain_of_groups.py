"""One of three ranks, on the stub of PyTorch. Rank 0 waits for 1 in one group, and 1 waits for 2 in another."""

import os
import sys
import time

import torch

rank = int(os.environ["RANK"])
print(sys.modules["stepwatch"].__file__, flush=True)
torch.distributed.init_process_group(rank, world_size=3)
groups = [torch.distributed.new_group([0, 1]), torch.distributed.new_group([1, 2])]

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
