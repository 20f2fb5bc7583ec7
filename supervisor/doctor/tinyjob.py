"""The job that "stepwatch doctor -- COMMAND" runs through the command. tinyjob.go reads what it reports.

The job reports both in a line of output and in a heartbeat, because a wrapper may block either. It must also run in a
Python that is too old for the hook.
"""

import json
import os
import socket
import sys
import time

# The step of the heartbeat says what has become of the hook.
LOADED, OLD_PYTHON, NO_SITE, IGNORES_ENVIRONMENT, PATH_REPLACED, NOT_RUN = range(7700001, 7700007)
TASK_PREFIXES = ("SLURM_PROCID", "SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_", "PMI_", "PMIX_NAMESPACE")


def hook_state():
    if "_stepwatch_imports" in sys.modules:
        return LOADED
    if sys.version_info < (3, 9):  # noqa: UP036
        return OLD_PYTHON
    if sys.flags.no_site:
        return NO_SITE
    if sys.flags.ignore_environment:
        return IGNORES_ENVIRONMENT
    return NOT_RUN if "/.stepwatch-" in os.environ.get("PYTHONPATH", "") else PATH_REPLACED


def send_heartbeat(step):
    path = os.environ.get("STEPWATCH_SOCKET")
    if not path:
        return "missing"
    connection = socket.socket(socket.AF_UNIX)
    if connection.connect_ex(path) != 0 and connection.connect_ex("\0" + path) != 0:
        return "unreachable"
    if step == LOADED:
        import stepwatch

        stepwatch.beat(step)
    else:
        connection.sendall(("hello 1\nstep " + str(step) + "\n").encode())
    open_connections.append(connection)
    return "connected"


def wait_for_doctor():
    try:
        with open("/proc/self/comm", "w") as name:
            name.write("python-doctor")
    except OSError:
        pass
    hook = hook_state()
    socket_state = send_heartbeat(hook)
    task = [name + "=" + value for name, value in os.environ.items() if name.startswith(TASK_PREFIXES)]
    sys.stdout.write("doctor-report " + json.dumps({"hook": hook, "socket": socket_state, "task": task}) + "\n")
    sys.stdout.flush()
    # The job ends by itself, since nothing may be able to kill it. Without a socket it ends sooner, because a wrapper
    # may hold the line back until the end.
    time.sleep(90 if socket_state == "connected" else 20)


open_connections = []
wait_for_doctor()
