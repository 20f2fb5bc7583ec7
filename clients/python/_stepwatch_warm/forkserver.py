"""Forks a keeper, and below it the job's command, for each stepwatch that calls the ready standby."""

from __future__ import annotations

import os
import signal
import socket
from typing import NoReturn

from .placeholder import peer_of
from .priority import restore_priority
from .process import PR_SET_CHILD_SUBREAPER, close_descriptors, prctl
from .takeover import Takeover

# A call is the number of the attempt as text. It comes with three descriptors: the connection to the placeholder, the
# new keeper's socket, and stepwatch's executable.
MAX_CALL_SIZE = 20
DESCRIPTORS_IN_CALL = 3


class ForkServer:
    def __init__(self, takeover: Takeover) -> None:
        self.takeover = takeover
        # The libraries' files are checked once for each attempt, since that is slow on a shared file system.
        self.checked_attempt = b""
        self.changed_file: str | None = None

    def serve(self, listener: socket.socket) -> None:
        """Return only in a fork that has become one of the job's processes."""
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while True:
            connection, _ = listener.accept()
            try:
                descriptors = self.receive_call(connection)
                if descriptors and os.fork() == 0:
                    break
            except OSError:  # The caller notices that nothing answers, and starts cold.
                pass
            connection.close()
            close_descriptors(keep=[0, 1, 2, listener.fileno()])

        listener.close()
        placeholder_socket, keeper_socket, executable = descriptors
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        prctl(PR_SET_CHILD_SUBREAPER, 1)
        if os.fork() != 0:
            become_keeper(keeper_socket, executable, self.takeover.supervisor_pid)
        os.close(keeper_socket)
        os.close(executable)
        self.takeover.run(connection, socket.socket(fileno=placeholder_socket))

    def receive_call(self, connection: socket.socket) -> list[int]:
        """Return the descriptors that a stepwatch has sent, or none if its attempt must start cold."""
        caller = peer_of(connection)
        if caller is None:
            return []
        self.takeover.supervisor_pid = caller
        attempt, descriptors, _, _ = socket.recv_fds(connection, MAX_CALL_SIZE, DESCRIPTORS_IN_CALL)
        if attempt != self.checked_attempt:
            self.checked_attempt = attempt
            self.changed_file = self.takeover.preloaded.changed_file()
        if self.changed_file is not None:
            connection.sendall(os.fsencode(f"{self.changed_file} has changed on disk"))
            return []
        return descriptors


def become_keeper(keeper_socket: int, executable: int, supervisor_pid: int) -> NoReturn:
    """Turn the command's parent into the attempt's keeper, so that all of the attempt descends from its keeper."""
    close_descriptors(keep=[0, 1, 2, keeper_socket, executable])
    os.set_inheritable(keeper_socket, True)
    restore_priority(supervisor_pid)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.execve(f"/proc/self/fd/{executable}", ["sw-keeper", str(keeper_socket)], {})
