"""Trains with FSDP or DDP, a data loader and checkpoints. It prints a digest of what it has computed and written."""

import hashlib
import os
import sys

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def main():
    strategy, steps, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    os.makedirs(folder, exist_ok=True)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 128), torch.nn.Dropout(), torch.nn.GELU(), torch.nn.Linear(128, 2))
    if strategy == "fsdp":
        fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)))
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(rank)
    data = TensorDataset(torch.randn(16 * steps, 32), torch.randn(16 * steps, 2))
    losses = []
    for step, (inputs, targets) in enumerate(DataLoader(data, batch_size=16, shuffle=True, num_workers=1)):
        loss = (model(inputs) - targets).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step == steps // 2:
            weights, moments = get_state_dict(model, optimizer)
            state = {"weights": weights, "moments": moments}
            dcp.save(state, checkpoint_id=f"{folder}/sharded")
            dcp.load(state, checkpoint_id=f"{folder}/sharded")
            set_state_dict(model, optimizer, model_state_dict=state["weights"], optim_state_dict=state["moments"])
    result = {"losses": torch.tensor(losses), "random": torch.get_rng_state()}
    torch.save(result, f"{folder}/{rank}.pt")
    safetensors.torch.save_file(torch.load(f"{folder}/{rank}.pt"), f"{folder}/{rank}.safetensors")
    with open(f"{folder}/{rank}.safetensors", "rb") as file:
        os.write(1, f"rank {rank}: {losses[-1]!r} {digest(file.read())}\n".encode())
    dist.barrier()
    dist.destroy_process_group()


main()
