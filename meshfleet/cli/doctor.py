"""`meshfleet doctor`: check the set-up, and say how to fix each finding."""

import os

import typer

from meshfleet.cli.output import Styled, out
from meshfleet.cli.parameters import UNSUCCESSFUL, AsJson

_STYLES = {"ok": "green", "note": "cyan", "warning": "yellow", "error": "red"}


def doctor(as_json: AsJson = False) -> None:
    """Check the home, the daemon, git and each agent CLI. Exits 1 if a check finds an error."""
    from meshfleet.cli.checks import examine

    findings = examine(os.environ)
    healthy = all(finding.level != "error" for finding in findings)
    if as_json:
        out.json({"ok": healthy, "findings": [finding._asdict() for finding in findings]})
    else:
        for subject, level, detail, fix in findings:
            text = (f"{detail}\nFix: {fix}" if fix else detail).replace("\n", "\n" + " " * 19)
            out.line(Styled(f"{level:8}", _STYLES[level]), f"{subject:11}{text}")
    if not healthy:
        raise typer.Exit(UNSUCCESSFUL)
