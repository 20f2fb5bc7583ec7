"""Tell stepwatch about a job's progress. Without a supervisor these calls do nothing.

The private modules also hold the hook, which counts the steps of PyTorch, JAX and Keras by itself. To read the client,
begin with _link.py. To read the hook, begin with _torch.py, _jax.py or _keras.py.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import SupportsInt, TypeVar

from ._errors import raised_by_signal_handler
from ._link import Phase, link
from ._page import STEP

__all__ = ["beat", "on_rescue", "phase"]

SaveFunction = TypeVar("SaveFunction", bound=Callable[..., object])


def beat(step: SupportsInt | None = None) -> None:
    """Report a training step.

    Pass your step number. Any value that differs from the previous one counts as progress. Without a number, the count
    goes up by one. This function only writes to memory: it never blocks and never raises.
    """
    try:
        if type(step) is int and step > link.fast_path_above:  # The usual case takes a single store to the page.
            link.counters[STEP] = link.fast_path_above = step
        else:
            link.beat(step)
    except Exception as error:
        if raised_by_signal_handler(error):
            raise


@contextlib.contextmanager
def phase(name: str, timeout: float | None = None) -> Iterator[None]:
    """Name a part of the job, such as an evaluation. Phases can be nested, and work as decorators too.

    While the phase lasts, `timeout` seconds take the place of --timeout. A timeout of 0 means no limit.
    """
    this_phase = Phase(name, timeout)
    link.phases.append(this_phase)
    link.publish_phase()
    try:
        yield
    finally:
        # Threads can leave their phases in any order, so this phase need not be the last in the list.
        link.phases[:] = [other for other in link.phases if other is not this_phase]
        link.publish_phase()


def on_rescue(save: SaveFunction) -> SaveFunction:
    """Register the function that writes a checkpoint, and return it. Call this in every rank, before the training loop.

    Before stepwatch ends the job, it calls the function in one healthy rank, on another thread, while that rank is
    between two updates. The function must write the whole checkpoint in whichever rank it runs. If it takes an
    argument, it gets the number of the last completed step: the number that you gave to stepwatch.beat after that
    step, or else the count of optimizer steps.
    """
    if os.environ.get("STEPWATCH_SOCKET") and os.environ.get("STEPWATCH_RESTARTS") != "off":
        from ._rescue import script

        script.register(save)
    return save
