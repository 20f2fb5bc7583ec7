"""Starts stepwatch's hook, then hands over to the sitecustomize that this file hides.

Every Python that the job starts runs this file, so its syntax is that of all versions.
"""

import os
import sys

if sys.version_info >= (3, 9):  # noqa: UP036
    try:
        import _stepwatch_imports

        _stepwatch_imports.install()
    except Exception:
        pass

_here = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _here]
_this = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError as error:
    if getattr(error, "name", __name__) != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _this)
