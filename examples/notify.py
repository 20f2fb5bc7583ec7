#!/usr/bin/env python3
"""Posts what stepwatch tells it to a chat, through an incoming webhook of Slack, Mattermost or Rocket.Chat.

It serves --on-exit, --on-incident, --on-warning and --on-cordon alike:

    WEBHOOK_URL=https://... stepwatch --on-exit examples/notify.py --on-warning examples/notify.py python train.py
"""

from __future__ import annotations

import html
import json
import os
import sys
import urllib.request


def main() -> None:
    document = json.load(sys.stdin)
    event = os.environ["STEPWATCH_EVENT"]
    if event in ("incident", "cordon"):
        facts = "{cause} on {host}: {summary}\n{action}: {reason}".format(**document)
    else:
        facts = document["summary"]
    # The summary can quote the job's output. Escaped and in a code block, that text cannot link or mention anyone.
    quoted = html.escape(facts, quote=False).replace("`", "'")
    job = os.environ.get("SLURM_JOB_ID", "a job")
    message = {"text": f"stepwatch, {event} of {job}, attempt {os.environ['STEPWATCH_ATTEMPT']}:\n```\n{quoted}\n```"}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(os.environ["WEBHOOK_URL"], json.dumps(message).encode(), headers)
    urllib.request.urlopen(request, timeout=20).close()


if __name__ == "__main__":
    main()
