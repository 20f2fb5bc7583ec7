"""Two forked ranks train until one of them hangs after step 7. The argument names what is special about the job."""

import os
import shutil
import signal
import subprocess
import sys
import threading

import torch
import torch._dynamo
import torch.distributed as dist

import stepwatch

CASE = sys.argv[1]
if os.environ["STEPWATCH_ATTEMPT"] == "2":
    sys.exit(124)
RANK = 0 if os.fork() else 1
CULPRIT = 0 if CASE in ("rank-0-hangs", "only-rank-0-saves") else 1
dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=RANK, world_size=2)


def hang():
    threading.Event().wait()


class StuckOptimizer(torch.optim.SGD):
    def step(self):
        super().step()
        dist.all_reduce(torch.ones(1))


torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
parallel = model if CASE in ("own-shards", "own-all-reduce") else torch.nn.parallel.DistributedDataParallel(model)
if CASE == "compiled":
    parallel = torch.compile(parallel, backend="eager")
if CASE == "zero":
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
elif CASE == "mid-update":
    optimizer = StuckOptimizer(model.parameters(), lr=0.1)
else:
    optimizer = torch.optim.Adam(model.parameters())


def state(step):
    weights = [value.tolist() for value in model.state_dict().values()]
    return {"step": step, "weights": weights, "random": torch.get_rng_state().tolist()}


def save(step):
    if CASE == "only-rank-0-saves" and RANK != 0:
        return
    dist.barrier()
    if CASE == "collective":
        dist.all_reduce(torch.ones(1))
    torch.save(state(step), "model.pt")
    with open("notes.txt", "w") as notes:
        notes.write("new")
    os.makedirs("new/folder")
    os.rename("renamed", "new/folder/renamed")
    os.remove("removed")
    os.remove("old/inner/file")
    os.rmdir("old/inner")
    shutil.rmtree("old")
    if CASE == "raises":
        raise OSError("the disk is on fire")
    if CASE == "hangs":
        hang()
    if CASE == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    print(f"rank {RANK} saves step {step}; same state: {state(step) == state_after_step}", flush=True)


functions = {"loop-variable": lambda: save(step), "micro-batches": lambda: save(batch_index)}
stepwatch.on_rescue(functions.get(CASE, save))
scaler = torch.amp.GradScaler("cpu", enabled=CASE == "skipped-step")
batch_index = 0

for step in range(1, 10**9):
    is_last = step == 8 and CASE != "running"
    if CASE == "running" and step == 8 and RANK == 0:
        subprocess.Popen(["stepwatch", "restart"], stdout=subprocess.DEVNULL)
    if is_last and RANK == CULPRIT and CASE not in ("mid-update", "after-update"):
        hang()
    if CASE == "barrier-at-top":
        dist.barrier()
    if CASE == "beats-from-0":
        stepwatch.beat(step - 1)
    optimizer.zero_grad()
    if CASE == "numbered-beats":  # A micro-batch, which repeats the last step's beat.
        with parallel.no_sync():
            parallel(torch.randn(8, 4)).mean().backward()
        stepwatch.beat(100 + step - 1)
    batch_index += 3
    overflow = float("inf") if CASE == "skipped-step" and step == 7 else 1
    scaler.scale(overflow * parallel(torch.randn(8, 4) + RANK).square().mean()).backward()
    if CASE == "own-all-reduce":
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
    if CASE == "own-shards":
        dist.barrier()
    if is_last and RANK == CULPRIT and CASE == "mid-update":
        hang()
    scaler.step(optimizer)
    scaler.update()
    if CASE == "not-finite" and step == 7:
        optimizer.state[model[0].weight]["exp_avg"][1, 1] = float("inf")
    if CASE == "loop-variable" and step == 5:
        torch.save(state(step), f"own-{RANK}.pt")
    if CASE == "numbered-beats":
        stepwatch.beat(100 + step)
    state_after_step = state(100 + step if CASE == "numbered-beats" else step)
    if CASE == "after-update":
        if is_last and RANK == CULPRIT:
            hang()
        dist.barrier()
