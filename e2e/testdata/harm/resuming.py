"""Saves and resumes by the method that its first argument names.

Each attempt is shorter than the one before. The second argument is the number of the first attempt that does not fail.
With "starting-over" the job loads pretrained weights, but never its own checkpoints.
"""

import glob
import os
import sys
import warnings

import torch

warnings.simplefilter("ignore")
method = sys.argv[1]
attempt = int(os.environ["STEPWATCH_ATTEMPT"])
model = torch.nn.Linear(4, 4)
optimizer = (torch.optim.AdamW if method.startswith("dcp") else torch.optim.SGD)(model.parameters(), lr=0.01)

if method.startswith("dcp"):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def state():
        weights, moments = get_state_dict(model, optimizer)
        return {"weights": weights, "moments": moments}

    def save(name):
        dcp.save(state(), checkpoint_id=name)

    def load(name):
        loaded = state()
        dcp.load(loaded, checkpoint_id=name)
        if method != "dcp-in-place":
            set_state_dict(model, optimizer, model_state_dict=loaded["weights"], optim_state_dict=loaded["moments"])

elif method in ("safetensors", "starting-over"):
    import safetensors.torch

    def save(name):
        safetensors.torch.save_file(model.state_dict(), name)

    def load(name):
        with safetensors.safe_open(name, framework="pt") as file:
            assert isinstance(file, safetensors.safe_open)
            model.weight.data.copy_(file.get_tensor("weight"))

    if not os.path.exists("pretrained"):
        save("pretrained")
    load("pretrained")

else:  # The method is "custom", and the hook can see neither the save nor the load.

    def save(name):
        open(name, "w").close()

    def load(name):
        pass


step = 0
checkpoints = sorted(glob.glob("step-*"))
if checkpoints and method != "starting-over":
    load(checkpoints[-1])
    step = int(checkpoints[-1].removeprefix("step-"))
for _ in range(50 if method == "starting-over" else 60 - 10 * attempt):
    model(torch.randn(2, 4)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    step += 1
    if step % 10 == 0:
        save(f"step-{step:03}")
if attempt < int(sys.argv[2]):
    raise RuntimeError("a passing fault")
