"""What an agent is told, around its own prompt. Other agents' text is joined to it, and never interpreted."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
import trio

from meshfleet.fleets.outputs import open_output, size_of
from meshfleet.ledger.store import Store
from meshfleet.model.home import Home
from meshfleet.model.mail import Message
from meshfleet.model.records import Agent

PEERS_NAMED = 20
INLINE_OUTPUT_BYTES = 32 * 1024  # about 8,000 tokens; a longer output is handed over as a file
INLINE_TOTAL_BYTES = 128 * 1024


@dataclass
class Prompt:
    parts: list[str] = field(default_factory=list)
    readable: list[str] = field(default_factory=list)  # folders that hold files which it names
    room: int = INLINE_TOTAL_BYTES


async def compose(home: Home, store: Store, agent: Agent, *, for_model: bool) -> Prompt:
    """A command gets its prompt as it was given, and after it only the outputs that it depends on."""
    prompt = Prompt()
    fresh = for_model and agent.session_id is None
    if fresh:
        prompt.parts.append(_briefing(store, agent))
        for turn in range(1, agent.turn):  # the CLI has lost the conversation, so retell it
            prompt.parts.append(f"<earlier_task>\n{_task(store, agent, turn)}\n</earlier_task>")
            await _hand_over(prompt, home, store, agent, agent, turn)
    elif for_model and agent.run > agent.runs_before_turn:
        prompt.parts.append(
            "Your last run on this task was cut short. Go on from where it stopped, and do not redo the "
            "steps that are finished. The task, again:"
        )
    prompt.parts.append(_task(store, agent, agent.turn))
    if fresh or agent.turn == 1:
        for dependency in map(store.agent, agent.depends_on):
            for turn in range(1, dependency.turn + 1):
                await _hand_over(prompt, home, store, agent, dependency, turn)
    return prompt


def mail_prompt(messages: Sequence[Message]) -> str:
    lines = b"\n".join(map(msgspec.json.encode, messages)).decode()
    return f"You have new mail, one message a line. Act on each, answer where asked, and acknowledge it.\n{lines}\n"


def _task(store: Store, agent: Agent, turn: int) -> str:
    task: str = store.value("SELECT prompt FROM turns WHERE agent_id = ? AND turn = ?", agent.id, turn)
    return task


def _briefing(store: Store, agent: Agent) -> str:
    peers = store.column(
        "SELECT coalesce(name || ', ', '') || role || ' (' || id || ')' FROM agents "
        "WHERE fleet_id = ? AND id != ? ORDER BY position LIMIT ?",
        *(agent.fleet_id, agent.id, PEERS_NAMED + 1),
    )
    if len(peers) > PEERS_NAMED:
        peers[PEERS_NAMED] = "and more, which fleet_status lists"
    return (
        f"<briefing>\nYou are {agent.label} (role: {agent.role}; id {agent.id}), an agent in the Meshfleet "
        f"fleet {agent.fleet_id}. Your peers: {'; '.join(peers) or 'none'}.\n"
        'With the meshfleet tools, send_message reaches a peer by name, role or id, "orchestrator" (who '
        'started you) or "*" (all peers). get_inbox reads your mail, and waits for it with wait_ms; '
        "ack_message clears it. Your own ids are the defaults.\n"
        "You run unattended, and what you answer is your result.\n</briefing>"
    )


async def _hand_over(
    prompt: Prompt, home: Home, store: Store, agent: Agent, author: Agent, turn: int
) -> None:
    tag = f"<output from={msgspec.json.encode(author.label).decode()}>"
    with open_output(home, store, author, turn) as source:
        size = size_of(source)
        if size <= min(INLINE_OUTPUT_BYTES, prompt.room):
            prompt.room -= size
            prompt.parts.append(f"{tag}\n{source.read().decode(errors='replace')}\n</output>")
            return
    folder = f"{home.agent_folder(agent.id)}/inputs"
    path = f"{folder}/{author.id}.{turn}.txt"
    os.makedirs(folder, exist_ok=True)
    with open(path, "wb") as copy:
        for offset in range(0, size, 2**20):
            with open_output(home, store, author, turn) as source:
                source.seek(offset)
                copy.write(source.read(2**20))
            await trio.lowlevel.checkpoint()
    prompt.readable = [folder]
    prompt.parts.append(f"{tag}\nIt has {size} bytes, so read it from this file:\n{path}\n</output>")
