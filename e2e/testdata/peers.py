"""The training on which stepwatch, ft_launcher and plain torchrun are compared. It prints the times of its life."""

import os
import sys
import time


def say(what, value=None):
    if os.environ["RANK"] == "0":
        print(what, time.time() if value is None else value, flush=True)


second = os.path.exists("hung")
say("again-started" if second else "started")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True, device="cuda" if "cuda" in sys.argv else "cpu")], lr=1)
if "ft" in sys.argv:
    import nvidia_resiliency_ext.fault_tolerance as ft
say("again-imported" if second else "imported")
dist.init_process_group(
    "gloo", init_method=f"file://{os.getcwd()}/store{second}", rank=int(os.environ["RANK"]), world_size=2
)
if "ft" in sys.argv:
    client = ft.RankMonitorClient()
    client.init_workload_monitoring()

for _ in range(10):
    dist.all_reduce(torch.ones(1))
    optimizer.step()
    if "ft" in sys.argv:
        client.send_heartbeat()
    if second:
        say("again-stepped")
        sys.exit()

if "beats" in sys.argv and os.environ["RANK"] == "0":
    if "ft" in sys.argv:
        beat = client.send_heartbeat
    else:
        from stepwatch import beat
    start = time.perf_counter()
    for _ in range(20000):
        beat()
    say("ns", (time.perf_counter() - start) / 20000 * 1e9)
say("hung")
open("hung", "w").close()
if os.environ["RANK"] == "0":
    dist.all_reduce(torch.ones(1))
time.sleep(600)
