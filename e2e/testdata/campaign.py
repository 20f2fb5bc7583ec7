"""A rank of the fault campaign. It leaves evidence of the invariants in its folder."""

import fcntl
import os
import signal
import time

import stepwatch

rank, attempt = int(os.environ["RANK"]), int(os.environ["STEPWATCH_ATTEMPT"])
alive = os.open(f"alive-{attempt}", os.O_RDWR | os.O_CREAT)
fcntl.flock(alive, fcntl.LOCK_SH)
with open("turn", "w") as turn, open(f"alive-{attempt - 1}", "w") as earlier:
    fcntl.flock(turn, fcntl.LOCK_EX)
    try:
        fcntl.flock(earlier, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        open("overlap", "w").close()

if os.fork() == 0:  # a daemon, which only a thorough kill finds
    os.setsid()
    os.closerange(0, 3)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while not os.path.exists("done"):
        time.sleep(0.1)
    os._exit(0)

journal = os.open("journal", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
with open(f"pid-{rank}", "w") as file:
    file.write(str(os.getpid()))
step = 1000 * attempt
while not os.path.exists("done"):
    step += 1
    line = f"line {attempt} {rank} {step}\n".encode()
    os.write(1, line + (b"x" * 30000 + b"\n") * os.path.exists("flood"))
    os.write(journal, line)
    stepwatch.beat(step)
    if attempt == 1 and os.path.exists("hang"):
        time.sleep(600)
    if attempt == 1 and rank == 1 and os.path.exists("crash"):
        raise KeyError(step)
    time.sleep(0.05)
