"""Runs under gevent, and must still get its signals."""

from gevent import monkey

monkey.patch_all()

import ctypes  # noqa: E402
import os  # noqa: E402
import signal  # noqa: E402
import time  # noqa: E402

import stepwatch  # noqa: E402

ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # In a process that is not dumpable, the hook starts its thread.
stepwatch.beat(1)
received = []
signal.signal(signal.SIGTERM, lambda *_: received.append("TERM"))
print("ready", flush=True)
while not os.path.exists("done"):
    time.sleep(0.01)
blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
os.kill(os.getpid(), signal.SIGTERM)
print("finished with", len(blocked), "blocked and", received)
