"""The checker: it holds the journal, the process table and the files against what the daemon reports.

It reaches the daemon only as any client does. Each invariant yields its violations.
"""

import collections
import contextlib
import functools
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from meshfleet.model.home import RUN_VARIABLE
from meshfleet.perf.sandbox import Sandbox
from meshfleet.perf.soak.chaos import census
from meshfleet.perf.soak.journal import Entries, Journal
from meshfleet.perf.work import Call, follow

Violations = Iterator[str]

# The last line of a traceback, unless that exception was only being handled when another came.
_EXCEPTION = re.compile(r"^[ |]*([\w.]+(?:Error|Exception)\b.*)$(?![\s|]*During handling)", re.MULTILINE)
_FULL_STORE = re.compile(r"File too large|disk I/O error|no room to write")


class Checker:
    """For a sandbox in which all work has come to rest."""

    def __init__(self, sandbox: Sandbox, call: Call) -> None:
        self._sandbox = sandbox
        self._call = call

    def invariants(self) -> dict[str, Callable[[], Violations]]:
        return {
            "no acknowledged write is lost or doubled": self.writes,
            "no attempt runs twice": self.attempts,
            "results are what the agents produced": self.results,
            "inboxes keep their order": self.order,
            "every fleet ends": self.endings,
            "no process is left": self.processes,
            "events.log agrees with the ledger": self.event_log,
            "no unexpected error": self.errors,
        }

    @functools.cached_property
    def journal(self) -> Entries:
        return Journal(self._sandbox.root).read()

    @functools.cached_property
    def _messages(self) -> dict[str, Any]:
        return {
            message["id"]: message for message in follow(self._call, "list_messages", "messages", cursor=0)
        }

    @functools.cached_property
    def _events(self) -> list[Any]:
        return list(follow(self._call, "read_events", "events", cursor=0))

    @functools.cached_property
    def _fleets(self) -> list[Any]:
        pages = [self._call("list_fleets")]
        while cursor := pages[-1].get("next_cursor"):
            pages.append(self._call("list_fleets", cursor=cursor))
        return [fleet for page in pages for fleet in page["fleets"]]

    @functools.cached_property
    def _agents(self) -> dict[str, Any]:
        states = (self._call("fleet_status", fleet_id=fleet["id"]) for fleet in self._fleets)
        return {agent["id"]: agent for state in states for agent in state["agents"]}

    def writes(self) -> Violations:
        messages, journal = self._messages, self.journal
        for sent in journal["sent"]:
            stored = messages.get(sent["id"], {})
            if (stored.get("to_agent_id"), stored.get("payload")) != (sent["to"], sent["payload"]):
                yield f"message {sent['id']} was acknowledged, and is not stored as it was sent"
        for acked in journal["acked"]:
            if not messages.get(acked["id"], {}).get("acknowledged"):
                yield f"the ack of message {acked['id']} was acknowledged, and is not stored"
        for spawned in journal["spawned"]:
            if any(self._agents.get(id, {}).get("fleet_id") != spawned["fleet"] for id in spawned["agents"]):
                yield f"fleet {spawned['fleet']} was acknowledged, and is not stored whole"
        # Every message and every user's fleet has a text of its own.
        copies = collections.Counter(message["payload"] for message in messages.values())
        copies.update(fleet["name"] for fleet in self._fleets if "name" in fleet)
        yield from (f"'{text:.40}' is stored {count} times" for text, count in copies.items() if count > 1)
        for refused in journal["refused"]:
            # A write whose first outcome was unknown may be stored, but then its repeat needs no room.
            yield from (
                f"'{text}' was refused, and is stored" for text in refused["payloads"] if copies[text]
            )

    def attempts(self) -> Violations:
        # A resume, or a restart for a sibling's failure, rightly gives an agent the same number again.
        renewals: collections.Counter[str] = collections.Counter()
        launches = {}
        for event in self._events:
            if event["event"] in ("agent_resumed", "agent_group_restart"):
                renewals[event["agent_id"]] += 1
            elif event["event"] == "agent_started":
                agent = event["agent_id"]
                launches[f"{agent}.{event['run']}"] = agent, renewals[agent], event["turn"], event["attempt"]
        seen = set()
        for began in self.journal["began"]:
            launch = launches.get(began["run"])
            if launch is None or launch[2:] != (began["turn"], began["attempt"]):
                yield f"run {began['run']} began as attempt {began['attempt']}, and the ledger has {launch}"
            elif launch in seen:
                yield f"attempt {began['attempt']} ran a second time, as {began['run']}"
            seen.add(launch)
        began_at = {began["run"]: began["place"] for began in self.journal["began"]}
        for ended in self.journal["succeeded"] + self.journal["failed"]:
            agent, _, run = ended["run"].partition(".")
            if began_at.get(f"{agent}.{int(run) + 1}", ended["place"]) < ended["place"]:
                yield f"run {ended['run']} was still alive when the next one began"

    def results(self) -> Violations:
        succeeded = {entry["run"] for entry in self.journal["succeeded"]}
        killed = {fault.get("pid") for fault in self.journal["fault"]}
        for agent in self._agents.values():
            run = f"{agent['id']}.{agent.get('run', 0)}"
            if agent["status"] == "complete":
                if run not in succeeded or agent["output"].strip() != run:
                    yield f"{run} is complete with '{agent['output']:.60}', which is not what it did"
            elif agent["status"] == "interrupted" and killed.isdisjoint(self._pids_of(run)):
                yield f"{run} is interrupted ({agent['reason']}), though neither it nor its keeper was killed"
        for told in self.journal["result"]:
            agent = self._agents.get(told["agent"], {})
            if (agent.get("status"), agent.get("output")) != ("complete", told["output"]):
                yield f"a user was told that {told['agent']} is complete, and now it is {agent.get('status')}"
        # Work that succeeded may be done again only if something cut in before its exit.
        for event in self._events:
            if event["event"] == "agent_retry_scheduled" and event["last_error"] == "exit_code":
                run = self._run_before(event)
                if run in succeeded and killed.isdisjoint(self._pids_of(run)):
                    yield f"{run} succeeded, and was retried"

    @functools.cached_property
    def _starts(self) -> dict[str, list[Any]]:
        starts = collections.defaultdict(list)
        for event in self._events:
            if event["event"] == "agent_started":
                starts[event["agent_id"]].append(event)
        return starts

    def _run_before(self, event: Any) -> str:
        run = max(start["run"] for start in self._starts[event["agent_id"]] if start["seq"] < event["seq"])
        return f"{event['agent_id']}.{run}"

    def _pids_of(self, run: str) -> set[int]:
        """Its main process and its keeper, by the keeper's own report."""
        folder = self._sandbox.home / "runs" / run
        texts = [path.read_text() for path in (folder / "started", folder / "exit") if path.exists()]
        return {json.loads(text)[name] for text in texts if text for name in ("keeper", "pid")}

    def order(self) -> Violations:
        inboxes: dict[str, list[Any]] = collections.defaultdict(list)
        latest: dict[str, int] = {}
        for message in self._messages.values():
            inboxes[message["to_agent_id"]].append(message)
            sender, number, *_ = message["payload"].split()
            if int(number) < latest.get(sender, 0):
                yield f"{sender} sent number {number} before {latest[sender]}, and it is stored after it"
            latest[sender] = int(number)
        read: dict[str, dict[str, None]] = collections.defaultdict(dict)
        for page in self.journal["read"]:  # a page repeats what has not been acknowledged yet
            read[page["inbox"]] |= dict.fromkeys(page["ids"])
        pushed = [entry["id"] for entry in self.journal["pushed"]]
        for inbox, messages in inboxes.items():
            ids = [message["id"] for message in messages]
            if list(read[inbox]) != ids[: len(read[inbox])]:
                yield f"the reader of {inbox} was given its mail with a gap, or out of order"
            if inbox == self.journal["subscribed"][0]["inbox"] and pushed != ids:
                yield f"the subscriber of {inbox} was pushed {len(pushed)} messages, not its {len(ids)} in order"
            waiting = [
                message["id"] for message in follow(self._call, "get_inbox", "messages", agent_id=inbox)
            ]
            if waiting != [message["id"] for message in messages if not message["acknowledged"]]:
                yield f"the inbox of {inbox} does not hold its unacknowledged mail in order"

    def endings(self) -> Violations:
        for record in [*self._fleets, *self._agents.values()]:
            if record["status"] in ("pending", "running"):
                yield f"{record.get('role', 'fleet')} {record['id']} is still {record['status']}"
        for path in (self._sandbox.home / "environments").iterdir():
            yield f"the environment of fleet {path.name} is still on disk"

    def processes(self) -> Violations:
        daemon = self._call("get_health")["pid"]
        for part, process in census(self._sandbox):
            if process.pid != daemon and part != "launcher":
                with contextlib.suppress(psutil.Error):
                    run = os.path.basename(process.environ().get(RUN_VARIABLE, "no run"))
                    yield f"{part} {process.pid} ({process.name()}, of {run}) is still there"

    def event_log(self) -> Violations:
        paths = [self._sandbox.home / f"events.log{age}" for age in (".3", ".2", ".1", "")]
        lines = [line for path in paths if path.exists() for line in path.read_text().splitlines()]
        events = (
            self._events[-len(lines) :] if paths[0].exists() else self._events
        )  # rotation drops the oldest
        if len(lines) != len(events):
            yield f"it has {len(lines)} lines for {len(events)} events"
        for line, event in zip(lines, events, strict=False):
            if line != json.dumps(event, separators=(",", ":"), ensure_ascii=False):
                yield f"where event {event['seq']} belongs, it has: {line:.100}"
                break

    def errors(self) -> Violations:
        yield from (entry["text"] for entry in self.journal["surprise"])
        faults = {fault["name"] for fault in self.journal["fault"]}
        if self.journal["outcome_unknown"] and faults.isdisjoint({"daemon killed", "client killed"}):
            yield "a call lost its daemon, and none was killed"
        if self.journal["store_was_full"] and "store filled" not in faults:
            yield "a write was refused, and the store was never full"
        for log in [*self._sandbox.home.glob("daemon.log*"), *self._sandbox.root.glob("users.log")]:
            for line in _EXCEPTION.findall(log.read_text(errors="replace")):
                if not ("store filled" in faults and _FULL_STORE.search(line)):
                    yield f"{log.name}: {line:.200}"
