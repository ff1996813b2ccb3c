"""Waiting for agents, and reading what they produced."""

import itertools
from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec
import trio

from meshfleet.fleets.outputs import Source, open_file, open_output, output_file, run_of, size_of
from meshfleet.ledger.store import encode
from meshfleet.mail.addresses import inbox_of
from meshfleet.mail.inboxes import hand_over, unread_questions
from meshfleet.model.errors import InvalidRequest
from meshfleet.model.mail import ORCHESTRATOR, Message
from meshfleet.model.outcome import NO_USAGE, Reason, Usage
from meshfleet.model.paging import REPLY_BYTES, excerpt, page
from meshfleet.model.records import Agent, Record
from meshfleet.model.spec import Arguments
from meshfleet.model.states import ACTIVE, FleetStatus, Status
from meshfleet.model.wire import LONGEST_WAIT_MS
from meshfleet.tools.caller import Caller
from meshfleet.tools.registry import Count, Id, Limit, operation, seconds_to_wait

LEAST_SHARE = 200  # bytes of output that each result on a page is sure of
CUT = "Some outputs are cut: read_output(agent_id, offset=next_offset) gives the rest."


class Result(Record, kw_only=True):
    agent_id: str
    role: str
    status: Status
    name: str | None = None
    output: str | None = None
    next_offset: int | None = None  # where `read_output` goes on, if the output is cut
    error: str | None = None
    reason: Reason | None = None
    turn: int = 1
    usage: Usage = NO_USAGE
    refused_tools: list[str] = []
    branch: str | None = None
    diffstat: str | None = None


def _results(caller: Caller, agents: Iterable[Agent], room: int = REPLY_BYTES) -> tuple[list[Result], bool]:
    """As many results as fit, and whether any were left. Short outputs are whole; long ones share the rest."""
    chosen: list[tuple[Agent, Result]] = []
    more = False
    floor = 0
    for agent in agents:
        result = Result(
            agent_id=agent.id,
            role=agent.role,
            status=agent.status,
            name=agent.name,
            error=agent.error,
            reason=agent.reason,
            turn=agent.turn,
            usage=agent.usage,
            refused_tools=agent.refused_tools,
            branch=agent.branch,
            diffstat=agent.diffstat,
        )
        size = len(encode(result)) + len(',"output":"","next_offset":00000')
        floor += min(agent.output_bytes, LEAST_SHARE)
        if more := bool(chosen) and size + floor > room:
            break
        room -= size
        chosen.append((agent, result))

    with_output = sorted(
        (pair for pair in chosen if pair[0].output is not None), key=lambda p: p[0].output_bytes
    )
    for done, (agent, result) in enumerate(with_output):
        if agent.status not in ACTIVE:
            share = max(LEAST_SHARE, room // (len(with_output) - done))
            with open_output(caller.mesh.home, caller.store, agent) as source:
                result.output, used = excerpt(source.read(share), share, last=agent.output_bytes <= share)
            result.next_offset = used if used < agent.output_bytes else None
            room -= len(encode(result.output))
    return [result for _, result in chosen], more


class CollectResults(Arguments):
    fleet_id: Id
    agent_ids: list[Id] | None = None
    offset: Count = 0


class Results(Record):
    fleet_id: str
    status: FleetStatus
    results: list[Result]
    next_offset: int | None = None
    message: str | None = None


@operation(CollectResults, agents="listed", read_only=True)
async def collect_results(caller: Caller, args: CollectResults) -> Results:
    """Each agent's status, output and error as they are now. For more, pass next_offset as offset."""
    store, fleet = caller.store, caller.fleet(args.fleet_id)
    if args.agent_ids is None:
        agents = store.agents_from(Agent, fleet.id, args.offset)
    else:
        agents = (caller.find_agent(given, fleet.id) for given in args.agent_ids[args.offset :])
    results, more = _results(caller, agents)
    return Results(
        fleet.id, fleet.status, results, args.offset + len(results) if more else None, _cut(results)
    )


def _cut(results: list[Result]) -> str | None:
    return CUT if any(result.next_offset is not None for result in results) else None


class WaitFleet(Arguments):
    fleet_id: Id
    until: Annotated[Literal["all", "next"], msgspec.Meta(description="next: until any agent ends")] = "all"
    timeout_ms: Count = LONGEST_WAIT_MS
    cursor: Count | None = None


class Waited(Record, kw_only=True):
    fleet_id: str
    status: FleetStatus
    done: bool
    counts: dict[Status, int]
    results: list[Result]
    questions: list[Message] = []
    cursor: int | None = None
    next_offset: int | None = None
    message: str | None = None


@operation(WaitFleet, agents="listed", waits=True, read_only=True)
async def wait_fleet(caller: Caller, args: WaitFleet) -> Waited:
    """Wait up to 50 s for a fleet to end, and return its results. It returns early with an agent's
    question. Call it again until done.

    With `until: "next"`, it returns the agents that have ended since this connection last asked, or
    since `cursor`.
    """
    store, ledger = caller.store, caller.mesh.ledger
    fleet = caller.managed_fleet(args.fleet_id)  # waiting for its own fleet, an agent would wait for itself
    inbox = caller.agent.id if caller.agent else inbox_of(ORCHESTRATOR, fleet.id)
    cursor = caller.endings_seen.get(fleet.id, 0) if args.cursor is None else args.cursor
    ended = "FROM agents WHERE fleet_id = ? AND ended > ? ORDER BY ended"
    questions: list[Message] = []

    with (
        ledger.listen(("endings", fleet.id), ("inbox", inbox)) as news,
        trio.move_on_after(seconds_to_wait(args.timeout_ms)),
    ):
        while True:
            questions, _ = page(unread_questions(store, inbox), limit=20, room=REPLY_BYTES // 2)
            if questions or store.fleet(fleet.id).status != "running":
                break
            if args.until == "next" and store.value(f"SELECT 1 {ended}", fleet.id, cursor):
                break
            await news.receive()

    hand_over(ledger, inbox, questions)
    fleet = store.fleet(fleet.id)
    done = fleet.status != "running"
    reply = Waited(
        fleet_id=fleet.id,
        status=fleet.status,
        done=done,
        counts=store.status_counts(fleet.id),
        results=[],
        questions=questions,
    )
    room = REPLY_BYTES - len(encode(questions))
    if args.until == "next":
        reply.results, more = _results(
            caller, store.records(Agent, f"SELECT data {ended}", fleet.id, cursor), room
        )
        reply.cursor = store.agent(reply.results[-1].agent_id).ended if reply.results else cursor
        caller.endings_seen[fleet.id] = reply.cursor or 0
        reply.done = done and not more
    elif done:
        reply.results, more = _results(caller, store.agents_from(Agent, fleet.id), room)
        reply.next_offset = len(reply.results) if more else None
    advice = (
        questions and "Answer the questions with send_message.",
        not reply.done and "The fleet is still running: call wait_fleet again.",
        reply.next_offset and "collect_results(offset=next_offset) gives the other results.",
        _cut(reply.results),
    )
    reply.message = " ".join(sentence for sentence in advice if isinstance(sentence, str)) or None
    return reply


class ReadOutput(Arguments):
    agent_id: Id
    fleet_id: Id | None = None
    offset: Annotated[
        int, msgspec.Meta(ge=-(2**53), le=2**53, description="Bytes; negative is from the end")
    ] = 0
    limit: Limit = REPLY_BYTES
    wait_ms: Count = 0
    stream: Literal["output", "stdout", "stderr"] = "output"
    turn: Limit | None = None
    run: Limit | None = None


class Output(Record):
    agent_id: str
    status: Status
    turn: int
    run: int
    output: str
    offset: int
    next_offset: int
    size: int
    eof: bool  # the agent has ended, and this is the last of it


@operation(ReadOutput, agents="listed", waits=True, read_only=True)
async def read_output(caller: Caller, args: ReadOutput) -> Output:
    """A page of an agent's output, live or final. Pass next_offset as offset until eof.

    `wait_ms` waits for more. `stream` picks the CLI's raw `stdout` or `stderr` instead. `turn` picks an
    earlier turn's output, and `run` an earlier launch's. When the reply's `run` changes, a retry has
    begun, and its output starts at offset 0.
    """
    agent = caller.find_agent(args.agent_id, args.fleet_id)
    if (args.turn or 0) > agent.turn or (args.run or 0) > agent.run:
        raise InvalidRequest(f"{agent.label} has had {agent.turn} turn(s) and {agent.run} run(s).")
    reply = _read(caller, agent, args)
    if args.wait_ms:
        with (
            caller.mesh.ledger.listen(("output", agent.id), ("agent", agent.id)) as news,
            trio.move_on_after(seconds_to_wait(args.wait_ms)),
        ):
            while not (reply.output or reply.eof) and reply.run == agent.run:
                await news.receive()
                reply = _read(caller, caller.store.agent(agent.id), args)
    return reply


def _read(caller: Caller, agent: Agent, args: ReadOutput) -> Output:
    past = (args.turn or agent.turn) < agent.turn or (args.run or agent.run) < agent.run
    final = past or agent.status not in ACTIVE
    with _open(caller, agent, args) as source:
        size = size_of(source)
        start = min(args.offset, size) if args.offset >= 0 else max(0, size + args.offset)
        source.seek(start)
        data = source.read(min(max(args.limit, 4), REPLY_BYTES))  # 4 bytes hold any character
    if args.offset < 0 < start:
        torn = sum(1 for _ in itertools.takewhile(lambda byte: byte & 0xC0 == 0x80, data[:3]))
        start, data = start + torn, data[torn:]
    text, used = excerpt(data, REPLY_BYTES, last=final and start + len(data) == size)
    end = start + used
    turn, run = args.turn or agent.turn, args.run or agent.run
    return Output(agent.id, agent.status, turn, run, text, start, end, size, final and end == size)


def _open(caller: Caller, agent: Agent, args: ReadOutput) -> Source:
    if args.stream == "output" and args.run is None:
        return open_output(caller.mesh.home, caller.store, agent, args.turn)
    name = output_file(agent) if args.stream == "output" else args.stream
    return open_file(run_of(caller.mesh.home, agent, args.run), name)
