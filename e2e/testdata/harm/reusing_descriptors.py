"""Closes all descriptors as a daemon does, and opens its own under the same numbers."""

import os
import socket
import time

import stepwatch

before = os.listdir("/proc/self/fd")
stepwatch.beat(1)
assert os.listdir("/proc/self/fd") == before
assert len(os.listdir("/proc/self/task")) == 1
os.closerange(3, 256)
pairs = [socket.socketpair() for _ in range(4)]
for ours, theirs in pairs:
    ours.sendall(b"a")
    theirs.sendall(b"b")
print("ready", flush=True)
while not os.path.exists("done"):
    time.sleep(0.01)

child = os.fork()
with stepwatch.phase("after the fork"):
    stepwatch.beat(2 if child == 0 else 1)
if child == 0:
    for ours, theirs in pairs:
        ours.sendall(b"a")
        theirs.sendall(b"b")
    os._exit(0)
os.wait()
stepwatch.beat(77)
print("finished with", {ours.recv(99) + theirs.recv(99) for ours, theirs in pairs})
