"""Trains with Lightning or Hugging Face's Trainer, and resumes in that trainer's usual way.

The arguments are the trainer and the faults. A fault is RANK:STEP:WHERE, and the Nth fault strikes in attempt N.
"""

import hashlib
import os
import sys
import threading

import torch

TRAINER = sys.argv[1]
ATTEMPT = int(os.environ["STEPWATCH_ATTEMPT"])
FAULTS = [*sys.argv[2:], *[""] * ATTEMPT]
ON_GPU = torch.cuda.is_available()
if ON_GPU:  # NCCL allows two ranks on one GPU only if each rank seems to be on a host of its own.
    os.environ.update(NCCL_HOSTID="host" + os.environ["RANK"], NCCL_SOCKET_IFNAME="lo", LOCAL_RANK="0")
    os.environ.update(NCCL_IB_DISABLE="1", NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")
    torch.distributed.init_process_group("nccl", device_id=torch.device("cuda", 0))


def maybe_fail(step, where):
    place = f"{os.environ['RANK']}:{step}:"
    if FAULTS[ATTEMPT - 1] == place + where:
        threading.Event().wait()
    if FAULTS[ATTEMPT - 1] == place + "crash" and where == "step":
        raise RuntimeError("a fault")


def print_weights(model, step):
    if os.environ["RANK"] == "0":
        weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
        print(f"\nstep {step} weights", hashlib.sha256(repr(weights).encode()).hexdigest()[:16], flush=True)


def train_with_transformers():
    import transformers

    class Faults(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            maybe_fail(state.global_step, "step")

    class Trainer(transformers.Trainer):
        def _save_optimizer_and_scheduler(self, output_dir):
            maybe_fail(self.state.global_step, "save")
            super()._save_optimizer_and_scheduler(output_dir)

    transformers.set_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    config = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=0, eos_token_id=0)
    arguments = transformers.TrainingArguments(
        "out",
        max_steps=30,
        save_steps=10,
        save_total_limit=2,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        use_cpu=not ON_GPU,
        report_to=[],
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (256, 8))]
    trainer = Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=data, callbacks=[Faults()])
    os.makedirs("out", exist_ok=True)
    trainer.train(resume_from_checkpoint=transformers.trainer_utils.get_last_checkpoint("out"))
    print_weights(trainer.model, trainer.state.global_step)


def train_with_lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 1)

        def training_step(self, _batch, index):
            maybe_fail(self.global_step, "step")
            # Lightning resumes a plain loader from its start, so the data is made from the counters instead.
            seed = 1000 * self.current_epoch + 2 * index + self.global_rank
            batch = torch.randn(4, 8, generator=torch.Generator().manual_seed(seed)).to(self.device)
            return (self.layer(batch) - batch[:, :1]).square().mean()

        def validation_step(self, batch):
            maybe_fail(self.global_step, "validation")
            self.log("val_loss", self.layer(batch).mean(), sync_dist=True)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    torch.manual_seed(0)
    trainer = lightning.Trainer(
        devices=1 if ON_GPU else 2,
        num_nodes=2 if ON_GPU else 1,
        strategy="ddp",
        max_epochs=3,
        accumulate_grad_batches=2,
        logger=False,
        enable_progress_bar=False,
        num_sanity_val_steps=0,
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint("out", save_last=True)],
    )
    model = Model()
    data = torch.utils.data.DataLoader(torch.zeros(40, 8))
    trainer.fit(model, data, data, ckpt_path="last")
    print_weights(model, trainer.global_step)


{"transformers": train_with_transformers, "lightning": train_with_lightning}[TRAINER]()
