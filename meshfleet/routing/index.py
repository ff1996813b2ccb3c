"""The roster: who knows which term. Adding or removing an agent touches only its own terms."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from meshfleet.routing.bitsets import Postings
from meshfleet.routing.feedback import Feedback
from meshfleet.routing.tokens import LONGEST_PHRASE, analyse

DILUTION = 0.015  # what an agent's score loses each time its number of words grows by √2
LEAST = 0.85


class Profile(NamedTuple):
    agent_id: str
    fleet_id: str
    role: str
    skills: Sequence[str]

    @property
    def text(self) -> str:
        """What the embedding model reads."""
        return f"{self.role.replace('-', ' ')}: {' '.join(self.skills)}"


class Entry(NamedTuple):
    profile: Profile
    role: dict[str, str]  # each term of the role, and how the agent spelt it
    terms: dict[str, str]  # likewise, of the role and the skills
    focus: float


class Index:
    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}
        self.ids: dict[int, str] = {}  # apart from the entries, to break many ties quickly
        self.everyone = 0
        self.by_term = Postings()
        self.by_role = Postings()
        self.by_fleet = Postings()
        self.by_text = Postings()
        self.by_outcome = Postings()
        self.by_focus: dict[float, int] = {}
        self.feedback = Feedback()
        self._slots: dict[str, int] = {}
        self._free: list[int] = []

    def add(self, profile: Profile) -> None:
        """Replaces what the agent had registered before."""
        if profile.agent_id in self._slots and self.entries[self._slots[profile.agent_id]].profile == profile:
            return
        self.remove(profile.agent_id)
        slot = self._free.pop() if self._free else len(self.entries)
        self._slots[profile.agent_id], self.ids[slot] = slot, profile.agent_id
        self.entries[slot] = entry = _entry(profile)
        self.everyone |= 1 << slot
        self.by_focus[entry.focus] = self.by_focus.get(entry.focus, 0) | 1 << slot
        for postings, key in self._listings(entry):
            postings.add(key, slot)

    def remove(self, agent_id: str) -> None:
        if (slot := self._slots.pop(agent_id, None)) is None:
            return
        entry = self.entries.pop(slot)
        del self.ids[slot]
        self._free.append(slot)
        self.everyone ^= 1 << slot
        self.by_focus[entry.focus] ^= 1 << slot
        for postings, key in self._listings(entry):
            postings.remove(key, slot)

    def set_outcomes(self, agent_id: str, key: str, successes: int, failures: int) -> None:
        """The counts outlast the agent's entry, and may come before it."""
        if agent_id in self._slots and key not in self.feedback.keys_of(agent_id):
            self.by_outcome.add(key, self._slots[agent_id])
        self.feedback.set(agent_id, key, successes, failures)

    def _listings(self, entry: Entry) -> list[tuple[Postings, str]]:
        return [
            (self.by_fleet, entry.profile.fleet_id),
            (self.by_text, entry.profile.text),
            *((self.by_term, term) for term in entry.terms),
            *((self.by_role, term) for term in entry.role),
            *((self.by_outcome, key) for key in self.feedback.keys_of(entry.profile.agent_id)),
        ]


def _entry(profile: Profile) -> Entry:
    role_words, role_phrases = analyse(profile.role)
    # Skills of one word each may be a sentence that was cut up, so neighbours still form phrases.
    text = "".join(f"\n{skill}\n" if " " in skill else f"{skill} " for skill in profile.skills)
    words, phrases = analyse(text, longest=2)
    for skill in profile.skills:
        if 1 < skill.count(" ") + skill.count("-") < LONGEST_PHRASE:
            phrases += analyse(skill)[1]
    role = {word.term: word.text for word in role_phrases + role_words}
    terms = {word.term: word.text for word in phrases + words} | role
    breadth = len({word.term for word in words + role_words})
    return Entry(profile, role, terms, _focus(breadth))


def _focus(breadth: int) -> float:
    """A match means more from an agent that claims little. Coarse, since ranking visits each value."""
    return max(LEAST, (1 - DILUTION) ** int(2 * math.log2(max(breadth / 2, 1))))
