"""Tells from a thread's stack whether its training loop has begun another iteration.

After optimizer.step(), a script still has to step its scheduler, update its averages and count the step. Nothing
announces the end of that work. But a thread that is now above the call of optimizer.step() in the source must have gone
through the rest of the loop's body.
"""

from __future__ import annotations

from types import CodeType, FrameType, TracebackType

# A position has an entry for each frame, the outermost first: the code, the line, and the offset of the instruction.
Position = list[tuple[CodeType, int, int]]


def of_frame(frame: FrameType | None) -> Position:
    position = []
    while frame is not None:
        position.append((frame.f_code, frame.f_lineno or 0, frame.f_lasti))
        frame = frame.f_back
    position.reverse()
    return position


def of_traceback(traceback: TracebackType | None) -> Position:
    """Return the position at which an uncaught exception was raised."""
    position = []
    while traceback is not None:
        position.append((traceback.tb_frame.f_code, traceback.tb_lineno or 0, traceback.tb_lasti))
        traceback = traceback.tb_next
    return position


def is_above(position: Position, other: Position) -> bool:
    """Return whether a position comes before another in the source, in the outermost frame in which they differ."""
    for (code, line, offset), (other_code, other_line, other_offset) in zip(position, other):
        # torch.compile makes several code objects of one function, and their offsets cannot be compared.
        if (code.co_filename, code.co_name) != (other_code.co_filename, other_code.co_name):
            return False
        if line != other_line:
            # The exit of a with statement has the statement's first line, and only its offset shows that it is later.
            return line < other_line and (offset < other_offset or code is not other_code)
    return False
