"""Trains a small GPT-2 on two NCCL ranks that share one GPU, to time a restart. scripts/gpu-check.sh runs it.

    stepwatch --warm-restart --timeout 3 --startup-timeout 120 torchrun --nproc-per-node 2 warm_restart.py FOLDER

In the first attempt, rank 1 hangs after a checkpoint, once the file FOLDER/hang exists. Rank 0 prints a digest of the
final weights, which must be the same however the job was restarted.
"""

from __future__ import annotations

import hashlib
import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import GPT2Config, GPT2LMHeadModel

import stepwatch

STEPS = 20
SAVE_AT = 10


def hang_when_told(folder: Path, rank: int) -> None:
    while not (folder / "hang").exists():
        with stepwatch.phase("waiting"):  # Each new phase counts as progress.
            time.sleep(0.1)
    if rank == 1:
        threading.Event().wait()


def main(folder: Path) -> None:
    rank = int(os.environ["RANK"])
    # NCCL allows two ranks on one GPU only if each rank seems to be on a host of its own.
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(NCCL_IB_DISABLE="1", NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")
    dist.init_process_group("nccl", device_id=torch.device("cuda", 0))

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=256, n_embd=128, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    checkpoint = folder / "checkpoint.pt"
    has_resumed = checkpoint.exists()
    if has_resumed:
        model.load_state_dict(torch.load(checkpoint))
    parallel = DistributedDataParallel(model)

    for step in range(SAVE_AT + 1 if has_resumed else 1, STEPS + 1):
        torch.manual_seed(2 * step + rank)
        tokens = torch.randint(256, (4, 32), device="cuda")
        optimizer.zero_grad()
        parallel(tokens, labels=tokens).loss.backward()
        optimizer.step()
        if step == SAVE_AT:
            if rank == 0:
                torch.save(model.state_dict(), checkpoint)
            hang_when_told(folder, rank)
    if rank == 0:
        weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
        print("weights", hashlib.sha256(repr(weights).encode()).hexdigest()[:16], flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
