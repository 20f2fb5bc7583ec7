"""A training on two ranks that meets one random fault in each attempt. warm_campaign_test.go runs it.

The arguments are the number of faults, the random seed, and "unbroken" for the run without faults. Each attempt makes
STEPS_PER_ATTEMPT steps that are saved, and then fails at a random moment within the next step.
"""

import hashlib
import os
import random
import signal
import sys
import threading

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

STEPS_PER_ATTEMPT = 3
FAULTS = {
    "a hang": lambda: threading.Event().wait(),
    "an exception": lambda: 1 / 0,
    "a sudden exit": lambda: os._exit(5),
    "a segmentation fault": lambda: os.kill(os.getpid(), signal.SIGSEGV),
    "a killed rank": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "a stopped rank": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "a killed launcher": lambda: (os.kill(os.getppid(), signal.SIGKILL), threading.Event().wait()),
}
MOMENTS = ("forward", "backward", "update")

fault_count, seed = map(int, sys.argv[1:3])
is_unbroken = "unbroken" in sys.argv
attempt = int(os.environ.get("STEPWATCH_ATTEMPT", 1))
rank = int(os.environ["RANK"])
plan = random.Random(seed * 10000 + attempt)
# The first attempts go through all faults, so that a short campaign has each.
fault = list(FAULTS)[attempt - 1] if attempt <= len(FAULTS) else plan.choice(list(FAULTS))
faulty_rank = plan.randrange(2)
faulty_moment = plan.choice(MOMENTS)


def reach(step, moment):
    if is_unbroken or attempt > fault_count or (step, moment) != (attempt * STEPS_PER_ATTEMPT + 1, faulty_moment):
        return
    import faults

    # The test measures stepwatch and the standby while an attempt waits here.
    open(f"waiting-{attempt}", "w").close()
    faults.wait_until(lambda: not os.path.exists(f"hold-{attempt}"))
    dist.barrier()
    if rank == faulty_rank:
        FAULTS[fault]()


with open("unseeded", "a") as file:
    file.write(f"{random.random()}\n{np.random.rand()}\n{torch.rand(1, dtype=torch.float64).item()}\n")
    file.write(f"{torch.initial_seed()}\n")
with open("threads", "a") as file:
    file.write(f"{torch.get_num_threads()}\n")

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(0.1), torch.nn.Tanh(), torch.nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
checkpoint = "unbroken.pt" if is_unbroken else "checkpoint.pt"
start = 0
if os.path.exists(checkpoint):
    state = torch.load(checkpoint, weights_only=True)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    start = state["step"]
parallel = DistributedDataParallel(model)
if rank == 0:
    with open(f"modules-{attempt}", "w") as file:
        for name in sorted(name for name in sys.modules if name.partition(".")[0] in ("torch", "numpy", "sympy")):
            parent, _, child = name.rpartition(".")
            print(name, child in getattr(sys.modules.get(parent), "__dict__", {}), file=file)

for step in range(start + 1, (fault_count + 1) * STEPS_PER_ATTEMPT + 1):
    torch.manual_seed(2 * step + rank)
    inputs = torch.randn(32, 8)
    reach(step, "forward")
    loss = torch.nn.functional.mse_loss(parallel(inputs), inputs.sin().sum(dim=1, keepdim=True))
    optimizer.zero_grad()
    reach(step, "backward")
    loss.backward()
    reach(step, "update")
    optimizer.step()
    if step % STEPS_PER_ATTEMPT == 0:
        if rank == 0:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, "new.pt")
            os.replace("new.pt", checkpoint)
        dist.barrier()

if rank == 0:
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    print("weights", hashlib.sha256(repr(weights).encode()).hexdigest(), flush=True)
dist.destroy_process_group()
