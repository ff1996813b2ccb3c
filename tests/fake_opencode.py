"""The start of a stand-in for `opencode run`. A test's code follows, with `prompt`, `attempt` and the helpers."""

import json
import os
import sys

if sys.argv[1] != "run":
    sys.exit()
prompt = sys.stdin.buffer.read().decode()
attempt = int(os.environ["MESHFLEET_ATTEMPT"])
with open("opencode-runs.jsonl", "a") as runs:
    runs.write(json.dumps({"argv": sys.argv[1:], "prompt": prompt, "env": dict(os.environ)}) + "\n")


def emit(kind, **part):
    print(json.dumps({"type": kind, "sessionID": "ses_1", "part": part}), flush=True)


def step(text="", reason="stop", cost=0.01, tokens=100):
    emit("step_start")
    if text:
        emit("text", text=text)
    counts = {"input": tokens, "output": 0, "reasoning": 0, "cache": {"read": 0, "write": 0}}
    emit("step_finish", reason=reason, cost=cost, tokens=counts)
