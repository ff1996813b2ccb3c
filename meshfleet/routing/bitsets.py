"""Sets of agents as Python integers, with a bit for each agent.

One `&` or `|` then handles the whole roster in C, so a word that most agents share
costs no more than a rare one.
"""

from collections.abc import Iterable, Iterator
from itertools import compress, count

_FEW = 8
_BITS = 32  # of a total


def slots(agents: int) -> Iterable[int]:
    if agents.bit_count() * 8 > agents.bit_length():
        return compress(count(), bin(agents)[:1:-1].encode().replace(b"0", b"\0"))
    found = []
    while agents:
        found.append(agents.bit_length() - 1)
        agents ^= 1 << found[-1]
    return found


class Postings:
    """The agents under each key. Most keys have few, and a tuple of those is far smaller than a bitset."""

    def __init__(self) -> None:
        self._agents: dict[str, int | tuple[int, ...]] = {}
        self.keys = self._agents.keys()

    def __getitem__(self, key: str) -> int:
        held = self._agents.get(key, 0)
        if isinstance(held, int):
            return held
        agents = 0
        for slot in held:
            agents |= 1 << slot
        return agents

    def any_of(self, keys: frozenset[str]) -> int:
        agents = 0
        for key in self.keys & keys:
            agents |= self[key]
        return agents

    def add(self, key: str, slot: int) -> None:
        held = self._agents.get(key, ())
        if isinstance(held, tuple) and len(held) < _FEW:
            self._agents[key] = (*held, slot)
        else:
            self._agents[key] = self[key] | 1 << slot

    def remove(self, key: str, slot: int) -> None:
        held = self._agents.pop(key)
        if rest := held & ~(1 << slot) if isinstance(held, int) else tuple(s for s in held if s != slot):
            self._agents[key] = rest


class Totals:
    """A whole number for each agent, stored sideways: plane n is the set of agents whose bit n is 1."""

    def __init__(self) -> None:
        self._planes = [0] * _BITS
        self.scored = 0

    def add(self, agents: int, points: int) -> None:
        """Give each of `agents` the points, by long addition on all of them at once."""
        self.scored |= agents
        planes, carry, bit = self._planes, 0, 0
        while points or carry:
            plane = planes[bit]
            if points & 1:
                either = agents ^ carry
                planes[bit] = plane ^ either
                carry |= plane & either
            elif carry:
                planes[bit] = plane ^ carry
                carry &= plane
            points >>= 1
            bit += 1

    def descending(self, among: int) -> Iterator[tuple[int, int]]:
        """Each total that occurs `among` these agents, highest first, with those who have it."""
        planes = [(1 << bit, plane) for bit, plane in enumerate(self._planes) if plane][::-1]
        among &= self.scored
        while among:
            total, best = 0, among
            for value, plane in planes:
                if higher := best & plane:
                    total, best = total + value, higher
            yield total, best
            among ^= best
