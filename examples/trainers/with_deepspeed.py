"""DeepSpeed's ZeRO, with its own launcher and its own checkpoints, on the CPU.

    export DS_ACCELERATOR=cpu
    stepwatch --timeout 10 --startup-timeout 300 deepspeed --num_accelerators 2 examples/trainers/with_deepspeed.py

Rank 1 hangs at step 25 in the first attempt, and crashes at step 35 in the second. The third attempt finishes.
At its first start DeepSpeed compiles an extension, which takes a minute or two.
"""

from __future__ import annotations

import threading
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist

CHECKPOINTS = Path("deepspeed-example")
CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "optimizer": {"type": "Adam", "params": {"torch_adam": True}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
}


def load_batch(step: int, start: int) -> torch.Tensor:
    if dist.get_rank() == 1 and (start, step) == (0, 25):
        threading.Event().wait()
    if dist.get_rank() == 1 and (start, step) == (20, 35):
        raise ValueError("bad sample")
    return torch.randn(4, 8)


def train() -> None:
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 2))
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=CONFIG)
    if (CHECKPOINTS / "latest").exists():
        engine.load_checkpoint(CHECKPOINTS)
    start = engine.global_steps
    for step in range(start + 1, 41):
        for _ in range(engine.gradient_accumulation_steps()):
            engine.backward(engine(load_batch(step, start)).square().mean())
            engine.step()
        if step % 10 == 0:
            engine.save_checkpoint(CHECKPOINTS)
    if dist.get_rank() == 0:
        print(f"finished at step {engine.global_steps}")


if __name__ == "__main__":
    deepspeed.init_distributed("gloo")
    train()
    dist.destroy_process_group()
