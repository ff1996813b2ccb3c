"""The heavy half of an export or an import. In a process of its own, it neither stalls nor swells the daemon.

It only reads the ledger. Its result is JSON on stdout; a refusal is a line on stderr, and a status of 3.
"""

import gc
import os
import sqlite3
import sys
from pathlib import Path

from meshfleet.ledger.store import encode
from meshfleet.model.errors import MeshError
from meshfleet.model.home import Home
from meshfleet.upkeep import sources
from meshfleet.upkeep.archive import Report
from meshfleet.upkeep.exporting import export
from meshfleet.upkeep.reading import frozen_store
from meshfleet.upkeep.staging import Stage
from meshfleet.upkeep.transfer import REFUSED


def work(job: str, home: Home, output: Path, source: str = "") -> object:
    with frozen_store(home) as store, output.open("wb") as file:
        if job == "export":
            counts = export(home, store, file)
            file.flush()
            os.fsync(file.fileno())
            return counts
        report = Report()
        stage = Stage(home, store, report, dry_run=job == "rehearse")
        for kind, records in (
            stage.choose(sources.read(Path(source), output.parent, report))._asdict().items()
        ):
            file.writelines(b"%s %s\n" % (kind.encode(), encode(record)) for record in records)
        return report


if __name__ == "__main__":
    gc.disable()  # it makes many records and no cycles
    try:
        sys.stdout.buffer.write(
            encode(work(sys.argv[1], Home(sys.argv[2]), Path(sys.argv[3]), *sys.argv[4:]))
        )
    except (MeshError, OSError, sqlite3.Error) as error:
        print(error, file=sys.stderr)
        sys.exit(REFUSED)
