"""What past outcomes say about an agent, for one kind of work."""

from collections import defaultdict
from collections.abc import Iterable

from meshfleet.routing.tokens import analyse, term_of

BEST = 1.5  # no factor reaches this


def factor(successes: int, failures: int) -> float:
    """Between 0.5 and 1.5. The 4 keeps a first outcome from deciding much."""
    return 1 + (successes - failures) / (successes + failures + 4) * 0.5


class Feedback:
    """Counts of successes and failures, by agent and capability key."""

    def __init__(self) -> None:
        self._counts: dict[str, dict[str, tuple[int, int]]] = {}
        self._terms: dict[str, set[str]] = {}
        self._keys: dict[str, set[str]] = defaultdict(set)

    def set(self, agent_id: str, key: str, successes: int, failures: int) -> None:
        self._counts.setdefault(agent_id, {})[key] = successes, failures
        if key not in self._terms:
            words, _ = analyse(key)
            telling = [word for word in words if not word.generic] or words
            self._terms[key] = {word.term for word in telling}
            for term in {*self._terms[key], term_of(key)}:
                self._keys[term].add(key)

    def keys_of(self, agent_id: str) -> Iterable[str]:
        return self._counts.get(agent_id, ())

    def keys_about(self, topics: Iterable[frozenset[str]]) -> frozenset[str]:
        """The keys of which a task with these terms mentions the whole, or at least half of the words."""
        if not self._keys:
            return frozenset()
        mentioned = {term for terms in topics for term in self._keys.keys() & terms}
        return frozenset(
            key
            for term in mentioned
            for key in self._keys[term]
            if term not in self._terms[key] or 2 * len(self._terms[key] & mentioned) >= len(self._terms[key])
        )

    def counts(self, agent_id: str, keys: frozenset[str]) -> tuple[int, int]:
        successes = failures = 0
        for key, (won, lost) in self._counts.get(agent_id, {}).items():
            if key in keys:
                successes += won
                failures += lost
        return successes, failures
