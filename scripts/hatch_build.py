"""Puts the program, its manual and its completions into the wheel."""

from __future__ import annotations

import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Hook(BuildHookInterface):  # type: ignore[type-arg]  # Its parameters differ between versions.
    """Builds the program, unless STEPWATCH_TREE names a folder that scripts/stage.sh has already filled.

    STEPWATCH_PLATFORM replaces this machine's platform in the wheel's tag.
    """

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        tree = Path(os.environ.get("STEPWATCH_TREE", self.scratch.name))
        if "STEPWATCH_TREE" not in os.environ:
            if not shutil.which("go"):
                raise RuntimeError("cannot build stepwatch without Go; install Go and a C compiler, or use a wheel")
            subprocess.run(["bash", "scripts/stage.sh", tree], cwd=self.root, check=True)
        platform = os.environ.get("STEPWATCH_PLATFORM", sysconfig.get_platform().replace("-", "_"))
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")
        build_data["shared_scripts"] = {str(tree / "bin/stepwatch"): "stepwatch"}
        build_data["shared_data"] = {str(tree / "share"): "share"}
