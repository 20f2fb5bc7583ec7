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

RANKS = 3
STEPS = 60
SAVE_EVERY = 10
HANG_AT = 34
TRUE_WEIGHTS = [2.0, -3.0, 0.5, 1.0]
# A message between two ranks holds the gradient, and then the loss.
MESSAGE = struct.Struct(f"{len(TRUE_WEIGHTS) + 1}d")
CHECKPOINT = Path(__file__).with_name("checkpoint.json")


def load_shard(rank: int, step: int, hang: bool = False) -> list[list[float]]:
    if hang:
        print(f"rank {rank}: the data server has stopped answering", flush=True)
        server, _client = socket.socketpair()
        server.recv(1)
    generator = random.Random(step * RANKS + rank)
    return [[generator.gauss(0, 1) for _ in TRUE_WEIGHTS] for _ in range(32)]


def gradient_and_loss(weights: list[float], shard: list[list[float]]) -> list[float]:
    errors = [sum((w - t) * x for w, t, x in zip(weights, TRUE_WEIGHTS, row)) for row in shard]
    gradient = [sum(2 * e * row[i] for e, row in zip(errors, shard)) for i in range(len(weights))]
    return [value / len(shard) for value in [*gradient, sum(e * e for e in errors)]]


def mean(vectors: list[list[float]]) -> list[float]:
    return [sum(column) / RANKS for column in zip(*vectors)]


def update(weights: list[float], gradient: list[float]) -> list[float]:
    return [weight - 0.05 * slope for weight, slope in zip(weights, gradient)]


def all_reduce(own: list[float], connections: list[socket.socket | None]) -> list[float]:
    """Return the mean of all ranks' vectors. There is a connection for each rank, and this rank's own is None."""
    for connection in connections:
        if connection is not None:
            connection.sendall(MESSAGE.pack(*own))
    vectors = []
    for connection in connections:
        if connection is None:
            vectors.append(own)
        else:
            vectors.append(list(MESSAGE.unpack(connection.recv(MESSAGE.size, socket.MSG_WAITALL))))
    return mean(vectors)


def train(rank: int, connections: list[socket.socket | None]) -> list[float]:
    start = 0
    weights = [0.0] * len(TRUE_WEIGHTS)
    if CHECKPOINT.exists():
        start, weights = json.loads(CHECKPOINT.read_text())
    if start and rank == 0:
        print(f"resuming after step {start}", flush=True)
    for step in range(start + 1, STEPS + 1):
        shard = load_shard(rank, step, hang=rank == 1 and step == HANG_AT and start == 0)
        *gradient, loss = all_reduce(gradient_and_loss(weights, shard), connections)
        weights = update(weights, gradient)
        stepwatch.beat(step)
        if step % SAVE_EVERY == 0 and rank == 0:
            CHECKPOINT.with_suffix(".new").write_text(json.dumps([step, weights]))
            CHECKPOINT.with_suffix(".new").replace(CHECKPOINT)
            print(f"step {step}: loss {loss:.6f}, saved", flush=True)
        time.sleep(0.04)  # This makes the training slow enough to watch.
    return weights


def train_in_one_process() -> list[float]:
    """Return the weights that a training without any hang or restart reaches."""
    weights = [0.0] * len(TRUE_WEIGHTS)
    for step in range(1, STEPS + 1):
        *gradient, _loss = mean([gradient_and_loss(weights, load_shard(rank, step)) for rank in range(RANKS)])
        weights = update(weights, gradient)
    return weights


def launch() -> int:
    """Do what torchrun does: start the ranks, each connected to every other, and wait for them."""
    sockets = {}
    for low in range(RANKS):
        for high in range(low + 1, RANKS):
            sockets[low, high], sockets[high, low] = socket.socketpair()
    ranks = []
    for rank in range(RANKS):
        fds = [sockets[rank, other].fileno() if other != rank else -1 for other in range(RANKS)]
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
    are_equal = weights == train_in_one_process()
    print(f"done: the weights {'equal' if are_equal else 'DIFFER FROM'} those of an unbroken run")
    return 0 if are_equal else 1


if __name__ == "__main__":
    sys.exit(main())
