"""Trains with DistributedDataParallel, and has a fault at a random moment in each of its first attempts.

    stepwatch --timeout 2 --startup-timeout 120 torchrun --nproc-per-node 2 rescue.py FOLDER FAULTS SEED [cuda]

A timer interrupts one rank wherever it is. That rank then hangs, raises an exception or is killed. Rank 0 prints a
digest of the final weights, which must be that of a run with the same SEED, and with FAULTS=0.
"""

from __future__ import annotations

import copy
import hashlib
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import stepwatch

STEPS = 200
SAVE_EVERY = 25
RANK = int(os.environ["RANK"])


def raise_error() -> None:
    raise RuntimeError("a fault")


def hang() -> None:
    threading.Event().wait()


def die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def join(device: str) -> None:
    if device == "cpu":
        dist.init_process_group("gloo")
        return
    # NCCL allows two ranks on one GPU only if each rank seems to be on a host of its own.
    os.environ.update(NCCL_HOSTID=f"host{RANK}", NCCL_SOCKET_IFNAME="lo", CUBLAS_WORKSPACE_CONFIG=":4096:8")
    os.environ.update(NCCL_IB_DISABLE="1", NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")
    dist.init_process_group("nccl", device_id=torch.device("cuda", 0))


def main(folder: Path, faults: int, seed: int, device: str) -> None:
    join(device)
    torch.manual_seed(seed)
    layers = [nn.Linear(64, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 1)]
    model = nn.Sequential(*layers).to(device)
    average = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    parts: dict[str, Any] = {"model": model, "average": average, "optimizer": optimizer, "scheduler": scheduler}
    generator = torch if device == "cpu" else torch.cuda
    checkpoint = folder / "checkpoint.pt"
    step = 0

    def save(path: Path = checkpoint) -> None:
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save({**state, "step": step, "random": generator.get_rng_state()}, path)

    stepwatch.on_rescue(save)
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        generator.set_rng_state(saved["random"])  # All ranks have the same seed, and so the same state.
        step = saved["step"]
    parallel = nn.parallel.DistributedDataParallel(model)

    attempt = int(os.environ.get("STEPWATCH_ATTEMPT", 1))
    fault_random = random.Random(f"{seed} {attempt}")
    faulty_rank = fault_random.randrange(dist.get_world_size())
    fault = fault_random.choice([hang, hang, raise_error, die])
    fault_step = step + fault_random.randint(4, (STEPS - 20) // max(faults, 1)) if attempt <= faults else None

    def on_timer(_number: int, frame: FrameType | None) -> None:
        if frame is not None and frame.f_code.co_name == "synchronize":  # A hang here would look like one of the GPU.
            signal.setitimer(signal.ITIMER_REAL, fault_random.uniform(0.0001, 0.001))
        else:
            fault()

    signal.signal(signal.SIGALRM, on_timer)

    step_time = 0.0
    while step < STEPS:
        began = time.monotonic()
        if RANK == faulty_rank and step == fault_step:
            signal.setitimer(signal.ITIMER_REAL, fault_random.uniform(0.01, 1) * step_time)
        batch = torch.randn(32, 64, generator=torch.Generator().manual_seed(1000 * step + RANK)).to(device)
        loss = (parallel(batch) - batch[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        with torch.no_grad():
            for averaged, current in zip(average.parameters(), model.parameters()):
                averaged.lerp_(current, 0.1)
        step += 1
        if RANK == 0 and step % SAVE_EVERY == 0:
            save(folder / "new.pt")
            os.replace(folder / "new.pt", checkpoint)
        step_time = time.monotonic() - began

    if RANK == 0:
        weights = nn.utils.parameters_to_vector([*model.parameters(), *average.parameters()]).tolist()
        state = weights, model.state_dict()["1.num_batches_tracked"].item(), scheduler.get_last_lr()
        print("weights", hashlib.sha256(repr(state).encode()).hexdigest()[:16], flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4] if len(sys.argv) > 4 else "cpu")
