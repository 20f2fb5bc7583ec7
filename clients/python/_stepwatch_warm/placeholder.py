"""Lets a fork of the standby take the place of a Python that has just started.

The process that has started this Python listens for a moment if it has a fork to offer. This Python then sends its
description and its descriptors, and waits. If the fork takes over, this Python is killed before it has run any of the
program. Otherwise the connection closes, and this Python runs the program itself.
"""

from __future__ import annotations

import _socket
import marshal
import os

from .description import describe_interpreter

# One message carries at most this many descriptors.
MAX_DESCRIPTORS = 253
LENGTH_SIZE = 4


def address_of_parent(folder: str, pid: int) -> str:
    """Return the abstract address at which a process expects the Python that it has started."""
    return f"\0{folder}/{pid}"


def peer_of(connection: _socket.socket) -> int | None:
    """Return the pid at the other end of a connection, or None if that process belongs to another user."""
    pid, uid, _gid = memoryview(connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)).cast("I")
    return pid if uid == os.geteuid() else None


def request_takeover(folder: str) -> None:
    """Return only if no fork takes this process's place."""
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        if connection.connect_ex(address_of_parent(folder, os.getppid())) == 0 and peer_of(connection) is not None:
            send_description(connection)
            connection.recv(1)
    except OSError:
        pass
    finally:
        connection.close()


def send_description(connection: _socket.socket) -> None:
    """Send the length of the description with the working directory and the descriptors, and then the description."""
    import struct

    from .process import describe_process, open_descriptors

    descriptors = [descriptor for descriptor in open_descriptors() if descriptor != connection.fileno()]
    data = marshal.dumps({**describe_interpreter(), **describe_process(), "descriptors": descriptors})
    directory = os.open(".", os.O_PATH)
    try:
        rights = struct.pack(f"{1 + len(descriptors)}i", directory, *descriptors)
        connection.sendmsg([len(data).to_bytes(LENGTH_SIZE, "big")], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)])
    finally:
        os.close(directory)
    connection.sendall(data)
