"""Runs the real client as one rank of a large job, with a stub in place of PyTorch, until standard input ends.

The arguments are the world size, a Python expression for the ranks of group 1, and the name of the operations.
"""

import json
import sys
from types import SimpleNamespace

import stepwatch


class ProcessGroup:
    def _get_sequence_number_for_group(self):
        return 500


world = int(sys.argv[1])
entries = [
    {
        "retired": False,
        "process_group": [str(index % 2), "description"],
        "profiling_name": f"nccl:{sys.argv[3]}",
        "is_p2p": False,
        "collective_seq_id": index // 2 + 1,
    }
    for index in range(1000)
]
groups = {"0": {"ranks": str(list(range(world)))}, "1": {"ranks": str(eval(sys.argv[2]))}}
dump = json.dumps({"entries": entries, "pg_config": groups})
sys.modules["torch._C"] = SimpleNamespace(_distributed_c10d=SimpleNamespace(_dump_nccl_trace_json=lambda *_: dump))
sys.modules["torch.distributed.distributed_c10d"] = SimpleNamespace(
    _world=SimpleNamespace(pg_names={ProcessGroup(): "0", ProcessGroup(): "1"})
)

stepwatch._link.link.open()
stepwatch._link.link.start_answering()
stepwatch.beat(1)
print("ready", flush=True)
sys.stdin.read()
