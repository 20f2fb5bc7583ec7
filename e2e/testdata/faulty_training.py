"""A silent PyTorch training that hangs at step 25 of its first attempt, and crashes at step 35 of its second.

It prints its PYTHONPATH without stepwatch's entries. Under torchrun, the faults are those of the last rank.
"""

import os
import threading

import torch
import torch.distributed as dist

if "RANK" in os.environ:
    dist.init_process_group("gloo")
rank = int(os.environ.get("RANK", "0"))
is_last_rank = rank == int(os.environ.get("WORLD_SIZE", "1")) - 1
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
start = 0
if os.path.exists("state.pt"):
    state = torch.load("state.pt", weights_only=True)
    optimizer.load_state_dict(state["optimizer"])
    start = state["step"]


def wait_for_storage():
    threading.Event().wait()


def load_batch(step):
    if is_last_rank and step == 25 and start == 0:
        reader = threading.Thread(target=wait_for_storage, daemon=True)
        reader.start()
        reader.join()
    if is_last_rank and step == 35 and start == 20:
        raise OSError("the batch is damaged")
    return torch.ones(2, 4)


for step in range(start + 1, 41):
    loss = model(load_batch(step)).sum()
    loss.backward()
    if dist.is_initialized():
        dist.all_reduce(loss)
    optimizer.step()
    if step % 10 == 0 and rank == 0:
        torch.save({"optimizer": optimizer.state_dict(), "step": step}, "state.pt")
entries = [entry for entry in os.environ.get("PYTHONPATH", "").split(":") if "stepwatch" not in entry]
print("done with", ":".join(entries), flush=True)
