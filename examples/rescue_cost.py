"""Measures what the offer of a rescue adds to a step, by switching it on and off within one process.

    stepwatch python examples/rescue_cost.py [cuda]

A rank that has peers waits for its GPU before each update. Two ranks on one GPU would hide that wait, so this process
only pretends to have peers.
"""

from __future__ import annotations

import statistics
import sys
import time

import torch
from torch import nn

import stepwatch
from stepwatch._rescue import tracker
from stepwatch._rescue.rescuer import rescuer

device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
tracker.world_size = lambda: 2


def compare(name: str, model: nn.Module, batch: torch.Tensor, steps: int) -> None:
    rescuer.saver = None
    stepwatch.on_rescue(print)
    saver = rescuer.saver
    assert saver, "run this under stepwatch"
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=1e-5, fused=True)
    batch = batch.to(device)

    def seconds_per_step(*, offers_rescue: bool, steps: int = steps) -> float:
        rescuer.saver = saver if offers_rescue else None
        start = time.perf_counter()
        for _ in range(steps):
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = model(batch).float().square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()
        return (time.perf_counter() - start) / steps

    seconds_per_step(offers_rescue=True, steps=40)  # The first steps also compute the digests.
    pairs = [(seconds_per_step(offers_rescue=False), seconds_per_step(offers_rescue=True)) for _ in range(7)]
    plain = statistics.median(without for without, _ in pairs)
    added = statistics.median(offered - without for without, offered in pairs)
    print(f"{name}: a step takes {1000 * plain:.2f} ms, and the offer adds {1000 * added:.2f} ms ({added / plain:.1%})")


def transformer(width: int, layers: int) -> nn.Module:
    return nn.Sequential(*[nn.TransformerEncoderLayer(width, 16, 4 * width, batch_first=True) for _ in range(layers)])


compare("one linear layer", nn.Linear(8, 8), torch.randn(4, 8), steps=500)
if device == "cuda":
    blocks = [layer for _ in range(50) for layer in (nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU())]
    compare("50 convolutions with batch norm", nn.Sequential(*blocks), torch.randn(128, 64, 32, 32), steps=30)
    compare("a transformer of 85M parameters", transformer(768, 12), torch.randn(16, 1024, 768), steps=40)
    with torch.device(device):
        large = transformer(2048, 24)
    compare("a transformer of 1.2B parameters", large, torch.randn(8, 1024, 2048), steps=8)
