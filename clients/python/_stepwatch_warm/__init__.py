"""The Python side of --warm-restart. docs/architecture.md follows one warm restart through these files.

A Python process takes one of three parts, which start() chooses before the interpreter runs the program.

- In a cold attempt, it records its imports (recorder.py).
- The standby reads those recordings (plan.py), imports the same modules, and notes what each import has read and done
  (tracer.py). It then hides the modules, and waits (standby.py).
- In a warm attempt, it is a placeholder: it describes itself to a fork of the standby, and is killed (placeholder.py).
  The fork takes its place (takeover.py), and replays each preloaded import when the program gets to it (replay.py).
"""

import os

# Package supervisor/standby sets this variable to the folder for the recordings, or to STANDBY in the standby.
FOLDER_VARIABLE = "STEPWATCH_IMPORTS"
STANDBY = "standby"
# The folder is in memory, and a job that never makes a step may start any number of processes.
MAX_FILES = 1024


def start() -> None:
    """Take this process's part. In the standby, only the forks return, each to run the program of its placeholder."""
    folder = os.environ[FOLDER_VARIABLE]
    if folder == STANDBY:
        from . import standby

        standby.run()
        return
    from . import placeholder

    placeholder.request_takeover(folder)
    if os.path.isdir(folder) and len(os.listdir(folder)) < MAX_FILES:
        from .recorder import Recorder

        Recorder(folder).start()
