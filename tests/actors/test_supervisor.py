import logging
import math

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from meshfleet.actors.mailbox import Mailbox, Switchboard
from meshfleet.actors.restart import RestartPolicy, decide
from meshfleet.actors.slots import Slots
from meshfleet.actors.supervisor import Failure, background, supervise


@given(st.integers(1, 10_000))
def test_delays_double_within_their_jitter_up_to_the_cap(attempt):
    nominal = min(2 ** (attempt - 1), 300)
    assert 0.8 * nominal <= RestartPolicy(attempts=math.inf).delay(attempt) <= 1.2 * nominal


def test_delays_are_spread():
    delays = [RestartPolicy().delay(1) for _ in range(500)]
    assert min(delays) < 0.9 and max(delays) > 1.1


@pytest.mark.parametrize("fields", [{"attempts": 0}, {"base": -1}, {"factor": 0.5}, {"jitter": 1}])
def test_a_senseless_policy_is_refused(fields):
    with pytest.raises(ValueError, match="not a usable policy"):
        RestartPolicy(**fields)


@pytest.mark.parametrize(
    ("strategy", "siblings"), [("one_for_one", ()), ("one_for_all", ("a", "c")), ("rest_for_one", ("c",))]
)
def test_the_strategy_picks_who_restarts(strategy, siblings):
    assert decide(strategy, RestartPolicy(), 2, "b", "abc").siblings == siblings
    assert decide(strategy, RestartPolicy(), 3, "b", "abc") is None


async def test_a_failure_is_decided_until_it_is_permanent(autojump_clock):
    decisions = []

    async def record(decision):
        decisions.append(decision)

    async def failing(_):
        if None not in decisions:
            raise Failure(RestartPolicy(jitter=0), len(decisions) + 1, record)

    async with supervise("rest_for_one") as supervisor:
        supervisor.start("last", lambda _: trio.sleep_forever(), position=2)
        supervisor.start("failing", failing, position=1)
        supervisor.start("first", lambda _: trio.sleep_forever(), position=0)
        await trio.sleep(1)
        assert len(supervisor) == 2
    assert [d and (d.delay, d.siblings) for d in decisions] == [(1, ("last",)), (2, ("last",)), None]


async def test_a_crash_restarts_that_actor_alone_and_ever_more_slowly(autojump_clock, caplog):
    starts = {"steady": [], "crashing": []}

    async def actor(name):
        starts[name].append(trio.current_time())
        await trio.sleep(math.inf if name == "steady" else 0)
        raise RuntimeError("boom")

    with caplog.at_level(logging.ERROR):
        async with supervise("one_for_all") as supervisor:
            for name in [*starts, "steady"]:
                supervisor.start(name, lambda _, name=name: actor(name))
            await trio.sleep(60)
    assert len(starts["steady"]) == 1
    assert 12 < len(starts["crashing"]) < 25
    assert len(caplog.records) == 5


async def test_background_leaves_a_lone_exception_ungrouped():
    with pytest.raises(KeyError):
        async with background() as nursery:
            nursery.start_soon(trio.sleep_forever)
            raise KeyError


async def test_a_mailbox_is_bounded_and_keeps_order():
    mailbox = Mailbox(3)
    assert [mailbox.offer(n) for n in range(4)] == [True, True, True, False]
    assert await mailbox.receive_all() == [0, 1, 2]


def test_announcing_reaches_only_present_listeners():
    board = Switchboard()
    with board.listen("a") as heard, board.listen("b") as deaf:
        for _ in range(100):
            board.announce("a")
        assert (heard.drain(), deaf.drain()) == ([None], [])
    board.announce("a")
    assert heard.drain() == []


@given(st.integers(1, 4), st.lists(st.tuples(st.integers(1, 5), st.booleans()), min_size=1, max_size=12))
def test_slots_keep_their_limit_and_order_and_leak_nothing(limit, jobs):
    slots, started = Slots(), []

    async def job(priority, seconds, impatient):
        with trio.move_on_after(1.5 if impatient else math.inf):
            async with slots.acquire(limit, priority):
                assert slots.used <= limit
                started.append((trio.current_time(), priority))
                await trio.sleep(seconds)

    async def main():
        async with trio.open_nursery() as nursery:
            for priority, (seconds, impatient) in enumerate(jobs):
                nursery.start_soon(job, priority, seconds, impatient)

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    order = [priority for _, priority in sorted(started)]
    assert order == sorted(order)
    assert {n for n, (_, impatient) in enumerate(jobs) if not impatient} <= set(order)
    assert slots.used == 0
