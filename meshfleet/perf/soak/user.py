"""A user of the soak: a process that does seeded work until its standard input ends, and may be killed.

It notes each reply after it has come, so all that the journal calls acknowledged really was.
"""

import contextlib
import itertools
import json
import os
import random
import select
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from meshfleet.client.blocking import BlockingClient
from meshfleet.model.errors import MeshError, StorageError, Unavailable
from meshfleet.perf.sandbox import MESHFLEET, McpClient
from meshfleet.perf.soak.journal import RUSH, Journal
from meshfleet.perf.work import SKILLS, capability, task

# What `agent.sh` can do, and how often it is asked to.
BEHAVIOURS = {"steady": 8, "slow": 3, "flaky": 3, "doomed": 1, "stubborn": 1, "littering": 2, "parent": 1}
OPEN_FLEETS = 2


@dataclass
class User:
    name: str
    seed: int
    pause: float
    through_mcp: bool
    post_office: str  # the fleet whose agents own the inboxes
    inboxes: list[str]
    own_inbox: str
    _fleets: list[str] = field(default_factory=list)
    _client: BlockingClient | McpClient | None = None

    def __post_init__(self) -> None:
        self._random = random.Random(f"{self.seed} {self.name}")
        self._numbers = itertools.count()
        self._journal = Journal(Path.home())

    def _steps(self) -> Iterator[Callable[[], None]]:
        yield from (self.spawn, self.send)  # however short the soak
        mix = {self.send: 40, self.read: 15, self.look: 15, self.route: 10, self.tend: 15, self.spawn: 3}
        while not select.select([0], [], [], 0 if (Path.home() / RUSH).exists() else self.pause)[0]:
            yield from self._random.choices(list(mix), list(mix.values()))

    def run(self) -> None:
        for step in self._steps():
            try:
                step()
            except StorageError:
                self._journal.note("store_was_full")
            except MeshError as error:
                self._journal.note("surprise", text=f"{self.name}, in {step.__name__}: {error}")
        if self._client:
            self._client.close()

    def call(self, operation: str, /, **arguments: object) -> Any:
        """Repeat a call until its outcome is known."""
        while True:
            try:
                self._client = self._client or (
                    McpClient([*MESHFLEET, "mcp"], os.environ, Path.cwd())
                    if self.through_mcp
                    else BlockingClient()
                )
                return self._client.call(operation, **arguments)
            except (Unavailable, EOFError, BrokenPipeError) as error:
                self._journal.note("outcome_unknown")
                if not isinstance(error, Unavailable) and self._client:  # its relay was killed
                    self._client.close()
                    self._client = None
            except MeshError as error:
                if "cannot be opened" not in str(error):
                    raise
                self._journal.note("store_was_full")  # no daemon can start on it, so the call never arrived

    def send(self) -> None:
        """One message or a batch. A payload is its sender's name and a rising number."""
        payloads = [f"{self.name} {next(self._numbers)}" for _ in range(self._random.choice([1] * 9 + [8]))]
        common = {"fleet_id": self.post_office, "type": "result"}
        batch = [
            common
            | {"to_agent_id": self._random.choice(self.inboxes), "payload": text, "idempotency_key": text}
            for text in payloads
        ]
        started = time.perf_counter()
        try:
            if len(batch) == 1:
                replies = [self.call("send_message", **batch[0])]
            else:
                replies = self.call("send_messages", messages=batch)["results"]
        except StorageError:
            self._journal.note("refused", payloads=payloads)
            raise
        if len(batch) == 1:
            self._journal.note("latency", at=time.time(), ms=(time.perf_counter() - started) * 1000)
        for mail, reply in zip(batch, replies, strict=True):
            self._journal.note(
                "sent", id=reply["message_id"], to=mail["to_agent_id"], payload=mail["payload"]
            )

    def read(self) -> None:
        messages = self.call("get_inbox", agent_id=self.own_inbox, limit=20)["messages"]
        self._journal.note("read", inbox=self.own_inbox, ids=[message["id"] for message in messages])
        for message in messages:
            self.call("ack_message", agent_id=self.own_inbox, message_id=message["id"])
            self._journal.note("acked", id=message["id"])

    def look(self) -> None:
        self.call(self._random.choice(["ping", "get_health", "list_fleets"]))

    def route(self) -> None:
        agent_id = f"specialist-{self._random.choice(SKILLS)}"
        self.call("register_capability", **capability(self._random, agent_id, self.post_office))
        self.call("route_work", description=task(self._random), top_n=3)

    def spawn(self) -> None:
        if len(self._fleets) == OPEN_FLEETS:
            return
        kinds = self._random.choices(
            list(BEHAVIOURS), list(BEHAVIOURS.values()), k=self._random.randint(1, 5)
        )
        agents: list[dict[str, object]] = []
        for index, kind in enumerate(kinds):
            agent: dict[str, object] = {"role": kind, "name": f"{kind}-{index}", "prompt": "go"}
            agent |= {"runtime": "opencode"} if self._random.random() < 0.3 else {"command": ["soak-agent"]}
            if kind == "stubborn":
                agent |= {"timeout_ms": 500, "max_attempts": 2}
            if agents and self._random.random() < 0.3:
                agent["depends_on"] = [self._random.choice(agents)["name"]]
            agents.append(agent)
        name = f"{self.name} {next(self._numbers)}"
        strategy = self._random.choice(["one_for_one", "one_for_one", "one_for_all", "rest_for_one"])
        reply = self.call("spawn_fleet", agents=agents, name=name, strategy=strategy, idempotency_key=name)
        self._journal.note("spawned", fleet=reply["fleet_id"], agents=reply["agent_ids"])
        self._fleets.append(reply["fleet_id"])

    def tend(self) -> None:
        """Look in on a fleet. Now and then cancel one that runs, or resume one that did not complete."""
        if not self._fleets:
            return
        fleet = self._random.choice(self._fleets)
        reply = self.call("wait_fleet", fleet_id=fleet, timeout_ms=5)
        for result in reply["results"]:
            if result["status"] == "complete":
                self._journal.note("result", agent=result["agent_id"], output=result["output"])
        if not reply["done"]:
            if self._random.random() < 0.03:
                self.call("cancel_fleet", fleet_id=fleet)
        elif reply["status"] != "complete" and self._random.random() < 0.3:
            self.call("resume_fleet", fleet_id=fleet)
        else:
            self._fleets.remove(fleet)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        User(**json.loads(sys.argv[1])).run()
