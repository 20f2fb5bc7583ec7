"""Lets a warm process start its Python children warm, as its true children.

Before the process runs its program, it forks one spare for each Python child that the program has started in the
recorded attempt. When the program starts such a child, a spare takes the child's place, and the program gets the
spare's pid. So waiting, signals and exit statuses all work between the same two processes as in a cold attempt.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import subprocess  # noqa: F401  # ChildInterceptor would miss this module if it were hidden.
import threading
import time
from collections.abc import Callable

from .children import ChildInterceptor, runs_program
from .notes import leave_note
from .placeholder import address_of_parent, peer_of
from .plan import Role
from .process import PR_SET_PDEATHSIG, close_descriptors, prctl, show_as_standby

# A child has this many seconds to connect as a placeholder. After that it runs cold.
CONNECT_TIMEOUT = 8
POLL_INTERVAL = 0.02
# A spare that is not used within this many seconds exits.
SPARE_LIFETIME = 120
# A fork answers with READY and its pid, or with the reason why it cannot take over. It then waits for GO.
# internal/proc/takeover.go has the same words.
READY = b"ready "
GO = b"go"
MAX_ANSWER_SIZE = 4096


def address_of_spare(folder: str, pid: int) -> str:
    return f"\0{folder}/s{pid}"


def listen(address: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    try:
        listener.bind(address)
        listener.listen()
    except OSError:
        listener.close()
        raise
    return listener


def await_placeholder(folder: str, parent: int) -> tuple[socket.socket, socket.socket]:
    """Wait, in a new spare, for the parent's call. Return that connection, and the connection to the placeholder."""
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)
    show_as_standby()
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in range(3):  # The reader of the parent's output waits for all who hold that pipe.
        os.dup2(null, descriptor)
    close_descriptors(keep=[0, 1, 2])
    with listen(address_of_spare(folder, os.getpid())) as listener:
        # An unused spare must not hold up a program that ends all its children, or that waits for all of them.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        listener.settimeout(SPARE_LIFETIME)
        while True:
            try:
                connection, _ = listener.accept()
            except socket.timeout:
                os._exit(0)
            if peer_of(connection) == parent:
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
                _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
                return connection, socket.socket(fileno=descriptors[0])
            connection.close()


class Spares:
    """The unused spares of this process. They are reached by their addresses, so the program sees no descriptor."""

    def __init__(self, folder: str, pids: list[int], role: Role) -> None:
        self.folder = folder
        self.pids = pids
        self.program_names = role.child_names
        self.child_gets_spare = iter(role.child_gets_spare)
        self.parent = os.getpid()
        self.lock = threading.Lock()
        self.interceptor = ChildInterceptor(self.start_child)

    def start_child(self, words: list[str], start: Callable[[], int]) -> int:
        wants_spare = runs_program(words, self.program_names) and next(self.child_gets_spare, True)
        if not wants_spare or not self.lock.acquire(blocking=False):
            return start()
        try:
            return self.start_warm(start) if self.pids else start()
        finally:
            self.lock.release()

    def start_warm(self, start: Callable[[], int]) -> int:
        """Start a child, and return the pid of the spare that has taken its place, or else the child's own pid."""
        try:
            listener = listen(address_of_parent(self.folder, self.parent))
        except OSError:
            return start()
        with listener:
            child = start()
            placeholder = accept_child(listener, child)
        if placeholder is None:
            return child
        with placeholder:
            pid = self.replace(child, placeholder)
        if not self.pids:
            self.interceptor.remove()
        return pid

    def replace(self, child: int, placeholder: socket.socket) -> int:
        spare = self.pids.pop(0)
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM) as connection:
            connection.settimeout(CONNECT_TIMEOUT)
            try:
                connect_to_spare(connection, self.folder, spare)
                socket.send_fds(connection, [b"p"], [placeholder.fileno()])
                answer = connection.recv(MAX_ANSWER_SIZE)
            except OSError:
                answer = b""
            if not answer.startswith(READY):
                reason = os.fsdecode(answer) or "its fork has ended"
                leave_note(self.folder, f"a child process started cold, because {reason}")
                end_child(spare)
                return child
            end_child(child)
            with contextlib.suppress(OSError):  # If the spare has just been killed, the program learns that from wait.
                connection.sendall(GO)
        return spare


def has_exited(child: int) -> bool:
    try:
        return os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:  # The program ignores SIGCHLD, or has reaped the child.
        return True


def end_child(child: int) -> None:
    if not has_exited(child):
        os.kill(child, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        os.waitpid(child, 0)


def accept_child(listener: socket.socket, child: int) -> socket.socket | None:
    """Return the connection of a child that waits as a placeholder, or None if the child does not connect."""
    poller = select.poll()
    poller.register(listener, select.POLLIN)
    deadline = time.monotonic() + CONNECT_TIMEOUT
    while time.monotonic() < deadline and not has_exited(child):
        if poller.poll(POLL_INTERVAL * 1000):
            connection, _ = listener.accept()
            if peer_of(connection) == child:
                return connection
            connection.close()
    return None


def connect_to_spare(connection: socket.socket, folder: str, spare: int) -> None:
    """Connect to a spare, which may have been forked too recently to be listening."""
    deadline = time.monotonic() + CONNECT_TIMEOUT
    while connection.connect_ex(address_of_spare(folder, spare)) != 0:
        if has_exited(spare) or time.monotonic() > deadline:
            raise ConnectionRefusedError
        time.sleep(POLL_INTERVAL / 10)
    if peer_of(connection) != spare:
        raise ConnectionRefusedError
