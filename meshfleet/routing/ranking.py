"""Rank a roster for a task.

Each word or phrase of the task gives an agent points once, for the nearest term that the agent has:

    points = emphasis of the word × closeness of the term × rarity × (ROLE if the term is in the role)

Rarity is BM25's inverse document frequency, counted over the agents that match at least as closely.
So a far relative never looks rarer than the word itself, and many synonyms never add up to a literal match.
"""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

import msgspec

from meshfleet.routing import feedback
from meshfleet.routing.bitsets import Totals, slots
from meshfleet.routing.index import Entry, Index
from meshfleet.routing.tokens import Word, analyse
from meshfleet.routing.vocabulary import Ring, Vocabulary

ROLE = 1.4  # at most index.LEAST / vocabulary.SYNONYM, so that a literal match always wins
KNOWN = 1.3  # the emphasis of a word that the vocabulary lists; any other has 1
GENERIC = 0.25
PHRASE = 0.35  # on top of its words
MEANING = 7.0  # a cosine of 1 would be worth about this many rare words
UNRELATED = 0.1  # the cosine of texts that have nothing in common
RELATED = 0.2  # the least cosine that is a fit with no word in support
ENDED = 0.5
UNIT = 100  # points are whole numbers
LONGEST_TASK = 8000  # characters read; a long prompt says what it is about before its logs and listings
REASONS = 5


class Reason(msgspec.Struct, frozen=True):
    word: str  # of the task
    matched: str  # of the agent
    relation: str
    closeness: float

    def __str__(self) -> str:
        if self.relation == "literal":
            return self.word
        return f"{self.word} ~ {self.matched} ({self.relation} {self.closeness:.2g})"


class Match(msgspec.Struct, frozen=True):
    agent_id: str
    fleet_id: str
    role: str
    score: float
    weight: float
    reasons: list[Reason]  # the weightiest first
    successes: int
    failures: int


class _Award(NamedTuple):
    points: int
    agents: int
    word: str
    ring: Ring


def rank(
    index: Index,
    task: str,
    vocabulary: Vocabulary,
    top_n: int = 1,
    *,
    among: int | None = None,
    ended: int = 0,
    similar: Mapping[str, float] = {},
) -> list[Match]:
    """The best `top_n` of the agents `among`, by weight and then by id.

    The score of those in `ended` is halved. `similar` holds cosines with the task, by `Profile.text`.
    """
    among = index.everyone if among is None else among
    query = _query(task[:LONGEST_TASK], index, vocabulary)
    awards = [
        award for word, emphasis in query for award in _awards(index, among, word, emphasis, vocabulary)
    ]
    if similar:
        awards += _awards_for_meaning(index, among, similar, awards)
    totals = Totals()
    for award in awards:
        totals.add(award.agents, award.points)
    keys = index.feedback.keys_about(
        ring.terms for word, _ in query for ring in vocabulary.rings(word.term) if ring.closeness >= 0.5
    )
    awards.sort(key=lambda award: -award.points)
    matches = []
    for negated, agent_id, score, slot in _best(index, totals, ended, keys, top_n):
        entry = index.entries[slot]
        bit = 1 << slot
        reasons = [_reason(award, entry) for award in [a for a in awards if a.agents & bit][:REASONS]]
        counts = index.feedback.counts(agent_id, keys)
        profile = entry.profile
        matches.append(Match(agent_id, profile.fleet_id, profile.role, score, -negated, reasons, *counts))
    return matches


def _query(task: str, index: Index, vocabulary: Vocabulary) -> list[tuple[Word, float]]:
    """The words and phrases that could match, each once, with their emphasis."""
    words, phrases = analyse(task)
    query = {}
    for found, emphasis in (phrases, PHRASE), (words, 1.0):
        for word in found:
            if word.term in vocabulary.names:
                query[word.term] = word, GENERIC if word.generic else KNOWN
            elif word.term in index.by_term.keys:
                query[word.term] = word, emphasis * GENERIC if word.generic else emphasis
    return list(query.values())


def _awards(
    index: Index, among: int, word: Word, emphasis: float, vocabulary: Vocabulary
) -> Iterator[_Award]:
    size, matched = among.bit_count(), 0
    for ring in vocabulary.rings(word.term):
        if agents := index.by_term.any_of(ring.terms) & among:
            among ^= agents
            matched += agents.bit_count()
            points = UNIT * emphasis * ring.closeness * _rarity(matched, size)
            if by_role := index.by_role.any_of(ring.terms) & agents:
                yield _Award(math.ceil(points * ROLE), by_role, word.text, ring)
            if by_role != agents:
                yield _Award(math.ceil(points), agents ^ by_role, word.text, ring)


def _rarity(matched: int, size: int) -> float:
    # The constant keeps a term that every agent has worth something.
    return 0.25 + math.log((size + 2) / (matched + 0.5))


def _awards_for_meaning(
    index: Index, among: int, similar: Mapping[str, float], for_words: Sequence[_Award]
) -> list[_Award]:
    worth = UNIT * MEANING * _rarity(1, among.bit_count())
    supported = reduce(or_, (award.agents for award in for_words), 0)
    return [
        _Award(
            math.ceil(worth * (cosine - UNRELATED)),
            index.by_text[text] & (among if cosine >= RELATED else supported),
            "the task",
            Ring(cosine, "meaning", frozenset()),
        )
        for text, cosine in similar.items()
        if cosine > UNRELATED
    ]


def _best(
    index: Index, totals: Totals, ended: int, keys: frozenset[str], top_n: int
) -> list[tuple[float, str, float, int]]:
    """(-weight, id, score, slot) of the winners. Stops at the first score that no feedback could lift."""
    rated = index.by_outcome.any_of(keys)
    levels = [
        _levels(totals, part, focus * standing / UNIT, hope)
        for focus, agents in index.by_focus.items()
        for standing, group in ((1, agents & ~ended), (ENDED, agents & ended))
        for hope, part in ((1, group & ~rated), (feedback.BEST, group & rated))
        if part & totals.scored
    ]
    best: list[tuple[float, str, float, int]] = []
    ids, counts = index.ids, index.feedback.counts
    for bound, score, agents in heapq.merge(*levels):
        if len(best) == top_n and bound > best[-1][0]:
            break
        if agents & rated:
            best += [
                (-score * feedback.factor(*counts(ids[s], keys)), ids[s], score, s) for s in slots(agents)
            ]
        else:
            best += [
                (-score, ids[s], score, s) for s in heapq.nsmallest(top_n, slots(agents), ids.__getitem__)
            ]
        best.sort()
        del best[top_n:]
    return best


def _levels(totals: Totals, among: int, scale: float, hope: float) -> Iterator[tuple[float, float, int]]:
    """(-the most they could weigh, score, agents), from the best down."""
    for total, agents in totals.descending(among):
        score = round(total * scale, 4)
        yield -score * hope, score, agents


def _reason(award: _Award, entry: Entry) -> Reason:
    ring = award.ring
    if ring.relation == "literal":
        return Reason(award.word, award.word, ring.relation, ring.closeness)
    terms = ring.terms & entry.role.keys() or ring.terms & entry.terms.keys()
    matched = entry.terms[min(terms)] if terms else entry.profile.role
    return Reason(award.word, matched, ring.relation, ring.closeness)
