"""Reads PyTorch's flight recorders.

A dump of all entries holds the GIL for tens of milliseconds. So the usual dump has only the active entries, and what
was learnt from a whole dump is kept for as long as the process issues nothing.
"""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Callable
from time import time_ns
from typing import Any

from ._errors import ignore_errors
from ._steps import step_counter

Entry = dict[str, Any]

# This is the name of the entry that follows the operations of a batch in ProcessGroupNCCL's recorder.
BATCH_END = "nccl:coalesced"


class Recorder:
    # Entries from before this time belong to destroyed process groups, whose names may be in use again.
    valid_since_ns = 0

    def __init__(self, dump_json: Callable[[bool, bool], bytes], *, has_batches: bool = False) -> None:
        self.dump_json = dump_json
        self.has_batches = has_batches
        # active is the last dump of the active entries.
        self.active: dict[str, Any] = {}
        # unfinished_ids is what a whole dump has shown when the active entries were those in checked_ids.
        self.checked_ids: list[int] = []
        self.unfinished_ids: set[int] = set()

    def dump(self, *, only_active: bool) -> dict[str, Any]:
        dump: dict[str, Any] = json.loads(self.dump_json(True, only_active))
        entries = dump.get("entries", [])
        dump["entries"] = [entry for entry in entries if entry.get("time_created_ns", 0) >= Recorder.valid_since_ns]
        return dump

    def read_unfinished(self) -> list[Entry]:
        """Return the unfinished operations, the oldest first."""
        self.active = self.dump(only_active=True)
        entries = [entry for entry in self.active["entries"] if is_unfinished(entry)]
        if not self.has_batches or not any(map(self.may_be_of_finished_batch, entries)):
            return entries
        ids = [entry["record_id"] for entry in entries]
        if ids != self.checked_ids:
            self.unfinished_ids = unfinished_ids_with_batches(self.dump(only_active=False)["entries"])
            self.checked_ids = ids
        return [entry for entry in entries if entry["record_id"] in self.unfinished_ids]

    def may_be_of_finished_batch(self, entry: Entry) -> bool:
        status = self.active.get("pg_status", {}).get(str(entry.get("pg_id")), {})
        return bool(entry["is_p2p"] or entry["collective_seq_id"] <= int(status.get("last_completed_collective", -1)))

    def last_enqueued(self) -> list[str]:
        """Return values that change whenever the recorder gets an entry."""
        return [status["last_enqueued_collective"] for status in self.active.get("pg_status", {}).values()]

    def ranks_json(self, group_name: str) -> str:
        return self.active["pg_config"].get(group_name, {}).get("ranks") or "[]"


def forget_entries() -> None:
    """Ignore all that has been recorded so far, since the job has destroyed its process groups."""
    Recorder.valid_since_ns = time_ns()


def group_name_of(entry: Entry) -> str:
    name: str = entry["process_group"][0]
    return name


def is_unfinished(entry: Entry) -> bool:
    return not entry["retired"] and entry.get("state") != "completed"


def batch_of(entry: Entry) -> tuple[str, int, int]:
    """Return what the operations of one batch have in common with each other and with the batch's end."""
    return group_name_of(entry), entry["collective_seq_id"], entry["p2p_seq_id"]


def unfinished_ids_with_batches(entries: list[Entry]) -> set[int]:
    """Return the ids of the unfinished entries in a whole dump of ProcessGroupNCCL's recorder.

    The operations of a batch, as from batch_isend_irecv, never retire. Only the entry that ends the batch does. That
    entry is left out if the batch consists of sends and receives, since their entries also name the peers.
    """
    ends = {batch_of(entry): entry for entry in entries if entry["profiling_name"] == BATCH_END}
    unfinished = [entry for entry in entries if is_unfinished(ends.get(batch_of(entry), entry))]
    p2p_batches = {batch_of(entry) for entry in unfinished if entry["is_p2p"] and entry["profiling_name"] != BATCH_END}
    return {
        entry["record_id"]
        for entry in unfinished
        if entry["profiling_name"] != BATCH_END or batch_of(entry) not in p2p_batches
    }


def backends_of_groups() -> list[set[str]]:
    """List the names of each process group's backends."""
    backends = []
    for group in sys.modules["torch.distributed.distributed_c10d"]._world.pg_names.copy():
        with ignore_errors:
            backends.append({group._get_backend(device).name() for device in group._device_types})
    return backends


def has_recorder_hook() -> bool:
    return hasattr(sys.modules["torch._C"]._distributed_c10d, "FlightRecorderHook")


@functools.cache
def recorder_of(function_name: str, backend: str = "") -> Recorder:
    dump_json = getattr(sys.modules["torch._C"]._distributed_c10d, function_name)
    if backend:
        return Recorder(functools.partial(dump_json, backend=backend))
    return Recorder(dump_json, has_batches=function_name == "_dump_nccl_trace_json")


def all_recorders() -> list[Recorder]:
    """List the recorders of this version of PyTorch.

    gloo and ProcessGroupNCCL have one each. The versions with FlightRecorderHook have another one for each further
    backend. Among those backends is nccl2, which the name "nccl" stands for in PyTorch 2.16.
    """
    c10d = sys.modules["torch._C"]._distributed_c10d
    recorders = [recorder_of(name) for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json") if hasattr(c10d, name)]
    if has_recorder_hook():
        further_backends = {name for names in backends_of_groups() for name in names} - {"gloo", "nccl"}
        recorders += [recorder_of("_dump_fr_trace_json", name) for name in sorted(further_backends)]
    return recorders


class RecordedNumbers:
    """Finds the number of each group's last collective, as the recorders count.

    FlightRecorderHook can count differently from the group itself. It leaves out the collectives that are captured in a
    CUDA graph, and it counts those of all the group's backends.
    """

    def __init__(self) -> None:
        self.last_position: object = None
        self.numbers: dict[str, int] | None = None

    def numbers_if_unchanged(self, recorders: list[Recorder], counted: dict[str, int]) -> dict[str, int]:
        """Return the numbers if they may differ from the counted ones, and nothing was issued since the last call."""
        has_captured = step_counter.captured_ids is not None
        if not has_recorder_hook() or not (has_captured or any(len(names) > 1 for names in backends_of_groups())):
            return {}
        position = (counted, [recorder.last_enqueued() for recorder in recorders])
        if position != self.last_position:
            self.last_position = position
            self.numbers = None
            return {}
        if self.numbers is None:
            numbers: dict[str, int] = {}
            for recorder in recorders:
                for entry in recorder.dump(only_active=False)["entries"]:
                    name = group_name_of(entry)
                    numbers[name] = max(numbers.get(name, 0), entry["collective_seq_id"])
            self.numbers = numbers
        return self.numbers


recorded_numbers = RecordedNumbers()
