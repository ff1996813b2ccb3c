"""`results` and `logs`: what agents wrote."""

import time
from collections.abc import Iterator
from typing import Annotated, Literal

import typer

from meshfleet.cli import views
from meshfleet.cli.calls import Json, ask, find_agent_id, find_fleet_id, pages, usual_fleet
from meshfleet.cli.output import Styled, bold, dim, err, out
from meshfleet.cli.parameters import (
    AsJson,
    Follow,
    InFleet,
    SomeAgents,
    UsualFleet,
    agent_and_fleet_names,
    label,
)
from meshfleet.cli.progress import BREATH_SECONDS, TICK_MS, Roster
from meshfleet.cli.text import one_line
from meshfleet.model.errors import InvalidRequest, NotFound
from meshfleet.model.wire import LONGEST_WAIT_MS

WIDEST_PREFIX = 24


def results(fleet: UsualFleet = None, agents: SomeAgents = None, as_json: AsJson = False) -> None:
    """Print agents' whole outputs.

    One agent's output comes bare, so it can be piped. Several each get a heading.
    """
    print_results(usual_fleet(fleet), agents or None, as_json=as_json)


def print_results(fleet: str, agents: list[str] | None, *, as_json: bool) -> None:
    fleet_id = find_fleet_id(fleet)
    whole: list[Json] = []
    printed = 0
    for page in pages("collect_results", fleet_id=fleet_id, agent_ids=agents):
        for result in page["results"]:
            if as_json:
                whole.append(_completed(result))
                continue
            if printed:
                out.line()
            _print_result(
                result, alone=not printed and len(page["results"]) == 1 and "next_offset" not in page
            )
            printed += 1
    if as_json:
        out.json({"fleet_id": fleet_id, "status": page["status"], "results": whole})
    elif out.is_terminal:
        out.end_line()


def _pieces(result: Json) -> Iterator[str]:
    yield result.get("output", "")
    offset, turn = result.get("next_offset"), result.get("turn", 1)
    while offset is not None:
        page = ask("read_output", agent_id=result["agent_id"], turn=turn, offset=offset)
        yield page["output"]
        offset = page["next_offset"] if page["output"] and not page["eof"] else None


def _completed(result: Json) -> Json:
    rest = {name: value for name, value in result.items() if name != "next_offset"}
    return {**rest, "output": "".join(_pieces(result))} if "output" in result else rest


def _print_result(result: Json, *, alone: bool) -> None:
    name, status = one_line(label(result)), result["status"]
    if not alone:
        out.line(dim("── "), bold(name), " ", views.state(status), dim(" ──"))
    for piece in _pieces(result):
        out.exact(piece)
    remarks = err if alone else out
    if alone and status != "complete":
        if out.is_terminal:
            out.end_line()
        err.line(bold(name), " is ", views.state(status))
    if error := views.error_of(result):
        remarks.line(Styled(error.rstrip(), "red" if status == "failed" else "dim"))
    if refused := result.get("refused_tools"):
        remarks.line(Styled(f"Refused tools: {one_line(', '.join(refused))}", "yellow"))
    if result.get("diffstat"):
        remarks.line(dim(f"{result['branch']}: {one_line(result['diffstat'])}"))


class Tail:
    """One agent's output as it grows, through its retries."""

    def __init__(self, agent_id: str, offset: int, **choice: object) -> None:
        self.ended = False
        self._id, self._offset, self._choice = agent_id, offset, choice
        self._run = 0

    def read(self, wait_ms: int = 0) -> Iterator[Json]:
        """The pages that are there now, or that come within `wait_ms`."""
        while True:
            page = ask("read_output", agent_id=self._id, **self._choice, offset=self._offset, wait_ms=wait_ms)
            if self._run and page["run"] != self._run:
                yield from Tail(self._id, self._offset, **{**self._choice, "run": self._run}).read()
                self._run, self._offset = page["run"], 0
                continue
            self._run, self._offset, self.ended = page["run"], page["next_offset"], page["eof"]
            if page["output"]:
                yield page
            if self.ended or not page["output"]:
                return
            wait_ms = 0


def logs(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="AGENT|FLEET",
            help="An agent, or a fleet for all of its agents. By default the newest fleet.",
            autocompletion=agent_and_fleet_names,
        ),
    ] = None,
    fleet: InFleet = None,
    follow: Follow = False,
    stream: Annotated[
        Literal["output", "stdout", "stderr"],
        typer.Option(help="The answer, or one of the process's raw streams."),
    ] = "output",
    run: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="An earlier launch, counted from 1.")
    ] = None,
    turn: Annotated[int | None, typer.Option(min=1, metavar="N", help="An earlier turn's output.")] = None,
    last: Annotated[
        int | None, typer.Option(min=1, metavar="BYTES", help="Start this far from the end.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print output as it is so far, or follow it live."""
    offset = -(last or 0)
    try:
        agent_id = name and find_agent_id(name, fleet)
    except NotFound:
        if fleet:
            raise
        agent_id = None
    if agent_id:
        return _log_agent(Tail(agent_id, offset, stream=stream, run=run, turn=turn), follow, as_json)
    try:
        roster = Roster(usual_fleet(fleet if name is None else name))
    except NotFound:
        if name is None:
            raise
        raise NotFound(f'No agent or fleet is called "{name}". list_fleets shows the fleets.') from None
    if run or turn:
        raise InvalidRequest("--run and --turn need one agent.")
    return _log_fleet(roster, offset, stream, follow, as_json)


def _log_agent(tail: Tail, follow: bool, as_json: bool) -> None:
    run = None
    wait_ms = 0
    while True:
        for page in tail.read(wait_ms):
            if as_json:
                out.json(page, compact=True)
                continue
            if run not in (None, page["run"]):
                out.end_line()
                err.line(Styled(f"── run {page['run']} ──", "yellow"))
            run = page["run"]
            out.exact(page["output"])
        if tail.ended or not follow:
            break
        wait_ms = LONGEST_WAIT_MS
    if out.is_terminal:
        out.end_line()


def _log_fleet(roster: Roster, offset: int, stream: str, follow: bool, as_json: bool) -> None:
    tails: dict[str, Tail] = {}
    width = min(WIDEST_PREFIX, max((len(label(agent)) for agent in roster.agents.values()), default=0))
    speaker = None  # whose line is open
    roster.update(0)
    while True:
        for agent_id, agent in roster.agents.items():
            tail = tails.get(agent_id) or tails.setdefault(agent_id, Tail(agent_id, offset, stream=stream))
            waiting = agent["status"] == "pending" and not agent.get("run")
            if waiting or (tail.ended and agent["status"] != "running"):
                continue
            prefix = out.paint(Styled(f"{one_line(label(agent)):{width}} │ ", "cyan"))
            for page in tail.read():
                if as_json:
                    out.json(page, compact=True)
                    continue
                if speaker != (agent_id, page["run"]):
                    out.end_line()
                speaker = agent_id, page["run"]
                out.prefixed(prefix, page["output"])
        if not follow or roster.fleet["status"] != "running":
            return out.end_line()
        time.sleep(BREATH_SECONDS)
        roster.update(TICK_MS)
