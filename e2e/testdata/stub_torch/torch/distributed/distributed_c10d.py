import threading
from types import SimpleNamespace

from torch._C import _distributed_c10d as flight_recorder

_world = SimpleNamespace(pg_names={})


class ProcessGroup:
    issued = 0

    def _get_sequence_number_for_group(self):
        return self.issued


def _update_default_pg(group):
    pass


def init_process_group(rank, world_size):
    group = new_group(list(range(world_size)))
    group.rank = lambda: rank
    group.size = lambda: world_size
    _update_default_pg(group)


def new_group(ranks):
    group = ProcessGroup()
    name = str(len(_world.pg_names))
    _world.pg_names[group] = name
    flight_recorder.pg_config[name] = {"ranks": str(ranks)}
    return group


def all_reduce(group):
    """Issue a collective, which never finishes."""
    group.issued += 1
    flight_recorder.entries.append(
        {
            "retired": False,
            "process_group": [_world.pg_names[group], "description"],
            "profiling_name": "gloo:all_reduce",
            "is_p2p": False,
            "collective_seq_id": group.issued,
        }
    )
    threading.Event().wait()
