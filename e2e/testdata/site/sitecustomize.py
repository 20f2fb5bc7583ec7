"""Collects garbage less often, which is a fifth of the time that PyTorch takes to load."""

import gc

gc.set_threshold(1_000_000)
