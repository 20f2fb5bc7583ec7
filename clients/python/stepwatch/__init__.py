"""Tell stepwatch about a job's progress. Without a supervisor these calls do nothing.

The private modules also hold the hook, which counts the steps of PyTorch, JAX and Keras by itself. To read the client,
begin with _link.py. To read the hook, begin with _torch.py, _jax.py or _keras.py.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import SupportsInt

from ._errors import raised_by_signal_handler
from ._link import Phase, link
from ._page import STEP

__all__ = ["beat", "phase"]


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
    """Name a stretch of the job, such as an evaluation. Phases can be nested, and work as decorators too.

    While the phase lasts, `timeout` seconds take the place of --timeout. A timeout of 0 allows any time.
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
