"""A limit on how many run at once."""

import contextlib
import heapq
import itertools
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field

import trio


@dataclass(order=True)
class _Ticket:
    priority: tuple[int, int]
    limit: int = field(compare=False)
    granted: trio.Event = field(compare=False, default_factory=trio.Event)
    withdrawn: bool = field(compare=False, default=False)


class Slots:
    """Unlike `trio.CapacityLimiter`, it has priorities and can count work that is running already."""

    def __init__(self) -> None:
        self.used = 0
        self._queue: list[_Ticket] = []
        self._arrivals = itertools.count()

    @contextlib.contextmanager
    def occupy(self) -> Iterator[None]:
        """Hold a slot at once, whatever the limit."""
        self.used += 1
        try:
            yield
        finally:
            self.used -= 1
            self._grant()

    @contextlib.asynccontextmanager
    async def acquire(self, limit: int, priority: int) -> AsyncIterator[None]:
        """Hold a slot once fewer than `limit` are in use. The lowest priority number goes first."""
        ticket = _Ticket((priority, next(self._arrivals)), limit)
        heapq.heappush(self._queue, ticket)
        try:
            # Trio runs the tasks of one tick in no fixed order: let them all queue, or occupy, first.
            await trio.lowlevel.checkpoint()
            self._grant()
            await ticket.granted.wait()
            yield
        finally:
            ticket.withdrawn = True
            self.used -= ticket.granted.is_set()
            self._grant()

    def _grant(self) -> None:
        while self._queue and (self._queue[0].withdrawn or self.used < self._queue[0].limit):
            ticket = heapq.heappop(self._queue)
            if not ticket.withdrawn:
                self.used += 1
                ticket.granted.set()
