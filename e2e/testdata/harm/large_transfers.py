"""Makes large system calls that never come back short in a process that gets no signal.

The arguments are the name of the call, and the seconds for which to compute between two calls.
"""

import ctypes
import os
import socket
import sys
import time

SIZE = 32 << 20
buffer = bytearray(SIZE)


def read_urandom():
    file = open("/dev/urandom", "rb", buffering=0)
    return lambda: file.readinto(buffer)


def getrandom():
    target = (ctypes.c_char * SIZE).from_buffer(buffer)
    return lambda: ctypes.CDLL(None).getrandom(target, SIZE, 0)


def sendfile():
    source = os.open("source", os.O_RDWR | os.O_CREAT)
    target = os.open("target", os.O_RDWR | os.O_CREAT)
    os.write(source, buffer)

    def copy():
        os.lseek(target, 0, os.SEEK_SET)
        return os.sendfile(target, source, 0, SIZE)

    return copy


def send_and_receive():
    ours, theirs = socket.socketpair()
    if os.fork() == 0:
        ours.close()
        while count := theirs.recv_into(buffer, SIZE, socket.MSG_WAITALL):
            theirs.sendall(b"y" if count == SIZE else b"n")
        os._exit(0)
    return lambda: ours.send(buffer) * (ours.recv(1) == b"y")


transfers = [read_urandom(), getrandom(), sendfile(), send_and_receive()]
names = ["urandom", "getrandom", "sendfile", "socket"]
transfer = transfers[names.index(sys.argv[1])]
compute_seconds = float(sys.argv[2])
print("ready", flush=True)
short = 0
while not os.path.exists("done"):
    end = time.monotonic() + compute_seconds
    while time.monotonic() < end:
        pass
    short += transfer() != SIZE
print("finished with", short, "short")
