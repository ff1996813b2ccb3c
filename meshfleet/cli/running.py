"""`run`, `wait`, `cancel`, `resume` and `follow-up`."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from meshfleet.cli import views
from meshfleet.cli.calls import Json, ask, call, new_key, own_fleet, usual_fleet
from meshfleet.cli.fleet_files import SUFFIXES, FileFormat, Format, blaming, read_fleet_file, unfilled
from meshfleet.cli.output import Styled, dim, err, out
from meshfleet.cli.parameters import (
    INTERRUPTED,
    TIMED_OUT,
    UNSUCCESSFUL,
    Agent,
    AsJson,
    Fleet,
    InFleet,
    SomeAgents,
    UsualFleet,
    duration_option,
    text_or_stdin,
)
from meshfleet.cli.progress import Roster, watch
from meshfleet.cli.results import print_results
from meshfleet.cli.text import plural, short
from meshfleet.model.errors import InvalidRequest

Detach = Annotated[bool, typer.Option("--detach", "-d", help="Print the fleet's id and return at once.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress, only questions and results.")]


def run(
    source: Annotated[
        str,
        typer.Argument(
            metavar="FILE|TEMPLATE",
            help="A JSON, TOML or YAML fleet file, - for standard input, or a saved template's name.",
        ),
    ],
    variables: Annotated[
        list[str] | None,
        typer.Option("--var", metavar="NAME=VALUE", help="Fill {{NAME}}. Repeat it for each."),
    ] = None,
    name: Annotated[str | None, typer.Option(help="Name the fleet. By default its file does.")] = None,
    file_format: FileFormat = None,
    detach: Detach = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Run a fleet, show its progress and print its results.

    Ctrl-C cancels the fleet. If only the terminal closes, the fleet goes on.
    """
    request = _request(source, file_format, _variables(variables or []))
    request = {"idempotency_key": new_key(), **request, **({"name": name} if name else {})}

    def spawn() -> Json:
        with blaming(source):
            return ask("spawn_fleet", **request)

    _see_through(spawn, fresh=True, detach=detach, quiet=quiet, as_json=as_json)


def _variables(given: list[str]) -> dict[str, str]:
    if wrong := [pair for pair in given if "=" not in pair]:
        raise InvalidRequest(f"--var takes NAME=VALUE, and `{wrong[0]}` has no =.")
    return dict(pair.split("=", 1) for pair in given)


def _request(source: str, file_format: Format | None, variables: dict[str, str]) -> Json:
    path = Path(source)
    if not (source == "-" or "/" in source or path.suffix.lower() in SUFFIXES or os.path.isfile(source)):
        return {"template": source, "variables": variables}
    request = read_fleet_file(source, file_format)
    request.pop("description", None)  # which an exported template has
    if path.is_file() and "template" not in request:
        request.setdefault("name", path.stem)
    if isinstance(defaults := request.get("variables") or {}, dict):
        request["variables"] = {**defaults, **variables}
    if not request["variables"] and (names := unfilled(request)):
        err.line(Styled(f"No --var was given, so agents will read {', '.join(names)} as written.", "yellow"))
    return request


def resume(
    fleet: Fleet,
    max_cost_usd: Annotated[float | None, typer.Option(help="A new budget in dollars.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="A new budget in tokens.")] = None,
    detach: Detach = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Run again the agents that did not complete."""

    def start() -> Json:
        resumed = call("resume_fleet", fleet_id=fleet, max_cost_usd=max_cost_usd, max_tokens=max_tokens)
        if not quiet:
            count = len(resumed["agent_ids"])
            err.line(dim(f"Resumed {plural(count, 'agent')}." if count else "No agent needs resuming."))
        return resumed

    _see_through(start, detach=detach, quiet=quiet, as_json=as_json)


def follow_up(
    agent: Agent,
    prompt: Annotated[
        str, typer.Argument(metavar="PROMPT", help="What to do next, or - for standard input.")
    ],
    fleet: InFleet = None,
    detach: Detach = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Give a finished agent another turn in the same conversation."""
    request = {"agent_id": agent, "prompt": text_or_stdin(prompt), "fleet_id": fleet}
    _see_through(lambda: call("follow_up", **request), detach=detach, quiet=quiet, as_json=as_json)


def _see_through(
    start: Callable[[], Json], *, fresh: bool = False, detach: bool, quiet: bool, as_json: bool
) -> None:
    """Start work and follow it. Ctrl-C cancels what was started: the fleet, or the one agent."""
    started: Json = {}
    try:
        with _interrupt_deferred():
            started = start()
        if detach:
            return _announce(started, quiet=quiet, as_json=as_json)
        roster = Roster(started["fleet_id"], from_start=fresh)
        if fresh and not quiet and not err.is_smart:
            err.line(
                "Started ", *views.fleet_title(roster.fleet), f" with {plural(len(roster.agents), 'agent')}"
            )
        watch(roster, only=started.get("agent_id"), quiet=quiet)
    except KeyboardInterrupt:
        if started:
            _cancel_interrupted(started)
        raise typer.Exit(INTERRUPTED) from None
    return _conclude(roster, started.get("agent_id"), quiet=quiet, as_json=as_json)


@contextlib.contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Hold back one Ctrl-C: until a start is answered, nobody knows what there is to cancel."""
    usual = signal.getsignal(signal.SIGINT)
    if usual == signal.SIG_IGN:  # a background job
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, usual))
    try:
        yield
    finally:
        interrupted = signal.signal(signal.SIGINT, usual) == usual
    if interrupted:
        raise KeyboardInterrupt


def _announce(started: Json, *, quiet: bool, as_json: bool) -> None:
    if as_json:
        return out.json(started)
    out.line(started["fleet_id"])
    if err.is_terminal and not quiet:
        err.line(dim(f"It runs on its own. Follow it with: meshfleet wait {short(started['fleet_id'])}"))
    return None


def _cancel_interrupted(started: Json) -> None:
    fleet = short(started["fleet_id"])
    what = f"agent {short(started['agent_id'])}" if "agent_id" in started else f"fleet {fleet}"
    err.line("\n" if err.is_terminal else "", Styled(f"Cancelling {what}…", "yellow"))
    try:
        cancelled = ask("cancel_fleet", fleet_id=started["fleet_id"], agent_id=started.get("agent_id"))
    except KeyboardInterrupt:
        err.line(f"Not waiting for it to stop. Check with: meshfleet status {fleet}")
    else:
        _report_cancelled(what, cancelled)


def _report_cancelled(what: str, reply: Json) -> None:
    verb = "Cancelled" if reply["ok"] else "Still stopping"
    err.line(Styled(f"{verb} {what}", "yellow"), f": {views.tally(reply['counts'])}.")
    err.line(dim(f"Go on with: meshfleet resume {short(reply['fleet_id'])}"))


def _conclude(roster: Roster, only: str | None, *, quiet: bool, as_json: bool) -> None:
    print_results(roster.id, [only] if only else None, as_json=as_json)
    complete = (roster.agents[only] if only else roster.fleet)["status"] == "complete"
    if not quiet:
        fleet = short(roster.id)
        err.line("\n" if out.is_terminal else "", *views.fleet_line(roster.fleet, roster.counts))
        if any(agent.get("diffstat") for agent in roster.agents.values()):
            err.line(
                dim(f"Review the work with: meshfleet diff {fleet}\nApply it with: meshfleet merge {fleet}")
            )
        if not complete:
            err.line(dim(f"Run what did not complete with: meshfleet resume {fleet}"))
    if not complete:
        raise typer.Exit(UNSUCCESSFUL)


def wait(
    fleet: UsualFleet = None,
    timeout: Annotated[int | None, duration_option(help="Give up after this long, such as 10m.")] = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Follow a fleet to its end and print its results.

    Ctrl-C and --timeout end only the waiting.
    """
    if fleet is None and own_fleet():
        raise InvalidRequest("Name the fleet to wait for. Your own cannot end while you wait.")
    roster = Roster(usual_fleet(fleet))
    goes_on = f"The fleet goes on. Stop it with: meshfleet cancel {short(roster.id)}"
    try:
        ended = watch(
            roster, until=None if timeout is None else time.monotonic() + timeout / 1000, quiet=quiet
        )
    except KeyboardInterrupt:
        err.line("\n" if err.is_terminal else "", goes_on)
        raise
    if not ended:
        if as_json:
            print_results(roster.id, None, as_json=True)
        err.line(f"Timed out with {views.tally(roster.counts)}. {goes_on}")
        raise typer.Exit(TIMED_OUT)
    _conclude(roster, None, quiet=quiet, as_json=as_json)


def cancel(fleet: Fleet, agents: SomeAgents = None, as_json: AsJson = False) -> None:
    """Stop a fleet, or some of its agents, with all that they spawned."""
    # Every name is checked before any agent is stopped.
    known = ask("collect_results", fleet_id=fleet, agent_ids=agents or [])
    for agent in agents or (None,):
        reply = ask("cancel_fleet", fleet_id=known["fleet_id"], agent_id=agent)
    what = ", ".join(agents) if agents else f"fleet {short(reply['fleet_id'])}"
    if as_json:
        out.json(reply)
    elif known["status"] != "running":
        err.line(f"Fleet {short(reply['fleet_id'])} had ended already: {views.tally(reply['counts'])}.")
    else:
        _report_cancelled(what, reply)
    if not reply["ok"]:
        raise typer.Exit(TIMED_OUT)
