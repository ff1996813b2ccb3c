"""Workloads over MCP that use only the original's tools and fields, so that they fit any such server."""

import functools
import time
from concurrent.futures import ThreadPoolExecutor

from meshfleet.perf.bench import Bench, Workload, WorkloadFailed, memory_mib
from meshfleet.perf.report import sample, timed
from meshfleet.perf.sandbox import McpClient
from meshfleet.perf.work import capability, follow, task

EDITORS = 10
BATCH = 1000
SMALL_INBOX = 5
POLL_SECONDS = 0.02


def footprint(bench: Bench) -> None:
    bench.report.time("first client ready, cold", [timed(bench.connect)])
    bench.report.time("next client ready", sample(bench.connect, EDITORS - 1))
    bench.report.figures[f"memory, {EDITORS} clients (MiB)"] = memory_mib(bench.sandbox.processes())


def messaging(bench: Bench) -> None:
    report, calls, sends = bench.report, bench.profile.calls, bench.profile.sends
    client = bench.connect()
    fleet, (sender, early, busy, quiet) = bench.live_fleet(client, 4)

    def send(recipient: str) -> None:
        client.call("send_message", **bench.mail(fleet, sender, recipient))

    report.time("ping", sample(lambda: client.call("ping"), calls))
    report.time("send_message, first 500", sample(lambda: send(early), min(500, sends)))
    bulk = sample(lambda: send(busy), sends)
    report.time("send_message, in bulk", bulk)
    report.figures[f"{sends:,} sends, one at a time (ms)"] = sum(bulk)
    ids = _require_delivery(bench, client, busy, "one at a time")

    sample(lambda: send(quiet), SMALL_INBOX)
    beside = {"get_inbox": {"agent_id": quiet}, "fleet_status": {"fleet_id": fleet}, "get_health": {}}
    for tool, arguments in beside.items():
        read = functools.partial(client.call, tool, **arguments)
        report.time(f"{tool} beside {sends:,} messages", sample(read, calls))
    ack = functools.partial(client.call, "ack_message", agent_id=busy)
    acks = [timed(functools.partial(ack, message_id=message_id)) for message_id in ids[:calls]]
    report.time(f"ack_message beside {sends:,} messages", acks)


def batches(bench: Bench) -> None:
    client, sends = bench.connect(), bench.profile.sends
    fleet, (sender, recipient) = bench.live_fleet(client, 2)
    mail = [bench.mail(fleet, sender, recipient) for _ in range(sends)]
    bench.report.figures[f"{sends:,} sends in batches of {BATCH:,} (ms)"] = timed(
        lambda: [
            client.call("send_messages", messages=mail[at : at + BATCH]) for at in range(0, sends, BATCH)
        ]
    )
    _require_delivery(bench, client, recipient, "in batches")


def crowd(bench: Bench) -> None:
    first, sends, size = bench.connect(), bench.profile.sends, bench.profile.clients
    fleet, (recipient, *senders) = bench.live_fleet(first, size + 1)
    # As an agent's server, the original does not take the running agents for lost.
    clients = [bench.connect(AGENT_MESH_CHILD="1") for _ in senders]
    mail = [bench.mail(fleet, senders[number % size], recipient) for number in range(sends)]

    def send_share(seat: int) -> None:
        for message in mail[seat::size]:
            clients[seat].call("send_message", **message)

    with ThreadPoolExecutor(size) as threads:
        took = timed(lambda: list(threads.map(send_share, range(size))))
    bench.report.figures[f"{sends:,} sends from {size} clients (ms)"] = took
    _require_delivery(bench, first, recipient, f"from {size} clients")


def _require_delivery(bench: Bench, client: McpClient, recipient: str, how: str) -> list[str]:
    """The original's own gate. Returns the ids in the inbox."""
    ids = [message["id"] for message in follow(client.call, "get_inbox", "messages", agent_id=recipient)]
    sends = bench.profile.sends
    wrong = [] if len(ids) == len(set(ids)) == sends else [f"the inbox holds {len(ids):,}"]
    bench.report.require(f"{sends:,} messages in a fleet with none dropped, {how}", wrong)
    return ids


def routing(bench: Bench) -> None:
    client = bench.connect()
    fleet, _ = bench.live_fleet(client, 1)
    registered = matched = 0

    def route() -> None:
        nonlocal matched
        matched += len(client.call("route_work", description=task(bench.chance), top_n=3)["matches"])

    for size in sorted(bench.profile.rosters):
        for number in range(registered, size):
            client.call("register_capability", **capability(bench.chance, f"agent-{number}", fleet))
        registered = size
        route()  # whatever a server loads or indexes on first use
        bench.report.time(f"route_work, {size:,} agents", sample(route, bench.profile.calls))
    if not matched:
        raise WorkloadFailed("route_work never found a match.")


def spawning(bench: Bench) -> None:
    client = bench.connect()

    def run_fleet(size: int) -> None:
        agents = [{"role": f"worker-{index}", "prompt": "finish"} for index in range(size)]
        collect = functools.partial(
            client.call, "collect_results", fleet_id=client.call("spawn_fleet", agents=agents)["fleet_id"]
        )
        while True:
            page = collect()
            statuses = {result["status"] for result in page["results"]}
            while offset := page.get("next_offset"):
                page = collect(offset=offset)
                statuses |= {result["status"] for result in page["results"]}
            if statuses == {"complete"}:
                return
            if ended := statuses - {"pending", "running", "complete"}:
                raise WorkloadFailed(f"An agent ended as {ended.pop()}.")
            time.sleep(POLL_SECONDS)

    size = bench.profile.fleet
    run_fleet(1)
    bench.report.time(
        f"{size} agents, spawn to results", sample(lambda: run_fleet(size), bench.profile.starts)
    )


WORKLOADS: list[Workload] = [footprint, messaging, batches, crowd, routing, spawning]
