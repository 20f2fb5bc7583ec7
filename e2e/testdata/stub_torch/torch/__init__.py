"""A stub of the few parts of PyTorch that the hook watches and asks. It loads in milliseconds."""

from . import _C, distributed, optim

__all__ = ["_C", "distributed", "optim"]
