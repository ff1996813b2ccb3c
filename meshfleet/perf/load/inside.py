"""The parts, in this process: the floor under what a client sees."""

import functools
import math
import time
from collections.abc import Awaitable, Callable

import trio

from meshfleet.actors.mailbox import Mailbox, Wakeups
from meshfleet.actors.restart import Restart, RestartPolicy
from meshfleet.actors.supervisor import Failure, supervise
from meshfleet.ledger.writer import open_ledger
from meshfleet.mail import inboxes
from meshfleet.perf.bench import Bench
from meshfleet.perf.report import sample
from meshfleet.perf.work import capability, task
from meshfleet.routing.index import Index, Profile
from meshfleet.routing.ranking import rank
from meshfleet.routing.vocabulary import load_vocabulary

RANKING_GATES = {1000: 0.3, 10_000: 3.0}  # milliseconds, by the size of the roster


async def sample_async(action: Callable[[], Awaitable[object]], times: int) -> list[float]:
    samples = []
    for _ in range(times):
        started = time.perf_counter()
        await action()
        samples.append((time.perf_counter() - started) * 1000)
    return samples


def ranking(bench: Bench) -> None:
    index, vocabulary = Index(), load_vocabulary()
    for size in sorted(bench.profile.rosters):
        for number in range(len(index.entries), size):
            index.add(Profile(**capability(bench.chance, f"agent-{number}", "fleet")))
        samples = sample(lambda: rank(index, task(bench.chance), vocabulary, 3), bench.profile.calls)
        timing = bench.report.time(name := f"ranking {size:,} agents, in process", samples)
        if size in RANKING_GATES:
            bench.report.gate(name, timing.p50, under=RANKING_GATES[size], unit="ms")


def ledger(bench: Bench) -> None:
    trio.run(_ledger, bench)


async def _ledger(bench: Bench) -> None:
    report, calls = bench.report, bench.profile.calls
    quiet, busy = (inboxes.Draft("sender", to, "fleet", "result", "x" * 200) for to in ("quiet", "busy"))
    async with open_ledger(str(bench.sandbox.root / "ledger.db")) as writer:
        changes = {
            "ledger commit with fsync, in process": lambda tx: tx.set_meta("noise", bench.chance.random()),
            "send, in process": lambda tx: inboxes.post(tx, [busy]),
        }
        for name, change in changes.items():
            report.time(name, await sample_async(functools.partial(writer.write, change), calls))
        await writer.write(lambda tx: inboxes.post(tx, [busy] * bench.profile.sends + [quiet] * 5))
        report.time(
            "get_inbox, in process", sample(lambda: list(inboxes.waiting(writer.store, "quiet")), calls)
        )


def actors(bench: Bench) -> None:
    for name, work in {"actor messages": _pass_messages, "actor restarts": _restart}.items():
        started = time.perf_counter()
        trio.run(work, bench.profile.sends)
        bench.report.figures[f"{name} a second"] = bench.profile.sends / (time.perf_counter() - started)


async def _pass_messages(count: int) -> None:
    mailbox = Mailbox[int](64)

    async def produce(_: Wakeups) -> None:
        for number in range(count):
            await mailbox.send(number)

    async with supervise() as supervisor:
        supervisor.start("producer", produce)
        for _ in range(count):
            await mailbox.receive()


async def _restart(count: int) -> None:
    policy, done, failures = RestartPolicy(attempts=math.inf, base=0), trio.Event(), 0

    async def record(_: Restart | None) -> None:
        nonlocal failures
        failures += 1
        await trio.lowlevel.checkpoint()

    async def fail(_: Wakeups) -> None:
        if failures < count:
            raise Failure(policy, failures + 1, record)
        done.set()

    async with supervise() as supervisor:
        supervisor.start("failing", fail)
        await done.wait()
