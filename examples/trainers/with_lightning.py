"""Lightning, with its own launcher and a progress bar that prints nothing to a file.

    stepwatch --timeout 10 --startup-timeout 120 python examples/trainers/with_lightning.py

Rank 1 hangs at step 25, unless the job has resumed from a checkpoint.
"""

from __future__ import annotations

import threading
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, RichProgressBar
from torch.utils.data import DataLoader, TensorDataset

CHECKPOINT = Path("lightning-example/last.ckpt")
HAS_CHECKPOINT = CHECKPOINT.exists()


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        if self.global_step == 24 and self.global_rank == 1 and not HAS_CHECKPOINT:
            threading.Event().wait()
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[0][:, :1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    callbacks = [ModelCheckpoint(CHECKPOINT.parent, save_last=True), RichProgressBar()]
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=4, logger=False, callbacks=callbacks
    )
    data = DataLoader(TensorDataset(torch.randn(80, 8)), batch_size=4)
    trainer.fit(Model(), data, ckpt_path=CHECKPOINT if HAS_CHECKPOINT else None)
    print(f"finished at step {trainer.global_step}")
