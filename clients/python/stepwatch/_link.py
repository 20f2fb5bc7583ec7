"""What a process tells its supervisor, as docs/protocol.md describes it.

The process connects once, hands over a page of memory, and closes the connection. From then on it only writes
to that page, which the supervisor polls. So the job can close or reuse any descriptor, fork, or patch
the standard library, and the newest count is there even if the process crashes or never lets go of the GIL.

Nothing here takes a lock, since every method can be entered again from a signal handler or a finalizer.
"""

from __future__ import annotations

import _socket  # gevent and eventlet patch the module socket, but not this one.
import atexit
import os
import struct
import sys
from time import monotonic, time_ns
from typing import TYPE_CHECKING, Any, SupportsInt

from . import _page
from ._errors import describe, ignore_errors
from ._page import BATCHES, BEATS, COMPILES, OPTIMIZER, PHASES, SAVES, STEP

if TYPE_CHECKING:
    from ._responder import Responder

COUNTER_NAMES = {OPTIMIZER: "optimizer", BATCHES: "batches", SAVES: "saves", COMPILES: "compiles", PHASES: "phases"}
ABOVE_ANY_STEP = 1 << 63
# Without a shared page, the process connects at most this often, in seconds, to send its counters as lines.
LINE_PERIOD = 0.1
# A forked child inherits its parent's status lines, except those on these subjects.
NOT_INHERITED = ("rank", "answers", "ending", "returnn")


class Link:
    """Counts in private memory until the supervisor has been given a page."""

    def __init__(self) -> None:
        self.address = os.environ.get("STEPWATCH_SOCKET", "")
        self.hello = "hello 1 farewell"
        self.phases: list[list[Any]] = []
        # status holds the latest line on each subject. status_version lets publish_status notice that another call has
        # changed the status meanwhile.
        self.status: dict[str, str] = {}
        self.status_version = 0
        self.reset()
        os.register_at_fork(after_in_child=self.forked)
        atexit.register(self.say_goodbye)

    def reset(self) -> None:
        self.page = memoryview(bytearray(_page.STATUS_AT))
        self.counters = self.page.cast("q")
        self.opened = False
        self.shared = False
        self.responder: Responder | None = None
        # beat() stores any number above this one directly.
        self.step = ABOVE_ANY_STEP
        self.first_step: int | None = None
        self.next_connection = 0.0
        self.turn_to_connect = [None]
        self.sent_lines: set[str] = set()

    def forked(self) -> None:
        if self.opened:
            self.hello = "hello 1 farewell child"
        for subject in NOT_INHERITED:
            self.status.pop(subject, None)
        self.reset()

    def open(self, *, at_once: bool = False) -> None:
        """Make sure that the supervisor gets what has been counted and said. This never waits."""
        if self.shared:
            return
        self.opened = True
        self.address = self.address or os.environ.get("STEPWATCH_SOCKET", "")
        if not self.address or (monotonic() < self.next_connection and not at_once):
            return
        try:
            turn = self.turn_to_connect.pop()
        except IndexError:
            return  # Another thread is connecting, or we are in a signal handler that interrupted connect().
        try:
            self.next_connection = monotonic() + LINE_PERIOD
            with ignore_errors:
                self.connect()
        finally:
            self.turn_to_connect.append(turn)

    def connect(self) -> None:
        if self.shared:
            return
        connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        try:
            connection.setblocking(False)
            if connection.connect_ex(self.address) != 0 and not connect_to_abstract(connection, self.address):
                return
            with ignore_errors:
                self.share_page(connection)
            if not self.shared:
                self.send_lines(connection)
            connection.shutdown(_socket.SHUT_WR)  # Another thread may have forked, and copied the descriptor.
        finally:
            connection.close()
        if self.shared and not _page.is_readable_from_outside():
            self.start_answering()

    def share_page(self, connection: _socket.socket) -> None:
        descriptor, page = _page.create_shared()
        try:
            rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", descriptor))
            connection.sendmsg([f"{self.hello}\npage\n".encode()], [rights], _socket.MSG_NOSIGNAL)
        finally:
            os.close(descriptor)
        private = self.page
        self.page = page
        self.shared = True
        self.publish_status()
        page[: _page.STATUS_AT] = private[: _page.STATUS_AT]
        self.counters = page.cast("q")

    def send_lines(self, connection: _socket.socket) -> None:
        """Send what has changed as lines, where no page can be shared."""
        lines = list(self.status.values())
        lines += [f"count {name} {self.counters[at]}" for at, name in COUNTER_NAMES.items() if self.counters[at]]
        lines.append("phase " + bytes(self.page[_page.PHASE_AT :]).rstrip(b"\0").decode(errors="replace"))
        if self.counters[BEATS]:
            lines.append(f"step {self.counters[STEP]}")
        changed = [line for line in lines if line not in self.sent_lines or line.startswith("rank ")]
        text = "".join(f"{line}\n" for line in [f"{self.hello} once", *changed])
        connection.send(text.encode(errors="replace"), _socket.MSG_NOSIGNAL)
        self.sent_lines = set(lines)

    def say(self, subject: str, line: str) -> None:
        """Replace the line on a subject. A process that has not opened the link keeps the line until it does."""
        if self.status.get(subject) == line:
            return
        self.status[subject] = line
        if self.shared:
            self.publish_status()
        elif self.opened:
            self.open(at_once=True)

    def publish_status(self) -> None:
        self.status_version += 1
        written = None
        while written != self.status_version:
            written = self.status_version
            _page.write_text(self.page, _page.STATUS_AT, _page.ANSWER_AT, "\n".join(self.status.copy().values()))

    def beat(self, step: SupportsInt | None) -> None:
        last = self.counters[STEP]
        number = last + 1 if step is None else int(step)
        if not -ABOVE_ANY_STEP <= number < ABOVE_ANY_STEP:
            return
        is_first = self.first_step is None
        if is_first:
            self.first_step = number
            if step is not None:
                self.say("origin", f"origin {number - 1}")
        self.counters[STEP] = number
        if is_first or number < last:  # A lower number may climb back to the value that was last polled.
            self.counters[BEATS] += 1
        self.open()
        if self.shared:
            self.step = number

    def has_beaten_twice(self) -> bool:
        return self.first_step is not None and self.counters[STEP] != self.first_step

    def count(self, counter: int, by: int = 1) -> None:
        self.counters[counter] += by
        if not self.shared:
            self.open()

    def publish_phase(self) -> None:
        with ignore_errors:
            self.counters[PHASES] += 1
            phases = list(self.phases)
            text = b""
            if phases:
                text = ("_".join(str(phases[-1][0]).split()) or "_").encode(errors="replace")[:64]
            timeouts = [timeout for _, timeout in phases if timeout is not None]
            if timeouts:
                text += b" %g" % max(float(timeouts[-1]), 0)
            self.page[_page.PHASE_AT : _page.STATUS_AT] = text.ljust(_page.STATUS_AT - _page.PHASE_AT, b"\0")
            self.open(at_once=True)

    def start_answering(self) -> None:
        """Start the thread that answers the supervisor's questions. Most processes never need it."""
        if self.shared and self.responder is None:
            from ._responder import Responder

            self.responder = Responder(self.page)
            self.say("answers", "answers")

    def say_goodbye(self) -> None:
        if not self.opened:
            return
        with ignore_errors:
            error = getattr(sys, "last_value", None)
            ending = "bye" if error is None else f"error {describe(error)}"
            self.say("ending", f"{ending}\nended {time_ns()}")
        with ignore_errors:
            if self.responder is not None:
                self.responder.stop()


def connect_to_abstract(connection: _socket.socket, path: str) -> bool:
    """Try the abstract socket, which works while the folder is missing. Any user can bind it, so check the uid."""
    if connection.connect_ex("\0" + path) != 0:
        return False
    _pid, uid, _gid = struct.unpack("iII", connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12))
    return bool(uid == os.geteuid())


link = Link()
