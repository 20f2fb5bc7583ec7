"""Makes the tests' Python processes cheaper, without changing any library that they use.

Most of the tests' time goes into loading and unloading PyTorch.
"""

import atexit
import gc
import os
import sys

# Collecting garbage takes a fifth of the time that PyTorch needs to load, and finds next to nothing.
gc.set_threshold(20_000_000)


@atexit.register
def skip_last_collections() -> None:
    """Spare the interpreter from taking PyTorch's objects apart at its exit, which takes a second."""
    if "torch" in sys.modules and not os.environ.get("TEST_FULL_EXIT"):
        gc.freeze()


# Libraries import many optional packages if those are installed. None in sys.modules makes a package look absent.
# Triton compiles for GPUs, which no test has.
for name in ["triton", *os.environ.get("TEST_HIDDEN_MODULES", "").split()]:
    sys.modules[name] = None
