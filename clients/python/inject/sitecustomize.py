"""Installs stepwatch's hook, and then runs any other sitecustomize module that this file hides.

Every Python that the job starts runs this file, so the file must keep to syntax that all versions understand.
"""

import os
import sys

if sys.version_info >= (3, 9):  # noqa: UP036
    try:
        import _stepwatch_imports

        _stepwatch_imports.install()
    except Exception:
        pass

# Without this folder on the path and this module in sys.modules, the same import finds the next sitecustomize.
_this_folder = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _this_folder]
_this_module = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError as error:
    if getattr(error, "name", __name__) != __name__:  # There is another sitecustomize, and an import in it has failed.
        raise
finally:
    sys.modules.setdefault(__name__, _this_module)

# This comes last, because a fork of the standby for --warm-restart goes on from here to run the job's program.
if sys.version_info >= (3, 9) and "STEPWATCH_IMPORTS" in os.environ:
    try:
        import _stepwatch_warm

        _stepwatch_warm.start()
    except Exception:
        pass
