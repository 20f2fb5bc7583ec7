"""An exception from a signal handler must reach the program, even if it is raised inside a call to stepwatch."""

import signal

import stepwatch


class Alarm(Exception):
    pass


def ring(*_):
    global rung
    rung = True
    raise Alarm


stepwatch.beat()
signal.signal(signal.SIGALRM, ring)
for _ in range(300):
    rung = False
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.0005)
        while not rung:
            stepwatch.beat()
            with stepwatch.phase("inner"):
                pass
        raise SystemExit("the alarm was swallowed")
    except Alarm:
        pass
print("finished")
