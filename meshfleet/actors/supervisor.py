"""A nursery whose children are restarted, and cannot take one another down.

Two things can go wrong with a child. Its *work* can fail, which it says by raising `Failure`. That
uses up an attempt, and the supervisor's strategy decides who restarts. Or the child itself can *crash*,
with any other exception. Then it alone runs again, after a pause, and no attempt is used.

A child owns its attempt count and the time of its next try, because those must outlive the process
that supervises it. So the supervisor decides, and the child records the decision and carries it out.
"""

import contextlib
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

import trio

from meshfleet.actors.mailbox import Wakeups
from meshfleet.actors.restart import Restart, RestartPolicy, decide
from meshfleet.model.spec import Strategy

log = logging.getLogger(__name__)

AFTER_CRASH = RestartPolicy(attempts=math.inf, base=0.05, cap=5.0)
RECOVERED_SECONDS = 5.0  # a child that ran this long had got over its last crash

Actor = Callable[[Wakeups], Awaitable[None]]


class Failure(Exception):
    """An attempt at a child's work failed. `record` must store what the supervisor decides."""

    def __init__(
        self, policy: RestartPolicy, attempt: int, record: Callable[[Restart | None], Awaitable[None]]
    ) -> None:
        self.policy = policy
        self.attempt = attempt
        self.record = record


class Supervisor:
    def __init__(self, nursery: trio.Nursery, strategy: Strategy) -> None:
        self._nursery = nursery
        self._strategy: Strategy = strategy
        self._positions: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._positions)

    def start(self, name: str, actor: Actor, position: int = 0) -> None:
        """Run `actor` until it returns, unless a child of that name is running already."""
        if name not in self._positions:
            self._positions[name] = position
            self._nursery.start_soon(self._keep, name, actor, name=name)

    async def _keep(self, name: str, actor: Actor) -> None:
        mailbox = Wakeups()
        crashes = 0
        while True:
            started = trio.current_time()
            try:
                try:
                    await actor(mailbox)
                    break
                except Failure as failure:
                    decision = decide(self._strategy, failure.policy, failure.attempt, name, self._in_order())
                    await failure.record(decision)
                    crashes = 0
            except Exception:
                crashes = 1 if trio.current_time() - started > RECOVERED_SECONDS else crashes + 1
                if crashes.bit_count() == 1:  # a lasting fault, such as a full disk, must not flood the log
                    log.exception("%s crashed (%d in a row)", name, crashes)
                await trio.sleep(AFTER_CRASH.delay(crashes))
        # No checkpoint lies between the actor's last look and this, so a `start` cannot fall in between.
        del self._positions[name]

    def _in_order(self) -> Iterator[str]:
        yield from sorted(self._positions, key=self._positions.__getitem__)


@contextlib.asynccontextmanager
async def supervise(strategy: Strategy = "one_for_one") -> AsyncIterator[Supervisor]:
    """Children run for as long as the block does, and are cancelled when it ends."""
    async with background() as nursery:
        yield Supervisor(nursery, strategy)


@contextlib.asynccontextmanager
async def background() -> AsyncIterator[trio.Nursery]:
    """A nursery that is cancelled when its block ends. A lone exception leaves it as itself, ungrouped."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
            nursery.cancel_scope.cancel()
        return
    except ExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        lone = group.exceptions[0]
    raise lone
