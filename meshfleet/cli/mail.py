"""`send`, `inbox` and `ack`. Inside an agent they act as that agent, and elsewhere as the orchestrator."""

import functools
import time
from typing import Annotated, Literal

import typer

from meshfleet.cli import views
from meshfleet.cli.calls import (
    Json,
    ask,
    find_agent_id,
    find_fleet_id,
    gather,
    new_key,
    own_fleet,
    usual_fleet,
)
from meshfleet.cli.output import Styled, bold, dim, err, out
from meshfleet.cli.parameters import (
    TIMED_OUT,
    AsJson,
    Follow,
    InFleet,
    agent_names,
    duration_option,
    label,
    text_or_stdin,
)
from meshfleet.cli.text import clock, one_line
from meshfleet.model.errors import NotFound
from meshfleet.model.wire import LONGEST_WAIT_MS

MessageType = Literal["handoff", "question", "result", "alert", "request_help"]

ORCHESTRATOR = "orchestrator"

ActingAs = Annotated[
    str | None, typer.Option("--as", metavar="AGENT", help="Act for this agent.", autocompletion=agent_names)
]


def send(
    to: Annotated[
        str,
        typer.Argument(
            metavar="TO", help="An agent, `orchestrator`, or '*' for all.", autocompletion=agent_names
        ),
    ],
    text: Annotated[str, typer.Argument(metavar="TEXT", help="Up to 64 KiB, or - for standard input.")],
    kind: Annotated[
        MessageType | None, typer.Option("--type", "-t", help="By default handoff, or result for a reply.")
    ] = None,
    reply_to: Annotated[str | None, typer.Option(metavar="ID", help="The message that this answers.")] = None,
    fleet: InFleet = None,
    sender: ActingAs = None,
    as_json: AsJson = False,
) -> None:
    """Send a message, and print its id."""
    sent = ask(
        "send_message",
        to_agent_id=to if fleet else _settled(to),
        from_agent_id=sender if fleet else _settled(sender),
        fleet_id=fleet,
        type=kind or ("result" if reply_to else "handoff"),
        payload=text_or_stdin(text),
        correlation_id=reply_to,
        idempotency_key=new_key(),
    )
    if as_json:
        out.json(sent)
    else:
        out.line(sent["message_id"])


def _settled(agent: str | None) -> str | None:
    """An agent's whole id, which tells the daemon its fleet. A calling agent's fleet is known already."""
    if agent is None or agent == "*" or agent.lower() == ORCHESTRATOR or own_fleet():
        return agent
    try:
        return find_agent_id(agent, None)
    except NotFound:
        raise NotFound(f'No recent fleet has an agent "{agent}". Check the name, or pass --fleet.') from None


def inbox(
    agent: Annotated[
        str | None,
        typer.Argument(
            metavar="AGENT", help="By default your own, or the orchestrator's.", autocompletion=agent_names
        ),
    ] = None,
    fleet: InFleet = None,
    follow: Follow = False,
    wait: Annotated[int | None, duration_option(help="If it is empty, wait this long for mail.")] = None,
    acknowledge: Annotated[
        bool, typer.Option("--ack", help="Acknowledge each message once it is printed.")
    ] = False,
    limit: Annotated[
        int | None, typer.Option("--limit", "-n", min=1, metavar="N", help="Stop after N.")
    ] = None,
    bare: Annotated[bool, typer.Option("--bare", help="Print only each message's text.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print unacknowledged messages, oldest first."""
    if fleet or (agent or ORCHESTRATOR).lower() == ORCHESTRATOR:
        fleet = find_fleet_id(usual_fleet(fleet))
    give_up = time.monotonic() + (wait or 0) / 1000
    cursor = printed = 0
    while printed != limit:
        left_ms = 0 if printed else max(0, round((give_up - time.monotonic()) * 1000))
        wait_ms = LONGEST_WAIT_MS if follow and (printed or wait is None) else left_ms
        wanted = limit and limit - printed
        page = ask("get_inbox", agent_id=agent, fleet_id=fleet, cursor=cursor, wait_ms=wait_ms, limit=wanted)
        for message in page["messages"]:
            _print_message(message, bare=bare, as_json=as_json)
            if acknowledge:
                ask("ack_message", message_id=message["id"], agent_id=agent)
        cursor, printed = page["cursor"], printed + len(page["messages"])
        if not (page.get("more") or (follow and printed) or (wait_ms and not printed)):
            break
    if not printed and err.is_terminal:
        err.line(dim("No mail."))
    if not printed and wait is not None:
        raise typer.Exit(TIMED_OUT)


def _print_message(message: Json, *, bare: bool, as_json: bool) -> None:
    if as_json:
        out.json(message, compact=True)
    elif bare:
        out.exact(message["payload"].removesuffix("\n") + "\n")
    else:
        sender: str = _names(message["fleet_id"]).get(message["from_agent_id"]) or message["from_agent_id"]
        answers = f", answers {message['correlation_id']}" if "correlation_id" in message else ""
        kind = Styled(message["type"], "magenta")
        ids = dim(f"  {one_line(message['id'] + answers)}")
        out.line(dim(f"{clock(message['timestamp'])} "), kind, " from ", bold(one_line(sender)), ids)
        out.line(views.quoted(message["payload"]))


@functools.cache
def _names(fleet_id: str) -> dict[str, str]:
    return {
        agent["id"]: label(agent) for agent in gather("fleet_status", "agents", fleet_id=fleet_id)["agents"]
    }


def ack(
    messages: Annotated[list[str], typer.Argument(metavar="ID", help="Messages' whole ids.")],
    agent: ActingAs = None,
    as_json: AsJson = False,
) -> None:
    """Take messages out of the inbox, once they are dealt with."""
    done = {message: ask("ack_message", message_id=message, agent_id=agent)["ok"] for message in messages}
    if as_json:
        out.json({"acknowledged": done})
    if strays := [message for message, ok in done.items() if not ok]:
        raise NotFound(f"Unknown, or sent to another: {', '.join(strays)}. --as names the recipient.")
