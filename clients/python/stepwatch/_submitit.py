"""Reports the jobs that a driver submits, and keeps a job's failure from its driver while a restart may follow.

The driver takes the job for finished as soon as the result file exists. So an error is written to the supervisor's
private folder instead, and the supervisor copies it to the result file if it gives the job up.
"""

from __future__ import annotations

import os
import sys
from typing import Any

from ._errors import ignore_errors
from ._link import link
from ._wrap import call_after


def watch_submissions(slurm: Any) -> None:
    """Tell the supervisor of jobs that go to Slurm. A restart of this process would submit them again."""

    def report_submission(*_args: object, **_kwargs: object) -> None:
        link.open(at_once=True)
        link.set_status("submitted", "submitted")

    call_after(slurm.SlurmExecutor, "_make_submission_command", report_submission)


def watch_results(utils: Any) -> None:
    """Redirect the result file that submitit writes while it handles the job's exception."""
    # The variable is removed, so that the jobs which this job submits report their errors as usual.
    if not os.environ.pop("STEPWATCH_HOLD_ERROR", ""):
        return
    held_path = os.path.join(os.path.dirname(link.socket_path), "submitit-error")
    original = utils.temporary_save_path

    def temporary_save_path(filepath: str | os.PathLike[str]) -> object:
        with ignore_errors:
            if sys.exc_info()[1] is not None and os.fspath(filepath).endswith("_result.pkl"):
                os.symlink(os.path.abspath(filepath), held_path + ".destination")
                filepath = held_path
        return original(filepath)

    utils.temporary_save_path = temporary_save_path
