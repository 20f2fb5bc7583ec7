"""Says which environment variables matter to an import."""

from __future__ import annotations

import mmap
import os
import re
from types import CodeType, FrameType

# These variables differ between ranks or between attempts. The standby has none of them, so that no import can join the
# running job, and a module that reads one is not preloaded.
PER_PROCESS = re.compile(
    r"""
    (LOCAL_|GROUP_|ROLE_|NODE_|CROSS_)?RANK | MASTER_(ADDR|PORT) | TORCHELASTIC_.*
    | (OMPI|PMI|PMIX|MV2_COMM|JSM_NAMESPACE)_.* | MPI_LOCALRANKID
    | SLURM_(PROCID|LOCALID|NODEID|GTIDS|TASK_PID|STEP_?ID|STEP_LAUNCHER_PORT|SRUN_COMM_PORT|CPU_BIND.*|MPI_TYPE)
    | STEPWATCH_(SOCKET|ATTEMPT|IMPORTS) | NCCL_RAS_ADDR | CUDA_COREDUMP_(PIPE|FILE) | PYTHONPATH
    """,
    re.VERBOSE,
)
# A loop over all variables that looks for a prefix of one of these names would find a variable of PER_PROCESS.
PER_PROCESS_EXAMPLES = ("RANK", "LOCAL_RANK", "MASTER_PORT", "TORCHELASTIC_", "OMPI_", "PMI_", "PMIX_", "SLURM_PROCID")

# The interpreter, the dynamic linker or the C library reads these variables as a process starts.
READ_AT_START = re.compile(r"PYTHON(?!PATH$|UNBUFFERED$|_EXEC$).*|LD_.*|LANG|LC_.*|TZ|MALLOC_.*|GLIBC_TUNABLES")

# The standby cannot see which variables native code reads. These are the variables that the libraries of the trusted
# packages, and the libraries for threads and linear algebra, may read as they are loaded.
READ_BY_NATIVE_CODE = re.compile(
    r"(?!PYTORCH_NVML_BASED_CUDA_CHECK$)"  # Lightning sets this for its children. Only Python reads it, at each call.
    r"(OMP|GOMP|KMP|MKL|OPENBLAS|GOTO|BLIS|NUMEXPR|TBB|DNNL|ONEDNN|NPY|NUMPY|ATEN|C10|TORCH|PYTORCH|GLOG|TF|XLA)_.*"
)

# A larger file is not searched for names, so every variable counts as one that it reads.
MAX_SEARCHED_SIZE = 256 << 20


def without_per_process(environment: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not PER_PROCESS.fullmatch(name)}


def parse_environment(entries: bytes) -> dict[str, str]:
    """Parse the format of /proc/PID/environ."""
    pairs = (entry.partition("=") for entry in os.fsdecode(entries).split("\0"))
    return {name: value for name, _, value in pairs if name}


def differing_variables(first: dict[str, str], second: dict[str, str]) -> list[str]:
    """Name the variables that differ, except those of PER_PROCESS, on which no preloaded module depends."""
    names = {name for name, _ in first.items() ^ second.items()}
    return sorted(name for name in names if not PER_PROCESS.fullmatch(name))


def prefixes_sought_by(frame: FrameType) -> tuple[str, ...]:
    """Return the upper-case string constants and locals of a function that calls startswith."""
    codes = [frame.f_code, *(constant for constant in frame.f_code.co_consts if isinstance(constant, CodeType))]
    if not any("startswith" in code.co_names for code in codes):
        return ()
    values = [*frame.f_locals.values(), *(constant for code in codes for constant in code.co_consts)]
    return tuple(value for value in values if type(value) is str and re.fullmatch("[A-Z][A-Z0-9_]+", value))


def variable_names_in(library: str) -> set[str] | None:
    """Return the words in a native library that may name variables which it reads, or None if that is unknown."""
    try:
        if os.path.getsize(library) > MAX_SEARCHED_SIZE:
            return None
        with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            if content.find(b"getenv\0") < 0:
                return set()
            return {word.decode() for word in re.findall(rb"[A-Z][A-Z0-9_]{2,}(?=\0)", content)}
    except (OSError, ValueError):
        return None
