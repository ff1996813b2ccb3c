"""`meshfleet doctor`: check the set-up, and say how to fix each finding."""

import json
import os
from typing import Annotated

import typer

from meshfleet.cli.text import printable

_COLOURS = {"ok": "green", "note": "blue", "warning": "yellow", "error": "red"}


def doctor(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Check the home, the daemon, git and each agent CLI. Exits 1 if a check finds an error."""
    from meshfleet.cli.checks import examine

    findings = examine(os.environ)
    healthy = all(finding.level != "error" for finding in findings)
    if as_json:
        print(json.dumps({"ok": healthy, "findings": [finding._asdict() for finding in findings]}))
    else:
        for subject, level, detail, fix in findings:
            label = f"{level:8}" if os.environ.get("NO_COLOR") else typer.style(f"{level:8}", _COLOURS[level])
            text = printable(f"{detail}\nFix: {fix}" if fix else detail).replace("\n", "\n" + " " * 19)
            typer.echo(f"{label}{subject:11}{text}")
    if not healthy:
        raise typer.Exit(1)
