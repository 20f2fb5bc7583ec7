"""Names the packages that get special treatment."""

from __future__ import annotations

import sys

from .description import INSTALLATION_FOLDERS, package_of, paths_of

# The imports of these packages are known to work in a standby. They are held to the rules that can be checked exactly,
# but not to the heuristics that apply to all other packages. docs/warm-restarts-reference.md lists both kinds.
TRUSTED_PACKAGES = frozenset(
    "accelerate cuda functorch huggingface_hub jax jaxlib joblib mpmath numpy nvidia rich scipy sympy torch "
    "torchgen tqdm transformers triton typing_extensions".split()
)

# Importing these modules joins the running job, so the standby must not even try.
NEVER_PRELOADED = ("mpi4py.MPI", "horovod")

# These programs only start ranks. They share the ranks' standby even if the ranks have other variables, such as the
# OMP_NUM_THREADS that torchrun gives them.
LAUNCHERS = (
    "torchrun",
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate",
    "accelerate-launch",
    "accelerate.commands.launch",
)


def is_trusted(module_name: str) -> bool:
    """Return whether a module belongs to one of TRUSTED_PACKAGES, or to the standard library."""
    package = package_of(module_name)
    return package in TRUSTED_PACKAGES or is_standard_library(package)


def is_standard_library(package: str) -> bool:
    """Return whether a package that is loaded has come with Python."""
    paths = paths_of(sys.modules.get(package))
    return not any(folder in path for path in paths for folder in INSTALLATION_FOLDERS)
