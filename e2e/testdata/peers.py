"""The training on which peers_bench_test.go compares stepwatch, ft_launcher and plain torchrun.

The first attempt hangs after ten steps, and the second attempt exits after one step. Rank 0 prints the Unix time of
each milestone, with the prefix "again-" in the second attempt. The arguments can be:

    ft      Send heartbeats to ft_launcher.
    beats   Before the hang, print how many nanoseconds a heartbeat takes.
    wait    Go on stepping until the file "go-on" exists.
    steps   Before the hang, print how many milliseconds a step with some work takes.
    cuda    Keep the parameter on a GPU.
"""

import os
import sys
import time

TIMED_BEATS = 20000
TIMED_STEPS = 1000

rank = int(os.environ["RANK"])
world_size = int(os.environ["WORLD_SIZE"])
uses_ft_launcher = "ft" in sys.argv
is_restart = os.path.exists("hung")


def print_milestone(name):
    if rank == 0:
        print(f"again-{name}" if is_restart else name, time.time(), flush=True)


print_milestone("started")

# The imports come late, because their duration is one of the measurements.
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

device = "cuda" if "cuda" in sys.argv else "cpu"
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True, device=device)], lr=1)
if uses_ft_launcher:
    import nvidia_resiliency_ext.fault_tolerance as ft
print_milestone("imported")

dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store{is_restart}", rank=rank, world_size=world_size)
if uses_ft_launcher:
    client = ft.RankMonitorClient()
    client.init_workload_monitoring()

for _ in range(10):
    dist.all_reduce(torch.ones(1))
    optimizer.step()
    if uses_ft_launcher:
        client.send_heartbeat()
    if is_restart:
        print_milestone("stepped")
        sys.exit()

while "wait" in sys.argv:
    may_go_on = torch.tensor([os.path.exists("go-on")], dtype=torch.int)
    dist.broadcast(may_go_on, 0)
    optimizer.step()
    if may_go_on:
        break
    time.sleep(0.1)

if "steps" in sys.argv:
    matrix = torch.rand(512, 512)
    durations = []
    for _ in range(TIMED_STEPS):
        start = time.perf_counter()
        dist.all_reduce((matrix @ matrix).sum())
        optimizer.step()
        durations.append(time.perf_counter() - start)
    if rank == 0:
        print("ms", sum(durations) / TIMED_STEPS * 1000, flush=True)

if "beats" in sys.argv and rank == 0:
    if uses_ft_launcher:
        beat = client.send_heartbeat
    else:
        from stepwatch import beat
    start = time.perf_counter()
    for _ in range(TIMED_BEATS):
        beat()
    print("ns", (time.perf_counter() - start) / TIMED_BEATS * 1e9, flush=True)

print_milestone("hung")
open("hung", "w").close()
# Rank 0 waits in a collective that rank 1 never joins.
if rank == 0:
    dist.all_reduce(torch.ones(1))
time.sleep(600)
