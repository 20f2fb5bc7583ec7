"""An ordinary DistributedDataParallel training on the CPU. The script does not use stepwatch itself.

    stepwatch --timeout 5 torchrun --nproc-per-node 2 examples/ddp/train.py

The last rank hangs at step 25, unless the training has resumed from a checkpoint. With --no-hang no rank hangs.
Either way the script prints the same digest of its final weights.
"""

from __future__ import annotations

import argparse
import hashlib
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

STEPS = 50
SAVE_EVERY = 10
HANG_AT = 25


def load_batch(step: int, hang: bool) -> tuple[torch.Tensor, torch.Tensor]:
    if hang:
        threading.Event().wait()
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    inputs = torch.randn(32, 8, generator=generator)
    return inputs, inputs.sin().sum(dim=1, keepdim=True)


def train(checkpoint: Path, may_hang: bool) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    start = 0
    if checkpoint.exists():
        state = torch.load(checkpoint)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        start = state["step"]
        may_hang = False

    parallel = DistributedDataParallel(model)
    is_last_rank = dist.get_rank() == dist.get_world_size() - 1
    for step in range(start + 1, STEPS + 1):
        inputs, targets = load_batch(step, hang=may_hang and is_last_rank and step == HANG_AT)
        loss = nn.functional.mse_loss(parallel(inputs), targets)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        if step % SAVE_EVERY == 0 and dist.get_rank() == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, checkpoint.with_suffix(".new"))
            checkpoint.with_suffix(".new").replace(checkpoint)
            print(f"saved step {step}, loss {loss.item():.4f}", flush=True)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, default=Path("ddp-example.pt"))
    parser.add_argument("--no-hang", action="store_true")
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    model = train(arguments.checkpoint, may_hang=not arguments.no_hang)
    if dist.get_rank() == 0:
        weights = nn.utils.parameters_to_vector(model.parameters()).tolist()
        print("weights", hashlib.sha256(repr(weights).encode()).hexdigest()[:16], flush=True)
        arguments.checkpoint.unlink()  # The next run should start from the beginning.
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
