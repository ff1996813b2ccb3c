"""Synonyms and the taxonomy: which terms stand near a term, and how near.

Only a task's words are widened, never an agent's, so clients with different vocabularies share one index.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from meshfleet.model.errors import InvalidRequest
from meshfleet.routing.tokens import DATA, term_of

SYNONYM = 0.6
FURTHEST = 3  # steps up or down the taxonomy
DEEPEST = 200
LARGEST_FILE = 10_000_000

Links = dict[str, set[str]]


class Ring(NamedTuple):
    """The terms at one distance from a word."""

    closeness: float
    relation: str
    terms: frozenset[str]


class Vocabulary:
    def __init__(self, synonyms: dict[str, list[str]], taxonomy: list[tuple[str, str]]) -> None:
        self.names: dict[str, str] = {}  # a term as the vocabulary spells it
        self._heads: Links = defaultdict(set)
        self._members: Links = defaultdict(set)
        self._parents: Links = defaultdict(set)
        self._children: Links = defaultdict(set)
        self._rings: dict[str, tuple[Ring, ...]] = {}
        pairs = [(head, member) for head, members in synonyms.items() for member in members]
        self._link(pairs, self._heads, self._members)
        self._link(taxonomy, self._parents, self._children)

    def _link(self, pairs: list[tuple[str, str]], up: Links, down: Links) -> None:
        terms = {name: term_of(name) for name in dict.fromkeys(name for pair in pairs for name in pair)}
        for name, term in terms.items():
            self.names.setdefault(term, name)
        for upper, lower in pairs:
            up[terms[lower]].add(terms[upper])
            down[terms[upper]].add(terms[lower])

    def rings(self, term: str) -> tuple[Ring, ...]:
        """`term` itself, then its relatives, nearest first. Each appears once."""
        if term not in self.names:
            return (Ring(1.0, "literal", frozenset([term])),)
        if term not in self._rings:
            seen: set[str] = set()
            rings = []
            for closeness, relation, terms in self._widen({term}):
                if fresh := frozenset(terms - seen):
                    rings.append(Ring(closeness, relation, fresh))
                    seen |= fresh
            self._rings[term] = tuple(rings)
        return self._rings[term]

    def _widen(self, start: set[str]) -> Iterator[tuple[float, str, set[str]]]:
        yield 1.0, "literal", start
        heads, members = _step(self._heads, start), _step(self._members, start)
        yield SYNONYM, "synonym", heads | members
        above, below = _step(self._parents, start), _step(self._children, start)
        yield 1 / 2, "taxonomy", above | below
        # Crossing from one list to the other costs a step: `helm` is under `kubernetes`, which is `k8s`.
        crossed = _step(self._members, heads | above) | _step(self._heads, above)
        crossed |= _step(self._parents, heads) | _step(self._children, heads)
        for distance in range(2, FURTHEST + 1):
            above, below = _step(self._parents, above), _step(self._children, below)
            yield 1 / (distance + 1), "related", above | below | crossed


def _step(links: Links, terms: set[str]) -> set[str]:
    return {linked for term in terms for linked in links.get(term, ())}


def load_vocabulary(taxonomy: str | None = None, synonyms: str | None = None, cwd: str = ".") -> Vocabulary:
    """Each setting is JSON or the path of a JSON file, which is read again when it changes.

    A taxonomy replaces the built-in one. Synonyms replace the built-in groups that they name.
    """
    return _build(_source("taxonomy", taxonomy, cwd), _source("synonyms", synonyms, cwd))


class _Source(NamedTuple):
    label: str
    content: str | Path
    version: tuple[int, int] = (0, 0)

    def read(self) -> object:
        try:
            return json.loads(self.content if isinstance(self.content, str) else self.content.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise InvalidRequest(f"{self.label} cannot be read as JSON: {error}") from None


def _source(kind: str, setting: str | None, cwd: str) -> _Source | None:
    if not setting or setting.isspace():
        return None
    if setting.lstrip().startswith(("{", "[")):
        return _Source(f"The {kind} setting", setting)
    path = Path(cwd, os.path.expanduser(setting))
    label = f"The {kind} file {path}"
    try:
        status = path.stat()
    except OSError as error:
        raise InvalidRequest(f"{label} cannot be read: {error.strerror}") from None
    if not path.is_file() or status.st_size > LARGEST_FILE:
        raise InvalidRequest(f"{label} must be a regular file of at most {LARGEST_FILE:,} bytes")
    return _Source(label, path, (status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=8)
def _build(taxonomy: _Source | None, synonyms: _Source | None) -> Vocabulary:
    groups = _groups(_Source("The built-in list of synonyms", DATA / "synonyms.json"))
    for head, members in (_groups(synonyms) if synonyms else {}).items():
        name = head.removeprefix("+")
        name = next((known for known in groups if known == name.casefold()), name)
        groups[name] = groups.get(name, []) + members if head.startswith("+") else members
    taxonomy = taxonomy or _Source("The built-in taxonomy", DATA / "taxonomy.json")
    tree = taxonomy.read()
    if not isinstance(tree, dict):
        raise InvalidRequest(f'{taxonomy.label} must be an object, like {{"frontend": ["react", "vue"]}}')
    return Vocabulary(groups, list(_edges(tree, (), taxonomy.label)))


def _groups(source: _Source) -> dict[str, list[str]]:
    groups = source.read()
    if not isinstance(groups, dict):
        raise InvalidRequest(f'{source.label} must be an object, like {{"database": ["db", "sql"]}}')
    for head, members in groups.items():
        if not isinstance(members, list) or not all(isinstance(member, str) for member in members):
            raise InvalidRequest(f"{source.label}: the value of {head!r} must be a list of words")
    return groups


def _edges(node: object, path: tuple[str, ...], label: str) -> Iterator[tuple[str, str]]:
    """The (parent, child) pairs in `node`, which hangs under the skills in `path`."""
    if len(path) > DEEPEST:
        raise InvalidRequest(f"{label} is more than {DEEPEST} levels deep")
    for item in node if isinstance(node, list) else [node]:
        if isinstance(item, str):
            yield path[-1], item
        elif isinstance(item, dict):
            for name, below in item.items():
                if path:
                    yield path[-1], name
                yield from _edges(below, (*path, name), label)
        elif item is not None:
            raise InvalidRequest(f"{label}: {' > '.join(path)} holds {item!r:.40}, which is not a skill")
