"""A data-parallel training in plain Python: three ranks fit a linear model, and one of them hangs once."""

from __future__ import annotations

import json
import os
import random
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

import stepwatch

RANKS, STEPS, SAVE_EVERY, HANG_AT = 3, 60, 10, 34
TRUTH = [2.0, -3.0, 0.5, 1.0]
VECTOR = struct.Struct(f"{len(TRUTH) + 1}d")  # the gradient, then the loss
CHECKPOINT = Path(__file__).with_name("checkpoint.json")


def load_shard(rank: int, step: int, hang: bool = False) -> list[list[float]]:
    if hang:
        print(f"rank {rank}: the data server has stopped answering", flush=True)
        server, _client = socket.socketpair()
        server.recv(1)
    generator = random.Random(step * RANKS + rank)
    return [[generator.gauss(0, 1) for _ in TRUTH] for _ in range(32)]


def gradient(weights: list[float], shard: list[list[float]]) -> list[float]:
    errors = [sum((w - t) * x for w, t, x in zip(weights, TRUTH, row)) for row in shard]
    slopes = [sum(2 * e * row[i] for e, row in zip(errors, shard)) for i in range(len(weights))]
    return [value / len(shard) for value in [*slopes, sum(e * e for e in errors)]]


def mean(vectors: list[list[float]]) -> list[float]:
    return [sum(column) / RANKS for column in zip(*vectors)]


def update(weights: list[float], slopes: list[float]) -> list[float]:
    return [weight - 0.05 * slope for weight, slope in zip(weights, slopes)]


def all_reduce(own: list[float], peers: list[socket.socket | None]) -> list[float]:
    for peer in filter(None, peers):
        peer.sendall(VECTOR.pack(*own))
    return mean([list(VECTOR.unpack(peer.recv(VECTOR.size, socket.MSG_WAITALL))) if peer else own for peer in peers])


def train(rank: int, peers: list[socket.socket | None]) -> list[float]:
    start, weights = json.loads(CHECKPOINT.read_text()) if CHECKPOINT.exists() else (0, [0.0] * len(TRUTH))
    if start and rank == 0:
        print(f"resuming after step {start}", flush=True)
    for step in range(start + 1, STEPS + 1):
        shard = load_shard(rank, step, hang=(rank, step, start) == (1, HANG_AT, 0))
        *slopes, loss = all_reduce(gradient(weights, shard), peers)
        weights = update(weights, slopes)
        stepwatch.beat(step)
        if step % SAVE_EVERY == 0 and rank == 0:
            CHECKPOINT.with_suffix(".new").write_text(json.dumps([step, weights]))
            CHECKPOINT.with_suffix(".new").replace(CHECKPOINT)
            print(f"step {step}: loss {loss:.6f}, saved", flush=True)
        time.sleep(0.04)  # slow enough to watch
    return weights


def unbroken() -> list[float]:
    weights = [0.0] * len(TRUTH)
    for step in range(1, STEPS + 1):
        weights = update(weights, mean([gradient(weights, load_shard(rank, step)) for rank in range(RANKS)]))
    return weights


def launch() -> int:
    """Do what torchrun does: start the ranks, each connected to every other, and wait for them."""
    ends = {}
    for low in range(RANKS):
        for high in range(low + 1, RANKS):
            ends[low, high], ends[high, low] = socket.socketpair()
    ranks = []
    for rank in range(RANKS):
        fds = [ends[rank, other].fileno() if other != rank else -1 for other in range(RANKS)]
        environment = {**os.environ, "RANK": str(rank), "WORLD_SIZE": str(RANKS)}
        command = [sys.executable, __file__, *map(str, fds)]
        ranks.append(subprocess.Popen(command, env=environment, pass_fds=[fd for fd in fds if fd >= 0]))
    return max(abs(rank.wait()) for rank in ranks)


def main() -> int:
    if len(sys.argv) == 1:
        return launch()
    rank = int(os.environ["RANK"])
    weights = train(rank, [socket.socket(fileno=int(fd)) if fd != "-1" else None for fd in sys.argv[1:]])
    if rank != 0:
        return 0
    same = weights == unbroken()
    print(f"done: the weights {'equal' if same else 'DIFFER FROM'} those of an unbroken run")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
