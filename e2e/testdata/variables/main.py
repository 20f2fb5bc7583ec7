"""Fails, and then blocks in an exit handler, while its threads wait as those of PyTorch and filelock do."""

import atexit
import os
import sys
import threading

import file_baton
import filelock

arrived = threading.Semaphore(0)


def block():
    arrived.release()
    threading.Event().wait()


def init_process_group(backend, world_size=-1, rank=-1):
    create_store(0, 1000)


def create_store(rank, world_size):
    connect(rank, world_size) if sys.version_info < (3, 11) else block()
    return lambda: rank  # This makes the variable a cell, which can be read from Python 3.11 on.


def connect(rank, world_size):
    block()


def clean_up():
    try:
        open("missing.txt")
    finally:
        os.write(1, b"blocked %d\n" % os.getpid())
        block()


class BadSample(ValueError):
    pass


for name in ("baton", "baton-with-dict", "flock", "soft"):
    open(name, "w").close()
baton_with_dict = file_baton.FileBaton("baton-with-dict")
vars(baton_with_dict)  # This makes Python give the object a real __dict__, which has another layout in memory.
waits = [
    lambda: init_process_group("gloo"),
    lambda: file_baton.FileBaton("baton").wait(block),
    lambda: baton_with_dict.wait(block),
    lambda: filelock.FileLock().acquire(os.path.abspath("flock"), block),
    lambda: filelock.OwnSoftLock().acquire("soft", block),
]
for wait in waits:
    threading.Thread(target=wait, daemon=True).start()
    arrived.acquire()
atexit.register(clean_up)
raise BadSample("größe\n  17", 3)
