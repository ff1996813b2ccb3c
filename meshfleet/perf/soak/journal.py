"""The one file in which users, agents and the chaos write down what they did and what they were told.

Meshfleet never reads it. Each entry is a single append, so the file's order is the order of events.
"""

import collections
import contextlib
import json
from pathlib import Path
from typing import Any

RUSH = "rush"  # while a file of this name lies beside the journal, users do not pause

Entries = dict[str, list[dict[str, Any]]]


class Journal:
    def __init__(self, root: Path) -> None:
        self._path = root / "journal"

    def note(self, kind: str, **fields: object) -> None:
        # The first newline cuts off what a killed writer may have left unfinished.
        with self._path.open("ab", buffering=0) as file:
            file.write(b"\n%s\n" % json.dumps({"kind": kind, **fields}).encode())

    def read(self) -> Entries:
        """The entries of each kind. An entry's `place` orders it among all kinds."""
        entries: Entries = collections.defaultdict(list)
        for place, line in enumerate(self._path.read_bytes().splitlines()):
            with contextlib.suppress(ValueError):
                entry = json.loads(line)
                entries[entry["kind"]].append(entry | {"place": place})
        return entries
