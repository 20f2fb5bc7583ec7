"""Many threads make garbage whose finalizers need the interpreter's own lock, until the file "done" appears."""

import ctypes
import gc
import os
import sys
import threading
import time

import stepwatch

if "unreadable" in sys.argv:
    ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # The stacks of a process that is not dumpable come from the hook.
stepwatch.beat(1)
gc.set_threshold(20)


class Item:
    def __init__(self):
        self.local = threading.local()
        self.cycle = self


def pause():
    time.sleep(0.02)


def work():
    while not os.path.exists("done"):
        Item()
        pause()


threads = [threading.Thread(target=work) for _ in range(64)]
for thread in threads:
    thread.start()
print("ready", flush=True)
for thread in threads:
    thread.join()
print("finished with the collector", "on" if gc.isenabled() else "off")
