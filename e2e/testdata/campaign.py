"""One rank of the job into which campaign_test.go injects faults.

The test controls the rank with files in the working directory:

    hang     In the first attempt, every rank hangs.
    crash    In the first attempt, rank 1 raises an exception.
    flood    Every step prints 30 kB more.
    done     The rank and its daemon exit.

The rank leaves these files for the test:

    pid-RANK   holds the rank's pid.
    journal    holds a copy of each step's line of output.
    overlap    exists if a process of the previous attempt was alive when this rank started.
"""

import fcntl
import os
import signal
import time

import stepwatch

rank = int(os.environ["RANK"])
attempt = int(os.environ["STEPWATCH_ATTEMPT"])


def lock_this_attempt():
    """Take a shared lock that lasts until both this process and its daemon have ended."""
    descriptor = os.open(f"alive-{attempt}", os.O_RDWR | os.O_CREAT)
    fcntl.flock(descriptor, fcntl.LOCK_SH)


def check_that_previous_attempt_has_ended():
    with open("turn", "w") as turn, open(f"alive-{attempt - 1}", "w") as previous:
        # The ranks take turns, so that one rank does not mistake the other's check for the previous attempt.
        fcntl.flock(turn, fcntl.LOCK_EX)
        try:
            fcntl.flock(previous, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            open("overlap", "w").close()


def start_daemon():
    """Fork a process that leaves the session and ignores SIGTERM, so that only a thorough kill ends it."""
    if os.fork() != 0:
        return
    os.setsid()
    os.closerange(0, 3)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while not os.path.exists("done"):
        time.sleep(0.1)
    os._exit(0)


def train():
    journal = os.open("journal", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    with open(f"pid-{rank}", "w") as file:
        file.write(str(os.getpid()))
    step = 1000 * attempt
    while not os.path.exists("done"):
        step += 1
        line = f"line {attempt} {rank} {step}\n".encode()
        filler = b"x" * 30000 + b"\n" if os.path.exists("flood") else b""
        os.write(1, line + filler)
        os.write(journal, line)
        stepwatch.beat(step)
        if attempt == 1 and os.path.exists("hang"):
            time.sleep(600)
        if attempt == 1 and rank == 1 and os.path.exists("crash"):
            raise KeyError(step)
        time.sleep(0.05)


lock_this_attempt()
check_that_previous_attempt_has_ended()
start_daemon()
train()
