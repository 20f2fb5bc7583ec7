"""Hugging Face's Trainer, on a GPT-2 of a few thousand weights.

    stepwatch --timeout 10 --startup-timeout 120 accelerate launch --cpu examples/trainers/with_transformers.py

The last rank hangs at step 25, unless the job has resumed from a checkpoint.
"""

from __future__ import annotations

import threading
from pathlib import Path
from typing import Any

import torch
import transformers

OUTPUT = Path("transformers-example")
HAS_CHECKPOINT = any(OUTPUT.glob("checkpoint-*"))


class HangOnce(transformers.TrainerCallback):
    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == 24 and args.process_index == args.world_size - 1 and not HAS_CHECKPOINT:
            threading.Event().wait()


if __name__ == "__main__":
    config = transformers.GPT2Config(
        vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    trainer = transformers.Trainer(
        transformers.GPT2LMHeadModel(config),
        transformers.TrainingArguments(str(OUTPUT), max_steps=40, save_steps=10, use_cpu=True, report_to=[]),
        train_dataset=[{"input_ids": row, "labels": row} for row in torch.randint(32, (256, 8))],
        callbacks=[HangOnce()],
    )
    trainer.train(resume_from_checkpoint=HAS_CHECKPOINT)
    print(f"finished at step {trainer.state.global_step}")
