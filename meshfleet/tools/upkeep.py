"""Looking after the ledger as a whole."""

import os
from typing import Annotated

import msgspec
import trio

from meshfleet.fleets.mesh import Mesh
from meshfleet.model.errors import InvalidRequest
from meshfleet.model.paging import page
from meshfleet.model.records import Record, now
from meshfleet.model.spec import Arguments
from meshfleet.tools.caller import Caller
from meshfleet.tools.registry import Count, Id, operation
from meshfleet.upkeep import transfer
from meshfleet.upkeep.archive import Report
from meshfleet.upkeep.audit import Verdict, audit
from meshfleet.upkeep.pruning import Prune, Pruned

FilePath = Annotated[str, msgspec.Meta(min_length=1, max_length=4096)]


def _one_at_a_time(_: Mesh) -> trio.Lock:
    """Each of these reads the ledger and its files for a while, and counts on no other changing them."""
    return trio.Lock()


def _absolute(caller: Caller, path: str) -> str:
    if "\0" in path:
        raise InvalidRequest("A path cannot hold a NUL character.")
    if path.startswith("~/"):
        path = caller.environment.variables.get("HOME", "~") + path[1:]
    return os.path.realpath(os.path.join(caller.cwd, path))


def _listing(counts: dict[str, int]) -> str:
    return ", ".join(f"{kind}: {number}" for kind, number in counts.items()) or "nothing"


@operation(Arguments, waits=True, read_only=True)
async def verify_ledger(caller: Caller, args: Arguments) -> Verdict:
    """Audit the store. ok means no errors; warnings are only oddities.

    The checks are listed in [moving-in.md](moving-in.md#verify).
    """
    async with caller.mesh.part(_one_at_a_time):
        verdict = await trio.to_thread.run_sync(audit, caller.mesh.home, abandon_on_cancel=True)
    verdict.findings, _ = page(verdict.findings, len(verdict.findings))
    return verdict


class ImportLedger(Arguments):
    path: FilePath
    dry_run: bool = False


class Imported(Report, kw_only=True, omit_defaults=False):
    message: str


@operation(ImportLedger, agents="refused", listed=False, waits=True)
async def import_ledger(caller: Caller, args: ImportLedger) -> Imported:
    """Add the records of an export, or of a ledger of agent-mesh. It starts nothing, and may be repeated.

    See [moving-in.md](moving-in.md#import).
    """
    async with caller.mesh.part(_one_at_a_time):
        report = await transfer.import_from(caller.mesh, _absolute(caller, args.path), dry_run=args.dry_run)
    sentences = (
        f"{'Would import' if args.dry_run else 'Imported'} {_listing(report.imported)}.",
        report.already_present and f"Here already, and left as they are: {_listing(report.already_present)}.",
        report.skipped_count and f"Skipped {report.skipped_count}.",
        report.changed_count and f"Changed {report.changed_count}.",
    )
    message = " ".join(sentence for sentence in sentences if isinstance(sentence, str))
    return Imported(**msgspec.structs.asdict(report), message=message)


class ExportLedger(Arguments):
    path: FilePath


class Exported(Record):
    path: str
    bytes: int
    counts: dict[str, int]
    message: str


@operation(ExportLedger, agents="refused", listed=False, waits=True)
async def export_ledger(caller: Caller, args: ExportLedger) -> Exported:
    """Write the whole ledger, as it is at one instant, to a JSON file that `import_ledger` reads."""
    path = _absolute(caller, args.path)
    async with caller.mesh.part(_one_at_a_time):
        counts = await transfer.export_to(caller.mesh, path)
    return Exported(path, os.path.getsize(path), counts, f"Exported {_listing(counts)} to {path}.")


class PruneLedger(Arguments):
    older_than_ms: Count | None = None
    fleet_id: Id | None = None
    discard_unmerged: bool = False
    dry_run: bool = False


@operation(PruneLedger, agents="refused", listed=False, waits=True)
async def prune_ledger(caller: Caller, args: PruneLedger) -> Pruned:
    """Delete the fleets that ended over `older_than_ms` ago, or one fleet, with their mail, output and branches.

    It spares running fleets, and unmerged work unless `discard_unmerged` is set.
    See [moving-in.md](moving-in.md#prune).
    """
    if args.older_than_ms is None and args.fleet_id is None:
        raise InvalidRequest("Pass older_than_ms, or fleet_id.")
    async with caller.mesh.part(_one_at_a_time):
        only = caller.fleet(args.fleet_id) if args.fleet_id else None
        if only and only.parent_fleet_id:
            *_, top = caller.store.lineage(only)
            raise InvalidRequest(f"An agent spawned that fleet, so it is pruned with fleet {top.id}.")
        before = 2**53 if args.older_than_ms is None else now() - args.older_than_ms
        prune = Prune(
            caller.mesh,
            caller.environment,
            before=before,
            discard=args.discard_unmerged,
            dry_run=args.dry_run,
        )
        return await prune.run(only.id if only else None)
