"""Keeps the standby out of the job's way.

A process without privileges can never lower its nice value again, and neither can its forks. So the standby keeps the
job's nice value, and sleeps while the CPUs are busy.
"""

from __future__ import annotations

import os
import time

from .description import read_file
from .process import set_oom_score_adj

# The standby checks for a shortage of CPUs each time it has run for this many seconds.
CHECK_INTERVAL = 0.02
# While CPUs are short, the standby sleeps this many times as long as it has run.
SLEEP_FACTOR = 3
MAX_OOM_SCORE_ADJ = 1000


def lower_priority() -> None:
    """Let the job's threads run first, and make the kernel kill the standby first if memory runs out."""
    if os.sched_getscheduler(0) == os.SCHED_OTHER:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    set_oom_score_adj(MAX_OOM_SCORE_ADJ)


def restore_priority(supervisor_pid: int) -> None:
    """Give a fork the priority of the stepwatch with this pid."""
    os.sched_setscheduler(0, os.sched_getscheduler(supervisor_pid), os.sched_getparam(supervisor_pid))
    set_oom_score_adj(int(read_file(f"/proc/{supervisor_pid}/oom_score_adj")))


def seconds_waited_for_cpu() -> float:
    try:
        return int(read_file("/proc/self/schedstat").split()[1]) / 1e9
    except FileNotFoundError:  # This kernel keeps no statistics of its scheduler.
        return 0


class Throttle:
    """Sleeps if the standby has had to wait for a CPU, which shows that the standby takes CPU time from the job."""

    def __init__(self) -> None:
        self.ran = time.thread_time()
        self.waited = seconds_waited_for_cpu()

    def sleep_if_cpus_are_busy(self) -> None:
        ran = time.thread_time() - self.ran
        if ran < CHECK_INTERVAL:
            return
        waited = seconds_waited_for_cpu() - self.waited
        time.sleep(SLEEP_FACTOR * min(ran, waited))
        self.ran += ran
        self.waited = seconds_waited_for_cpu()
