"""Prints all that a program can tell about how it was started, as one line of JSON. warm_test.go compares attempts.

Without the argument "child", the program also starts itself as a child with many inherited settings of its own, and
describes how that child has ended.
"""

import atexit
import json
import os
import re
import resource
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings


def read(path):
    with open(path) as file:
        return file.read()


def describe():
    status = dict(line.split(":\t", 1) for line in read("/proc/self/status").splitlines() if ":\t" in line)
    status["SigIgn"] = status["SigIgn"][-7:]  # posix_spawn leaves the C library's two internal signals ignored.
    main = vars(sys.modules["__main__"])
    streams = (sys.stdin, sys.stdout, sys.stderr)
    descriptors = [int(name) for name in os.listdir("/proc/self/fd") if os.path.exists(f"/proc/self/fd/{name}")]
    return {
        "argv": [sys.argv, getattr(sys, "orig_argv", None), read("/proc/self/cmdline"), sys.executable],
        "main": [sorted(main), main["__name__"], main.get("__file__"), main["__package__"], main["__doc__"]],
        "loader": [type(main["__loader__"]).__name__, getattr(main["__spec__"], "name", None)],
        "stack": [(frame.filename, frame.name) for frame in traceback.extract_stack()],
        "path": sys.path,
        "flags": [str(sys.flags), sys.getrecursionlimit(), str(warnings.filters)],
        "environment": [list(os.environ.items()), read("/proc/self/environ")],
        "environment of a child": subprocess.check_output(["env"], text=True),
        "directory": os.getcwd(),
        "descriptors": [(fd, os.readlink(f"/proc/self/fd/{fd}"), os.get_inheritable(fd)) for fd in descriptors],
        "streams": [(s.name, s.encoding, s.errors, s.line_buffering, s.write_through, s.seekable()) for s in streams],
        "limits": read("/proc/self/limits"),
        "priority": [os.nice(0), os.sched_getscheduler(0), read("/proc/self/oom_score_adj")],
        "status": [status[key] for key in ("Name", "Umask", "SigBlk", "SigIgn", "SigCgt", "Cpus_allowed", "Threads")],
        "thread": threading.main_thread().native_id == os.getpid(),
        "parent": read(f"/proc/{os.getppid()}/comm"),
        "leads": [os.getpgrp() == os.getpid(), os.getsid(0) == os.getpid()],
        "group": None if os.getpgrp() == os.getpid() else os.getpgrp(),
    }


def report(name, value):
    text = json.dumps(value)
    # These parts differ between cold attempts too.
    text = re.sub(r"/\.stepwatch-\d+/\w+|(pipe|socket):\[\d+\]|localhost:\d+", "X", text)
    text = re.sub(r'STEPWATCH_ATTEMPT(=|", ")\d+|(OMPI_STEPWATCH_CONTACT).*?}}', "X", text)
    with open(os.path.join(os.environ["HOME"], "state-" + os.environ["STEPWATCH_ATTEMPT"]), "a") as file:
        print(name, text, file=file)


def change_child():
    os.umask(0o027)
    os.nice(3)
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 300))
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])


def run_child(ending, **options):
    script = os.path.join(os.environ["HOME"], "state.py")
    command = [sys.executable, "-u", script, "child", ending, "two words", ""]
    child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0, **options)
    pids = child.stdout.readline().decode().split()
    if ending == "wait":
        child.terminate()
    output, errors = map(bytes.decode, child.communicate())
    report(ending, [pids == [str(child.pid), str(os.getpid())], child.returncode, output, errors])


def main():
    report("before the import", "library" in sys.modules)
    atexit.register(print, "the program's exit handler")
    import library

    with open(os.path.join(os.environ["HOME"], "preloaded"), "a") as file:
        print(os.environ["STEPWATCH_ATTEMPT"], library.importer() != os.getpid(), file=file)
    for name, value in describe().items():
        report(name, value)
    if "child" in sys.argv:
        os.write(1, f"{os.getpid()} {os.getppid()}\n".encode())
        if "raise" in sys.argv:
            raise KeyError("on purpose")
        if "interrupt" in sys.argv:
            raise KeyboardInterrupt
        if "wait" in sys.argv:
            time.sleep(600)
        sys.exit(7)

    with open(os.devnull) as extra:
        environment = {**os.environ, "RANK": "1"}
        run_child("exit", env=environment, cwd="/", pass_fds=[extra.fileno()], preexec_fn=change_child)
    run_child("raise", start_new_session=True)
    run_child("interrupt", close_fds=False)
    run_child("wait")
    sys.path.append(os.environ["HOME"])
    import faults

    import stepwatch

    stepwatch.beat()
    faults.crash_once()


main()
