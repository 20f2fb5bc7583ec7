#!/usr/bin/env python3
"""Posts an incident to a chat, through an incoming webhook of Slack, Mattermost or Rocket.Chat.

WEBHOOK_URL=https://... stepwatch --on-incident examples/notify.py python train.py
"""

from __future__ import annotations

import html
import json
import os
import sys
import urllib.request


def main() -> None:
    incident = json.load(sys.stdin)
    facts = "{cause} on {host}: {summary}\n{action}: {reason}".format(**incident)
    # The summary can quote the job's output. Escaped and in a code block, that text cannot link or mention anyone.
    quoted = html.escape(facts, quote=False).replace("`", "'")
    message = {"text": f"stepwatch, attempt {incident['attempt']}:\n```\n{quoted}\n```"}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(os.environ["WEBHOOK_URL"], json.dumps(message).encode(), headers)
    urllib.request.urlopen(request, timeout=20).close()


if __name__ == "__main__":
    main()
