"""A job of two ranks that hangs in its first attempt, crashes in its second, and finishes in its third.

It runs in a container. The image's PYTHONPATH has imagelib and a fake torch, and the user has mounted /data.
"""

import os
import time
from pathlib import Path

import imagelib
import torch

attempt = int(os.environ["STEPWATCH_ATTEMPT"])
rank = int(os.environ["SLURM_PROCID"])
data = Path("/data")
(data / f"seen-{attempt}-{rank}").write_text(f"{imagelib.NAME} {os.path.exists(os.environ['HOME'])}")


def load_batch():
    time.sleep(600)


optimizer = torch.optim.Optimizer()
for _ in range(3):
    optimizer.step()
while not (data / f"seen-{attempt}-{1 - rank}").exists():
    optimizer.step()
    time.sleep(0.05)

if attempt == 1:
    load_batch()
if attempt == 2 and rank == 1:
    raise RuntimeError("the second attempt crashes")
if attempt == 2:
    load_batch()
