"""A PyTorch training that submitit runs as a Slurm job. Start this driver without stepwatch:

    python examples/trainers/with_submitit.py

Only the executor names stepwatch. The job hangs at step 25, and after the restart it crashes at step 35. The driver
sees neither failure, and gets the result of the third attempt.
"""

from __future__ import annotations

import shlex
import sys
import threading
from pathlib import Path

import submitit


def train(checkpoint: Path) -> str:
    import torch  # The driver has no need of PyTorch.

    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.Adam(model.parameters())
    start = 0
    if checkpoint.exists():
        state = torch.load(checkpoint)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        start = state["step"]
    for step in range(start + 1, 41):
        if step == 25 and start == 0:
            threading.Event().wait()
        if step == 35 and start == 20:
            raise OSError("the batch is damaged")
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
        if step % 10 == 0:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, checkpoint)
    return "finished at step 40"


if __name__ == "__main__":
    python = f"stepwatch --timeout 5 --startup-timeout 10m {shlex.quote(sys.executable)}"
    executor = submitit.AutoExecutor(folder="submitit-logs", slurm_python=python)
    executor.update_parameters(timeout_min=20)
    job = executor.submit(train, Path("submitit-example.pt").absolute())
    print(job.result())
