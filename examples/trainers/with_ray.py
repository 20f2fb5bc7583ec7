"""Two Ray actors that compute gradients, which the driver averages. They share no process group.

    stepwatch --timeout 10 --startup-timeout 120 python examples/trainers/with_ray.py

Actor 1 hangs at step 25 in the first attempt, and crashes at step 35 in the second. The third attempt finishes.
"""

from __future__ import annotations

import threading
from pathlib import Path

import ray
import torch

CHECKPOINT = Path("ray-example.pt").absolute()


class Trainer:
    def __init__(self, number: int) -> None:
        torch.manual_seed(0)
        self.number = number
        self.model = torch.nn.Linear(8, 1, bias=False)
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.start = 0
        torch.seed()

    def resume(self) -> int:
        if CHECKPOINT.exists():
            self.start, weights, optimizer_state = torch.load(CHECKPOINT)
            self.model.load_state_dict(weights)
            self.optimizer.load_state_dict(optimizer_state)
        return self.start

    def load_batch(self, step: int) -> torch.Tensor:
        if self.number == 1 and (self.start, step) == (0, 25):
            threading.Event().wait()
        if self.number == 1 and (self.start, step) == (20, 35):
            raise ValueError("bad sample")
        return torch.randn(4, 8)

    def compute_gradient(self, step: int) -> torch.Tensor:
        loss = self.model(self.load_batch(step)).square().mean()
        return torch.autograd.grad(loss, self.model.weight)[0]

    def apply_gradient(self, gradient: torch.Tensor) -> None:
        self.model.weight.grad = gradient
        self.optimizer.step()

    def save(self, step: int) -> None:
        torch.save((step, self.model.state_dict(), self.optimizer.state_dict()), CHECKPOINT)


def train() -> None:
    trainers = [ray.remote(Trainer).remote(number) for number in range(2)]
    start = min(ray.get([trainer.resume.remote() for trainer in trainers]))
    for step in range(start + 1, 41):
        gradients = ray.get([trainer.compute_gradient.remote(step) for trainer in trainers])
        mean = torch.stack(gradients).mean(dim=0)
        ray.get([trainer.apply_gradient.remote(mean) for trainer in trainers])
        if step % 10 == 0:
            ray.get(trainers[0].save.remote(step))
    print(f"finished at step {step}")


if __name__ == "__main__":
    ray.init(num_cpus=2)
    train()
