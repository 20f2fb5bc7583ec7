"""Scores "stepwatch analyze" on labelled logs, dumps and progress lines. docs/benchmarks.md has the results.

Usage: score_files.py STEPWATCH LABEL...

A LABEL is NAME.json, beside a folder NAME that holds the files of one job. It has these keys:

    causes     the acceptable causes; "none" stands for a healthy job
    culprits   the ranks to blame, or null if any answer will do
    mentions   texts, one of which must appear in the summary or in the description of a group of ranks
    ranks      the number of ranks whose stacks are shown (optional)
    action     "stop" or "retry", if the error calls for that (optional)

A LABEL may also be a table NAME.tsv with four columns: "step" or "not", a name, a source, and a line in which "@"
stands for a rising number.
"""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

NOTE_OF_ACTION = {"stop": "a restart cannot help", "retry": "restart the job with backoff"}


def analyze(stepwatch: str, path: str, text: str = "") -> dict[str, Any] | None:
    """Return the diagnosis, or None if the input was refused."""
    command = [stepwatch, "analyze", "--json", path]
    result = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    return json.loads(result.stdout) if result.returncode == 0 else None


def mistakes_in(diagnosis: dict[str, Any] | None, label: dict[str, Any]) -> Iterator[str]:
    if diagnosis is None:
        if "none" not in label["causes"]:
            yield "refused"
        return
    summary = diagnosis["summary"]
    cause = "none" if summary.startswith("the log shows no failure") else diagnosis["cause"]
    if cause not in label["causes"]:
        yield f"the cause is {cause}"
    if label["culprits"] is not None and diagnosis["culprits"] != sorted(label["culprits"]):
        yield f"the culprits are {diagnosis['culprits']}"
    places = [group.get(key, "") for group in diagnosis["groups"] for key in ("place", "waits", "doing")]
    shown = " ".join([summary, *places]).lower()
    if label["mentions"] and not any(mention.lower() in shown for mention in label["mentions"]):
        yield "nothing of the label is mentioned"
    ranks = sum(len(group["ranks"]) for group in diagnosis["groups"])
    if label.get("ranks", ranks) != ranks:
        yield f"there are {ranks} ranks"
    action = label.get("action")
    if action and not any(NOTE_OF_ACTION[action] in note for note in diagnosis.get("notes", [])):
        yield f"the action is not {action}"


def score_job(stepwatch: str, label_path: Path) -> tuple[str, str]:
    """Return the case's name, and what is wrong with its diagnosis."""
    folder = label_path.with_suffix("")
    label = json.loads(label_path.read_text())
    files = list(folder.iterdir())
    diagnosis = analyze(stepwatch, str(files[0] if len(files) == 1 else folder))
    return folder.name, "; ".join(mistakes_in(diagnosis, label))


def score_lines(stepwatch: str, table: Path) -> Iterator[tuple[str, str]]:
    for row in table.read_text().splitlines():
        wanted, name, _, line = row.split("\t", 3)
        text = "".join(line.replace("@", str(number)).replace("\\n", "\n") + "\n" for number in range(11, 16))
        diagnosis = analyze(stepwatch, "-", text)
        found = "step" if diagnosis is not None and "step" in diagnosis else "not"
        yield f"{wanted} {name}", "" if found == wanted else f"taken for {found}"


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    stepwatch, *labels = sys.argv[1:]
    results: list[tuple[str, str]] = []
    for label in map(Path, labels):
        if label.suffix == ".tsv":
            results += score_lines(stepwatch, label)
        else:
            results.append(score_job(stepwatch, label))
    for name, mistakes in results:
        if mistakes:
            print(f"{name}: {mistakes}")
    print(f"{sum(not mistakes for _, mistakes in results)} of {len(results)} right")


if __name__ == "__main__":
    main()
