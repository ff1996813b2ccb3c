"""`import`, `export`, `prune`, `verify`, `call` and `daemon`."""

import os
import time
from typing import Annotated

import typer

from meshfleet.cli.calls import Json, ask, call, in_commands
from meshfleet.cli.fleet_files import decode
from meshfleet.cli.output import Styled, bold, dim, err, out
from meshfleet.cli.parameters import (
    UNSUCCESSFUL,
    AnyFleet,
    AsJson,
    DryRun,
    duration_option,
    text_or_stdin,
)
from meshfleet.cli.text import amount, duration, one_line, plural, short
from meshfleet.client.blocking import BlockingClient
from meshfleet.client.connection import NotRunning
from meshfleet.model.errors import InvalidRequest, Unavailable
from meshfleet.model.home import find_home

STOP_SECONDS = 10

daemon = typer.Typer(help="Look at the daemon, or stop it. It starts by itself.", no_args_is_help=True)


def import_ledger(
    path: Annotated[str, typer.Argument(metavar="PATH", help="An export, or a ledger of agent-mesh.")],
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Add the history in an export, or in a ledger of agent-mesh. It may be repeated."""
    reply = call("import_ledger", path=path, dry_run=dry_run)
    if as_json:
        return out.json(reply)
    for kind in ("skipped", "changed"):
        for note in reply.get(kind, ()):
            out.line(Styled(f"{kind} ", "yellow"), one_line(f"{note['record']}: {note['why']}"))
    return out.line(in_commands(reply["message"]))


def export_ledger(
    path: Annotated[str, typer.Argument(metavar="PATH", help="The JSON file to write.")],
    as_json: AsJson = False,
) -> None:
    """Write the whole history to a file that `import` reads."""
    if path == "-":
        raise InvalidRequest("export writes a file. Give its path.")
    reply = call("export_ledger", path=path)
    if as_json:
        out.json(reply)
    else:
        out.line(reply["message"])


def prune(
    fleet: AnyFleet = None,
    older_than: Annotated[
        int | None, duration_option(help="Fleets that ended this long ago, such as 30d.")
    ] = None,
    discard_unmerged: Annotated[
        bool, typer.Option("--discard-unmerged", help="Delete branches that were never merged, too.")
    ] = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Delete ended fleets with their mail and output. Unmerged work is spared."""
    if fleet is None and older_than is None:
        raise InvalidRequest("Say what to prune: --older-than 30d, or a fleet.")
    reply = call(
        "prune_ledger",
        older_than_ms=older_than,
        fleet_id=fleet,
        discard_unmerged=discard_unmerged,
        dry_run=dry_run,
    )
    if as_json:
        out.json(reply)
    else:
        for spared in reply.get("spared", ()):
            out.line(
                Styled("spared ", "yellow"), f"{short(spared['fleet_id'])}: {in_commands(spared['why'])}"
            )
        out.line(in_commands(reply["message"]))
    if fleet and reply.get("spared"):
        raise typer.Exit(UNSUCCESSFUL)


def verify(as_json: AsJson = False) -> None:
    """Audit the ledger."""
    reply = ask("verify_ledger")
    if as_json:
        out.json(reply)
    else:
        for finding in reply["findings"]:
            severity = Styled(
                f"{finding['severity']:8}", "red" if finding["severity"] == "error" else "yellow"
            )
            out.line(severity, one_line(f"{finding['check']} {finding['subject']}: {finding['detail']}"))
        verdict = (
            Styled("The ledger is sound", "green") if reply["ok"] else Styled("The ledger has faults", "red")
        )
        out.line(verdict, f": {plural(reply['errors'], 'error')}, {plural(reply['warnings'], 'warning')}.")
    if not reply["ok"]:
        raise typer.Exit(UNSUCCESSFUL)


def call_tool(
    tool: Annotated[str, typer.Argument(metavar="TOOL", help="An operation, such as fleet_status.")],
    arguments: Annotated[
        str, typer.Argument(metavar="JSON", help="An object, or - for standard input.")
    ] = "{}",
    as_json: AsJson = False,
) -> None:
    """Call any operation, and print its reply as JSON."""
    try:
        request = decode(os.fsencode(text_or_stdin(arguments)), "json")
    except InvalidRequest as error:
        raise InvalidRequest(f"The arguments of {tool}: {error}") from None
    out.json(call(tool, **request))


def _health() -> Json | None:
    try:
        with BlockingClient(start=False) as client:
            return dict(client.call("get_health"))
    except NotRunning:
        return None


@daemon.command("status")
def daemon_status(as_json: AsJson = False) -> None:
    """Say whether the daemon runs, and how it is. This does not start it."""
    health = _health()
    if as_json:
        out.json({"running": True, **health} if health else {"running": False, "home": find_home().path})
    elif health is None:
        out.line("The daemon is not running. It starts when it is needed.")
    else:
        verdict = Styled(health["status"], {"ok": "green", "error": "red"}.get(health["status"], "yellow"))
        facts = {
            "version": health["version"],
            "pid": health["pid"],
            "up for": duration(health["uptime_ms"]),
            "home": health["home"],
            "running": f"{plural(health['running_fleets'], 'fleet')}, {plural(health['running_agents'], 'agent')}",
            "stored": ", ".join(
                plural(health[f"{kind}s"], kind) for kind in ("fleet", "agent", "message", "event")
            ),
            "ledger": f"{amount(health['ledger_bytes'])}B",
        }
        out.line(dim("status   "), verdict, f": {health['problem']}" if "problem" in health else "")
        for name, value in facts.items():
            out.line(dim(f"{name:9}"), str(value))
    if health is None or health["status"] == "error":
        raise typer.Exit(UNSUCCESSFUL)


@daemon.command("stop")
def daemon_stop(as_json: AsJson = False) -> None:
    """Stop the daemon. Running agents go on, and it comes back for them."""
    if health := _health():
        with BlockingClient(start=False) as client:
            _await_exit(client.call("stop_daemon")["pid"])
    if as_json:
        return out.json({"stopped": True, "pid": health["pid"]} if health else {"stopped": False})
    out.line(
        *(("Stopped the daemon, pid ", bold(str(health["pid"])), ".") if health else ("It was not running.",))
    )
    if health and health["running_agents"]:
        err.line(
            dim("Running agents go on, and the daemon comes back for them. `meshfleet cancel` stops a fleet.")
        )
    return None


def _await_exit(pid: int) -> None:
    import psutil

    give_up = time.monotonic() + STOP_SECONDS
    try:
        process = psutil.Process(pid)
        while process.status() != psutil.STATUS_ZOMBIE:  # in a container, nothing may reap it
            if time.monotonic() > give_up:
                raise Unavailable(f"The daemon, pid {pid}, has not stopped after {STOP_SECONDS} s.")
            time.sleep(0.01)
    except psutil.NoSuchProcess:
        pass
