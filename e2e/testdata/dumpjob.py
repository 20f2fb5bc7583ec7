"""A job for "stepwatch dump --job". It runs until the file "done" exists, and fails if it gets a signal.

The argument names what the last rank does meanwhile: "hang", "exit" or "train". With "torch" as a second argument the
ranks use gloo. Otherwise they wait for each other in a function that only a rule of the user's marks as a collective.
"""

import os
import signal
import sys
import time
from pathlib import Path

RANK = int(os.environ.get("RANK", os.environ["SLURM_PROCID"]))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", os.environ.get("SLURM_STEP_NUM_TASKS", "1")))
JOB = os.environ["SLURM_JOB_ID"]


def load_batch() -> None:
    """Blocks until the test opens the named pipe "done" for writing."""
    os.close(os.open("done", os.O_RDONLY))


def wait_for_peers() -> None:
    os.close(os.open("done", os.O_RDONLY))


def train() -> None:
    step = 0
    while step < 1_000_000 and not Path("trained").exists():
        time.sleep(0.05)
        step += 1


def main() -> None:
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGCONT:
        signal.signal(number, lambda got, _: os._exit(got))
    behaviour = sys.argv[1]
    uses_torch = sys.argv[2:] == ["torch"]
    if uses_torch:
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        dist.barrier()
    Path(f"ready-{JOB}-{RANK}").touch()

    is_last = RANK == WORLD_SIZE - 1
    if behaviour == "train":
        train()
    elif is_last and behaviour == "hang":
        load_batch()
    elif not is_last and not uses_torch:
        wait_for_peers()
    if uses_torch:
        total = torch.ones(1)
        dist.all_reduce(total)
        print(f"the sum is {total.item():.0f}")
        dist.destroy_process_group()


main()
