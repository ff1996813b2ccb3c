"""What the actors and operations of one daemon share."""

import collections
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

import trio

from meshfleet.actors.slots import Slots
from meshfleet.ledger.writer import Ledger, open_ledger
from meshfleet.model.home import Home
from meshfleet.model.records import now
from meshfleet.processes.runs import Launcher

T = TypeVar("T")


class Mesh:
    def __init__(self, home: Home, ledger: Ledger, launcher: Launcher) -> None:
        self.home = home
        self.ledger = ledger
        self.store = ledger.store
        self.launcher = launcher
        self.started_at = now()
        self.events_log = home.events_log
        self.leaving = trio.Event()
        # A pool for each depth, so that parents who wait for children cannot hold all the slots.
        self.slots: dict[int, Slots] = collections.defaultdict(Slots)
        self._parts: dict[Callable[[Mesh], Any], Any] = {}

    def part(self, make: Callable[["Mesh"], T]) -> T:
        """This mesh's one `make(mesh)`, built when it is first needed."""
        if make not in self._parts:
            self._parts[make] = make(self)
        part: T = self._parts[make]
        return part


@contextlib.asynccontextmanager
async def open_mesh(home: Home) -> AsyncIterator[Mesh]:
    async with open_ledger(home.ledger) as ledger, contextlib.aclosing(Launcher()) as launcher:
        yield Mesh(home, ledger, launcher)
