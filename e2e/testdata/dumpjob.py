"""A job for "stepwatch dump --job". It waits until the test opens the named pipe "done", and a signal makes it fail.

The first argument says what the last rank does meanwhile: "hang", "hide" or "exit". With "train", all ranks make steps.
With "torch" as a second argument, the other ranks wait in gloo. Otherwise they wait in wait_for_peers, which only a
rule of the user's marks as a collective.
"""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

RANK = int(os.environ.get("RANK", os.environ["SLURM_PROCID"]))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", os.environ.get("SLURM_STEP_NUM_TASKS", "1")))
PR_SET_DUMPABLE = 4
PR_SET_PTRACER = 0x59616D61


def announce() -> None:
    with Path(f"ready-{os.environ['SLURM_JOB_NAME']}").open("a") as file:
        file.write(f"{RANK}\n")


def load_batch() -> None:
    announce()
    os.close(os.open("done", os.O_RDONLY))


def wait_for_peers() -> None:
    announce()
    os.close(os.open("done", os.O_RDONLY))


def train() -> None:
    announce()
    step = 0
    while step < 1_000_000 and not Path("trained").exists():
        time.sleep(0.05)
        step += 1


def run_with_gloo() -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    dist.barrier()
    total = torch.ones(1)
    if RANK == WORLD_SIZE - 1:
        load_batch()
    else:
        announce()
    dist.all_reduce(total)
    print(f"the sum is {total.item():.0f}")
    dist.destroy_process_group()


def main() -> None:
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGCONT:
        signal.signal(number, lambda got, _: os._exit(got))
    ctypes.CDLL(None).prctl(PR_SET_PTRACER, ctypes.c_ulong(-1), 0, 0, 0)  # This lets the dump in under Yama.
    behaviour = sys.argv[1]
    if sys.argv[2:] == ["torch"]:
        run_with_gloo()
    elif behaviour == "train":
        train()
    elif RANK < WORLD_SIZE - 1:
        wait_for_peers()
    elif behaviour == "hide":
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
        load_batch()
    elif behaviour == "hang":
        load_batch()


main()
