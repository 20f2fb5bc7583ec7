"""The connection to the supervisor, as docs/protocol.md describes it.

The counters live on a page of memory that the supervisor reads for itself. So counting costs no
system call, and the newest count is there even if the process then crashes or never lets go of the GIL.
"""

from __future__ import annotations

import _thread
import array
import atexit
import contextlib
import json
import mmap
import os
import select
import signal
import socket
import sys
from typing import Any, SupportsInt

from . import _answers

BEATS, STEP, OPTIMIZER, BATCHES, SAVES, COMPILES, PHASES = range(7)
NAMES = {OPTIMIZER: "optimizer", BATCHES: "batches", SAVES: "saves", COMPILES: "compiles", PHASES: "phases"}
PHASE_AT, PAGE_SIZE = 128, 256
NO_STEP = 1 << 63  # above any step, so that the first takes the long way
PART_SIZE = 4000
LINE_PERIOD_MS = 100  # without a shared page, the counters are sent this often


def shared_page() -> tuple[int, mmap.mmap]:
    if hasattr(os, "memfd_create"):
        fd = os.memfd_create("stepwatch")
    else:
        fd = os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR, 0o600)
    try:
        os.write(fd, bytes(PAGE_SIZE))  # a lack of memory is an error now, and not a SIGBUS later
        return fd, mmap.mmap(fd, PAGE_SIZE)
    except OSError:
        os.close(fd)
        raise


class Link:
    """Connects on first use. If that fails, it counts in private memory."""

    def __init__(self) -> None:
        self.phases: list[list[Any]] = []
        self.announcements: list[str] = []  # said on every connection, also in a forked child
        self.hello = "hello 1 answers farewell"
        self.reset()
        os.register_at_fork(after_in_child=self.forked)
        atexit.register(self.say_goodbye)

    def reset(self) -> None:
        self.socket: socket.socket | None = None
        self.counters: memoryview | None = None
        self.step = NO_STEP
        self.page = memoryview(bytearray(PAGE_SIZE))
        self.opening = _thread.allocate_lock()
        self.listening = _thread.allocate_lock()  # held for as long as the thread lives

    def forked(self) -> None:
        if self.socket is not None:
            self.socket.close()  # or the child would hide the death of its parent
            self.hello = "hello 1 answers farewell child"
        self.reset()

    def open(self) -> memoryview:
        # A second thread, or a signal handler, must not wait here. Its count is not worth a deadlock.
        if self.counters is None and self.opening.acquire(blocking=False):
            with contextlib.suppress(Exception):
                self.connect(os.environ["STEPWATCH_SOCKET"])
            self.counters = self.page.cast("q")
        return self.counters or memoryview(bytearray(PAGE_SIZE)).cast("q")

    def connect(self, path: str) -> None:
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        connection.setblocking(False)
        if connection.connect_ex(path) != 0:
            connection.close()
            return
        self.socket = connection
        self.say(self.hello, *self.announcements)
        shared = False
        with contextlib.suppress(OSError):
            fd, page = shared_page()
            try:
                rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [fd]))
                connection.sendmsg([b"page\n"], [rights], socket.MSG_NOSIGNAL)
            finally:
                os.close(fd)
            self.page, shared = memoryview(page), True
        self.sent: dict[str, str] | None = None if shared else {}
        # A bare thread does not show in threading.enumerate(), so no script tries to join it.
        self.listening.acquire()
        _thread.start_new_thread(self.listen, (connection,))

    def say(self, *lines: str) -> bool:
        """Send lines if there is room for them. Messages this short go whole or not at all."""
        if self.socket is None:
            return False
        try:
            self.socket.send("".join(f"{line}\n" for line in lines).encode(errors="replace"), socket.MSG_NOSIGNAL)
        except OSError:
            return False
        return True

    def beat(self, step: SupportsInt | None) -> None:
        counters = self.counters or self.open()
        number = counters[STEP] + 1 if step is None else int(step)
        if self.step == NO_STEP and step is not None:
            self.say(f"origin {number - 1}")
        if number != self.step:
            counters[STEP] = number
            if number < self.step:  # it could come round to where the supervisor last saw it
                counters[BEATS] += 1
            self.step = number

    def count(self, counter: int, by: int = 1) -> None:
        (self.counters or self.open())[counter] += by

    def publish_phase(self) -> None:
        with contextlib.suppress(Exception):
            self.count(PHASES)
            phases = list(self.phases)
            text = b""
            if phases:
                text = ("_".join(str(phases[-1][0]).split()) or "_").encode(errors="replace")[:64]
            timeouts = [timeout for _, timeout in phases if timeout is not None]
            if timeouts:
                text += b" %g" % max(float(timeouts[-1]), 0)
            self.page[PHASE_AT:] = text.ljust(PAGE_SIZE - PHASE_AT, b"\0")

    def send_counters(self) -> None:
        """Send what has changed as lines, where no page could be shared."""
        if self.sent is None:
            return
        counters = self.page.cast("q")
        lines = {name: f"count {name} {counters[index]}" for index, name in NAMES.items() if counters[index]}
        lines["phase"] = "phase " + bytes(self.page[PHASE_AT:]).rstrip(b"\0").decode(errors="replace")
        if counters[BEATS]:
            lines["step"] = f"step {counters[STEP]}"
        changed = [line for key, line in lines.items() if self.sent.get(key) != line]
        if changed and self.say(*changed):
            self.sent = lines

    def listen(self, connection: socket.socket) -> None:
        with contextlib.suppress(BaseException):
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            poll = select.poll()
            poll.register(connection, select.POLLIN)
            pending = b""
            while True:
                if poll.poll(None if self.sent is None else LINE_PERIOD_MS):
                    received = connection.recv(4096)
                    if not received:
                        break
                    *lines, pending = (pending + received).split(b"\n")
                    if lines:  # those before the last have been given up on
                        self.answer(connection, lines[-1].decode().split())
                self.send_counters()
        self.listening.release()

    def answer(self, connection: socket.socket, question: list[str]) -> None:
        if len(question) != 3 or question[0] != "ask":
            return
        text = json.dumps(_answers.answer(question[2]))
        room = select.poll()
        room.register(connection, select.POLLOUT)
        parts = [f"part {question[1]} {text[at : at + PART_SIZE]}" for at in range(0, len(text), PART_SIZE)]
        for line in [*parts, f"done {question[1]}"]:
            if not (room.poll(1000) and self.say(line)):
                return

    def say_goodbye(self) -> None:
        if self.socket is None:
            return
        with contextlib.suppress(Exception):
            self.send_counters()
            error = _answers.describe(getattr(sys, "last_value", None))
            self.say(f"error {error}" if error else "bye")
            # A thread that is just starting, or inside PyTorch, can crash an interpreter that shuts down.
            self.socket.shutdown(socket.SHUT_RD)
            self.listening.acquire(timeout=5)
            self.socket.detach()  # the connection is to end with the process, however long that takes


link = Link()
