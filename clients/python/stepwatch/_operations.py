"""Describes the collectives, sends and receives of torch.distributed in the form that the supervisor reads."""

from __future__ import annotations

import functools
import json
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import _cuda, _gloo, _recorders, _threads
from ._errors import ignore_errors
from ._recorders import Entry

# An answer lists at most this many unfinished operations of each source, and twice as many in all.
MAX_PENDING = 64
# An answer describes its process groups with at most this many ranges of ranks in all.
MAX_RANGES = 8192
# An operation's sizes name at most this many tensors.
MAX_TENSORS = 4
# In "joined", a group's name with this suffix has the number of gloo's sends and receives in that group.
TRANSFERS_SUFFIX = "/p2p"
DEFAULT_GROUP = "0"

# A recorder names a transfer as in "send 0->1" or "recv 1<-0". The ranks are those within the group, the peer last.
PEER_PATTERN = re.compile(r"\d+(?:->|<-)(\d+)$")
# These are the types whose names in C++ differ from those in Python by more than case.
DTYPE_NAMES = {
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "Float": "float32",
    "Double": "float64",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}


class Unfinished(NamedTuple):
    created_ns: int
    # ranks_json lists the group's members, in the order of their ranks within the group.
    ranks_json: str
    operation: dict[str, Any]


def world() -> Any:
    return sys.modules["torch.distributed.distributed_c10d"]._world


def count_collectives() -> dict[str, int]:
    """Return, for each process group, how many collectives this process has issued."""
    numbers = {}
    for group, name in world().pg_names.copy().items():
        with ignore_errors:
            counts = _gloo.counts_by_group.get(group) or _gloo.GroupCounts()
            numbers[name] = group._get_sequence_number_for_group() - counts.surplus
            if counts.transfers:
                numbers[name + TRANSFERS_SUFFIX] = counts.transfers
    return numbers


@functools.lru_cache(maxsize=MAX_PENDING)
def parse_ranks(ranks_json: str) -> list[int]:
    ranks: list[int] = json.loads(ranks_json)
    return ranks


@functools.lru_cache(maxsize=MAX_PENDING)
def rank_ranges(ranks_json: str) -> list[list[int]]:
    """Convert a JSON list of ranks to ascending ranges of the form [first, count, stride].

    The result is cached. In a very large job, converting at every look would make a hung rank seem to compute.
    """
    ranks = sorted(set(json.loads(ranks_json)))
    ranges = []
    start = 0
    while start < len(ranks):
        end = start + 1
        stride = ranks[end] - ranks[start] if end < len(ranks) else 1
        while end < len(ranks) and ranks[end] - ranks[end - 1] == stride:
            end += 1
        ranges.append([ranks[start], end - start, stride])
        start = end
    return ranges


def describe_groups(ranks_json_by_group: dict[str, str]) -> dict[str, object]:
    """Return the members of each process group as ranges. A group that needs too many ranges is left out."""
    groups = {}
    ranges_left = MAX_RANGES
    for group, ranks_json in ranks_json_by_group.items():
        ranges = rank_ranges(ranks_json)
        if len(ranges) <= ranges_left:
            groups[group] = ranges
            ranges_left -= len(ranges)
    if len(groups) < len(ranks_json_by_group):
        return {"groups": groups, "too_long": True}
    return {"groups": groups}


def describe_tensors(dtypes: Sequence[str], shapes: Sequence[Sequence[int]]) -> str:
    """Describe some tensors as in "float32[4, 16], int64[4]"."""
    names = [DTYPE_NAMES.get(dtype, dtype.lower()) for dtype in dtypes[:MAX_TENSORS]]
    described = ", ".join(f"{name}{list(shape)}" for name, shape in zip(names, shapes))
    return described if len(shapes) <= MAX_TENSORS else f"{described} and {len(shapes) - MAX_TENSORS} more"


def describe_entry(entry: Entry, ranks_json: str) -> Unfinished:
    """Convert an entry of a flight recorder. A fact that the entry lacks is left out."""
    name = entry["profiling_name"].partition(":")[2]
    operation = {
        "group": _recorders.group_name_of(entry),
        "operation": name.partition(" ")[0],
        "number": entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"],
        "p2p": entry["is_p2p"],
    }
    peer = PEER_PATTERN.search(name)
    if peer is not None:
        with ignore_errors:
            is_global = operation["group"] == DEFAULT_GROUP
            operation["peer"] = int(peer[1]) if is_global else parse_ranks(ranks_json)[int(peer[1])]
    with ignore_errors:
        side = "output" if entry["is_p2p"] and not entry["input_sizes"] else "input"
        operation["sizes"] = describe_tensors(entry[f"{side}_dtypes"], entry[f"{side}_sizes"])
    with ignore_errors:
        operation["thread"] = _threads.kernel_id(int(entry["thread_id"]))
    return Unfinished(entry.get("time_created_ns", 0), ranks_json, operation)


def recorded_operations(recorder: _recorders.Recorder) -> list[Unfinished]:
    """List a recorder's oldest unfinished operations, without gloo's transfers, whose end a recorder cannot see."""
    entries = recorder.read_unfinished()
    entries = [entry for entry in entries if not (entry["is_p2p"] and entry["profiling_name"].startswith("gloo:"))]
    return [
        describe_entry(entry, recorder.ranks_json(_recorders.group_name_of(entry))) for entry in entries[:MAX_PENDING]
    ]


def describe_transfer(transfer: _gloo.Transfer, *, all_are_awaited: bool) -> Unfinished:
    """Convert one of gloo's transfers.

    all_are_awaited means that a thread waits for every open transfer in the same group. Otherwise the peer may be
    waiting for one of the other transfers. The result then names no thread, so that the supervisor sees no deadlock.
    """
    group = transfer.group()
    ranks = list(world().pg_group_ranks[group])
    operation = {
        "group": world().pg_names[group],
        "operation": transfer.name,
        "number": transfer.number,
        "p2p": True,
        "peer": None if transfer.peer is None else ranks[transfer.peer],
        "sizes": describe_tensors([str(transfer.dtype).removeprefix("torch.")], [transfer.shape]),
        "thread": transfer.thread_id if all_are_awaited else 0,
    }
    return Unfinished(transfer.created_ns, json.dumps(ranks), operation)


def awaited_transfers() -> list[Unfinished]:
    """List those of gloo's transfers that a thread is waiting for."""
    transfers = _gloo.open_transfers()
    groups_with_unawaited = [transfer.group for transfer in transfers if not transfer.thread_id]
    awaited = [transfer for transfer in transfers if transfer.thread_id]
    return [
        describe_transfer(each, all_are_awaited=each.group not in groups_with_unawaited)
        for each in awaited[:MAX_PENDING]
    ]


def describe_state() -> dict[str, object]:
    """Return each group's last collective, the members of the groups, and the oldest unfinished operations."""
    joined = count_collectives()
    if not world().pg_names:
        return {"joined": joined}
    with ignore_errors:
        _cuda.tolerate_graph_capture()
    recorders = _recorders.all_recorders()
    unfinished = []
    for recorder in recorders:
        with ignore_errors:
            unfinished += recorded_operations(recorder)
    with ignore_errors:
        unfinished += awaited_transfers()
    with ignore_errors:
        recorded = _recorders.recorded_numbers.numbers_if_unchanged(recorders, joined)
        joined = {name: recorded.get(name, number) for name, number in joined.items()}
    oldest = sorted(unfinished, key=lambda each: each.created_ns)[: 2 * MAX_PENDING]
    groups = describe_groups({each.operation["group"]: each.ranks_json for each in oldest})
    return {"joined": joined, **groups, "pending": [each.operation for each in oldest]}
