"""Captures a training step in a CUDA graph and replays it. The native half of the graph is a stand-in."""

from unittest import mock

import torch

torch.cuda.graphs.super = mock.MagicMock
torch.cuda.is_current_stream_capturing = lambda: False
graph = mock.MagicMock(spec=torch.cuda.CUDAGraph)
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
for _ in range(3):
    optimizer.step()
torch.cuda.CUDAGraph.capture_begin(graph)
with mock.patch("torch.cuda.is_current_stream_capturing", return_value=True):
    optimizer.step()
torch.cuda.CUDAGraph.capture_end(graph)
for _ in range(100):
    torch.cuda.CUDAGraph.replay(graph)
optimizer.step()
