"""Collects garbage less often, because collecting takes a fifth of the time that PyTorch needs to load."""

import gc

gc.set_threshold(1_000_000)
