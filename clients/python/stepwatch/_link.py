"""The link from a process to its supervisor. docs/protocol.md describes the protocol.

The process connects once, hands over a page of memory, and closes the connection. From then on the process only writes
to that page, which the supervisor polls. So the job can close or reuse any descriptor, fork, or patch the standard
library, and the supervisor gets the newest count even if the process crashes or never releases the GIL.

Nothing here takes a lock, because a signal handler or a finalizer can enter any method again.
"""

from __future__ import annotations

import _socket  # gevent and eventlet patch the module socket, but not this module.
import _thread
import atexit
import os
import struct
import sys
from collections.abc import Callable
from time import monotonic, time_ns
from typing import TYPE_CHECKING, SupportsInt

from . import _page
from ._errors import describe_exception, ignore_errors
from ._locations import where_raised
from ._page import BATCHES, BEATS, COMPILES, OPTIMIZER, PHASES, SAVES, STEP

if TYPE_CHECKING:
    from ._responder import Responder

COUNTER_NAMES = {OPTIMIZER: "optimizer", BATCHES: "batches", SAVES: "saves", COMPILES: "compiles", PHASES: "phases"}
# A step number must fit into a signed counter of 64 bits.
STEP_LIMIT = 1 << 63
MAX_PHASE_NAME_SIZE = 64
# Without a shared page, the process sends its counters as lines, and waits this many seconds between connections.
RECONNECT_INTERVAL = 0.1
# Each of this many first beats checks whether the process has loaded CUDA, and if so starts the answering thread.
CUDA_CHECKS = 3
# A forked child inherits its parent's status lines, except the lines whose keys begin with these words.
KEYS_NOT_INHERITED = ("rank", "answers", "exit", "returnn", "saved", "thread", "rescue", "hold", "writing")


class Phase:
    """A call of stepwatch.phase that has not ended. Its values come from the job, and have not been checked."""

    def __init__(self, name: str, timeout: float | None) -> None:
        self.name = name
        self.timeout = timeout


class Link:
    """Holds a process's counters, phases and status lines, and gets them to the supervisor.

    The counters are in private memory until the supervisor has been given a page.
    """

    def __init__(self) -> None:
        self.socket_path = os.environ.get("STEPWATCH_SOCKET", "")
        # "farewell" promises the supervisor that this client will report its exit.
        self.hello_line = "hello 1 farewell"
        # phases lists the open phases, the innermost last.
        self.phases: list[Phase] = []
        # status holds lines of the protocol. A line replaces the earlier line that has the same key.
        self.status: dict[str, str] = {}
        # status_version lets publish_status notice that another call has changed the status meanwhile.
        self.status_version = 0
        # beat_watcher is told of every beat, once a script has registered a function for a rescue.
        self.beat_watcher: Callable[..., None] | None = None
        self.reset()
        os.register_at_fork(after_in_child=self.after_fork_in_child)
        atexit.register(self.report_exit)

    def reset(self) -> None:
        """Initialise the attributes that a forked child must not inherit."""
        self.page = memoryview(bytearray(_page.STATUS_OFFSET))
        self.counters = self.page.cast("q")
        # is_open means that this process has something to report, whether or not it has reached a supervisor.
        self.is_open = False
        self.is_page_shared = False
        self.responder: Responder | None = None
        # stepwatch.beat stores a step directly if the step is above fast_path_above. That variable holds the last step,
        # or STEP_LIMIT while beats must go through the method beat.
        self.fast_path_above = STEP_LIMIT
        self.first_step: int | None = None
        self.cuda_checks_left = CUDA_CHECKS
        self.next_connection_time = 0.0
        # Whoever takes the one item of connect_token may connect. Unlike taking a lock, that can never deadlock.
        self.connect_token = [None]
        # sent_lines holds the lines that the supervisor already has, if no page is shared.
        self.sent_lines: set[str] = set()

    def after_fork_in_child(self) -> None:
        if self.is_open:
            self.hello_line = "hello 1 farewell child"
        self.status = {key: line for key, line in self.status.items() if not key.startswith(KEYS_NOT_INHERITED)}
        self.reset()

    def open(self, *, at_once: bool = False) -> None:
        """Make sure that the supervisor gets the counters and the status. This method never waits.

        While no page is shared, it connects once in each RECONNECT_INTERVAL, or every time if `at_once` is set.
        """
        if self.is_page_shared:
            return
        self.is_open = True
        self.socket_path = self.socket_path or os.environ.get("STEPWATCH_SOCKET", "")
        if not self.socket_path or (monotonic() < self.next_connection_time and not at_once):
            return
        try:
            token = self.connect_token.pop()
        except IndexError:
            return  # Another thread is connecting, or this call is in a signal handler that has interrupted connect().
        try:
            self.next_connection_time = monotonic() + RECONNECT_INTERVAL
            with ignore_errors:
                self.connect()
        finally:
            self.connect_token.append(token)

    def connect(self) -> None:
        """Give the supervisor a page, or send lines if that fails."""
        if self.is_page_shared:
            return
        connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        try:
            connection.setblocking(False)
            if not connect_to_supervisor(connection, self.socket_path):
                return
            with ignore_errors:
                self.share_page(connection)
            if not self.is_page_shared:
                self.send_lines(connection)
            connection.shutdown(_socket.SHUT_WR)  # Another thread may have forked, and so copied the descriptor.
        finally:
            connection.close()
        if not self.is_page_shared:
            return
        with ignore_errors:  # The module is missing under --no-inject.
            sys.modules["_stepwatch_imports"].watch_client_libraries()
        if not _page.is_process_readable():
            self.start_answering()

    def share_page(self, connection: _socket.socket) -> None:
        """Send a new shared page to the supervisor, and move the counters, the phase and the status onto that page."""
        descriptor, shared_page = _page.create_shared()
        try:
            rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", descriptor))
            connection.sendmsg([f"{self.hello_line}\npage\n".encode()], [rights], _socket.MSG_NOSIGNAL)
        finally:
            os.close(descriptor)
        private_page = self.page
        self.page = shared_page
        self.is_page_shared = True
        self.publish_status()
        shared_page[: _page.STATUS_OFFSET] = private_page[: _page.STATUS_OFFSET]
        self.counters = shared_page.cast("q")

    def send_lines(self, connection: _socket.socket) -> None:
        """Send what has changed as lines. Each connection is a new client, so the rank is sent every time."""
        lines = list(self.status.values())
        lines += [f"count {name} {self.counters[i]}" for i, name in COUNTER_NAMES.items() if self.counters[i]]
        lines.append("phase " + bytes(self.page[_page.PHASE_OFFSET :]).rstrip(b"\0").decode(errors="replace"))
        if self.counters[BEATS]:
            lines.append(f"step {self.counters[STEP]}")
        changed = [line for line in lines if line not in self.sent_lines or line.startswith("rank ")]
        text = "".join(f"{line}\n" for line in [f"{self.hello_line} once", *changed])
        connection.send(text.encode(errors="replace"), _socket.MSG_NOSIGNAL)
        self.sent_lines = set(lines)

    def set_status(self, key: str, line: str) -> None:
        """Add a status line, or replace the line with the same key. The line is kept back until the link is open."""
        if self.status.get(key) == line:
            return
        self.status[key] = line
        if self.is_page_shared:
            self.publish_status()
        elif self.is_open:
            self.open(at_once=True)

    def publish_status(self) -> None:
        """Write the status lines to the page, and do so again if another call has changed them meanwhile."""
        self.status_version += 1
        written_version = None
        while written_version != self.status_version:
            written_version = self.status_version
            text = "\n".join(self.status.copy().values())
            _page.write_text(self.page, _page.STATUS_OFFSET, _page.ANSWER_OFFSET, text)

    def beat(self, step: SupportsInt | None) -> None:
        """Report a step that the fast path of stepwatch.beat cannot handle."""
        previous = self.counters[STEP]
        number = previous + 1 if step is None else int(step)
        if not -STEP_LIMIT <= number < STEP_LIMIT:
            return
        is_first = self.first_step is None
        if is_first:
            self.first_step = number
            self.name_stepping_thread()
            if step is not None:
                self.set_status("origin", f"origin {number - 1}")
        self.counters[STEP] = number
        if is_first or number < previous:  # A lower number may climb back to the value that was last polled.
            self.counters[BEATS] += 1
        self.open()
        if not self.is_page_shared:
            return
        if self.cuda_checks_left > 0:
            self.check_for_cuda()
        elif self.beat_watcher is None:
            self.fast_path_above = number
        if self.beat_watcher is not None:
            self.beat_watcher(number, is_numbered=step is not None)

    def watch_beats(self, watcher: Callable[..., None]) -> None:
        self.beat_watcher = watcher
        self.fast_path_above = STEP_LIMIT

    def name_stepping_thread(self) -> None:
        """Tell the supervisor that the current thread makes the steps."""
        self.set_status("thread", f"thread {_thread.get_native_id()}")

    def check_for_cuda(self) -> None:
        """Start the answering thread in a process with CUDA, where only that thread can tell a hang from work."""
        self.cuda_checks_left -= 1
        from ._cuda import loaded_driver

        if self.responder is None and loaded_driver() is not None:
            self.start_answering()

    def is_past_first_beat(self) -> bool:
        return self.first_step is not None and self.counters[STEP] != self.first_step

    def add_to_counter(self, counter: int, amount: int = 1) -> None:
        self.counters[counter] += amount
        if not self.is_page_shared:
            self.open()

    def publish_phase(self) -> None:
        """Report the name of the innermost phase, and the timeout of the innermost phase that has a timeout."""
        with ignore_errors:
            self.counters[PHASES] += 1
            phases = list(self.phases)
            text = b""
            if phases:
                name = "_".join(str(phases[-1].name).split()) or "_"
                text = name.encode(errors="replace")[:MAX_PHASE_NAME_SIZE]
            timeouts = [phase.timeout for phase in phases if phase.timeout is not None]
            if timeouts:
                text += b" %g" % max(float(timeouts[-1]), 0)
            size = _page.STATUS_OFFSET - _page.PHASE_OFFSET
            self.page[_page.PHASE_OFFSET : _page.STATUS_OFFSET] = text.ljust(size, b"\0")
            self.open(at_once=True)

    def start_answering(self) -> None:
        """Start the thread that answers the supervisor's questions. Most processes never need that thread."""
        if self.is_page_shared and self.responder is None:
            from ._responder import Responder

            self.responder = Responder(self.page)
            self.set_status("answers", "answers")

    def report_exit(self) -> None:
        """Tell the supervisor that the interpreter is exiting, and name the uncaught exception if there is one."""
        if not self.is_open:
            return
        with ignore_errors:
            error = getattr(sys, "last_value", None)
            line = "bye" if error is None else f"error {describe_exception(error)}"
            self.set_status("exit", f"{line}\nended {time_ns()}")
            if error is not None:
                self.set_status("exit location", "raised " + " ".join(where_raised(error).split()))
            if isinstance(error, Exception) and "rank" in self.status:
                from ._hold import hold_after_failure

                hold_after_failure()
        with ignore_errors:
            if self.responder is not None:
                self.responder.stop()


def connect_to_supervisor(connection: _socket.socket, path: str) -> bool:
    """Connect to the socket at a path, or to its abstract address, and return whether that has succeeded."""
    if connection.connect_ex(path) == 0:
        return True
    # The abstract address works while the socket's folder is missing. Any user can bind it, so the owner is checked.
    if connection.connect_ex("\0" + path) != 0:
        return False
    _pid, uid, _gid = struct.unpack("iII", connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12))
    return bool(uid == os.geteuid())


link = Link()
