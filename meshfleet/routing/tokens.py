"""Text to terms. Agents, tasks and the vocabulary all pass through here, so that they agree.

A term is the stem of a word, or of neighbouring words run together. That one rule makes
`front end`, `front-end`, `FrontEnd` and `frontend` meet, and gives phrases a term of their own.
"""

import json
import re
import unicodedata
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import Stemmer

DATA = Path(__file__).with_name("data")
LONGEST_PHRASE = 4
LONGEST_WORD = 64  # anything longer is a hash or a blob

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # Thai, Lao, kana, Han, Hangul
_LETTER = rf"(?:[^\W_{_UNSPACED}]|[\u0900-\u0963\u0966-\u0dff])"  # `\w` lacks the vowel signs of India
_PARTICLES = frozenset({"in", "on", "up", "out", "off"})  # `log in` is `login`
_STEMMERS = {"CYRILLIC": "russian", "GREEK": "greek", "ARABIC": "arabic", "DEVANAGARI": "hindi"}


class Word(NamedTuple):
    text: str
    term: str
    generic: bool = False  # says little about who should do the work: `fix`, `new`, `specialist`


def analyse(text: str, longest: int = LONGEST_PHRASE) -> tuple[list[Word], list[Word]]:
    """The words of `text`, and its phrases of up to `longest` words."""
    singles, phrases = [], []
    for clause in _clauses(text):
        for start, first in enumerate(clause):
            if not first.term:
                continue
            singles.append(first)
            spelt, generic = first.text, first.generic
            for last in clause[start + 1 : start + longest]:
                spelt = f"{spelt} {last.text}"
                generic = generic and (last.generic or not last.term)
                if last.term or last.text in _PARTICLES:
                    phrases.append(Word(spelt, _stem(spelt.replace(" ", "")), generic))
    return singles, phrases


def term_of(name: str) -> str:
    """The one term that stands for a whole name, such as `Node.js` or `infrastructure as code`."""
    return _stem("".join(word.text for clause in _clauses(name) for word in clause))


def _clauses(text: str) -> list[list[Word]]:
    """Runs of words that no punctuation interrupts. An ignored word has an empty term."""
    clauses: list[list[Word]] = [[]]
    for spelt in _pattern().findall(unicodedata.normalize("NFKC", text)):
        if not spelt:
            clauses.append([])
        elif len(spelt) <= LONGEST_WORD or not spelt.isascii():
            clauses[-1] += _read(spelt)
    return clauses


@cache
def _pattern() -> re.Pattern[str]:
    word = rf"\.(?i:net)\b|{_LETTER}+(?:(?:\+\+|#)(?![^\W\d])|&[^\W\d]\b)?|[{_UNSPACED}]+"
    return re.compile(rf"({word})|[,;:!?()\n。、]|\.\s")


@lru_cache(maxsize=20_000)
def _read(spelt: str) -> tuple[Word, ...]:
    if re.match(f"[{_UNSPACED}]", spelt):
        # Nothing marks where these words end, so every two characters count as one.
        pairs = (spelt[at : at + 2] for at in range(max(len(spelt) - 1, 1)))
        return tuple(Word(pair, pair) for pair in pairs)
    parts = [spelt]
    if not spelt.islower() and spelt.casefold() not in _names():
        parts = re.split(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z]{2})", spelt)
    ignored, generic = _common_words()
    texts = [part.casefold() for part in parts]
    return tuple(Word(text, "" if text in ignored else _stem(text), _stem(text) in generic) for text in texts)


@lru_cache(maxsize=20_000)
def _stem(text: str) -> str:
    if text.isascii():
        if len(text) <= 3:  # `ios`, `aws` and `dns` are not plurals
            return text
        return str(_stemmer("english").stemWord(_american(text)))
    script = unicodedata.name(text[0], "").partition(" ")[0]
    if script in _STEMMERS:
        return str(_stemmer(_STEMMERS[script]).stemWord(text))
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", text))
    return _stem(plain) if plain.isascii() else text


def _american(text: str) -> str:
    """The stemmer knows `optimize` and `optimization` to be one word, but not `optimise`."""
    if "is" not in text and "ys" not in text:
        return text
    return re.sub(r"(?<=\w{3}[lmnrt]i|.{2}aly)s(?=(?:e[drs]?|ers|ing|ations?)$)", "z", text)


@cache
def _stemmer(language: str) -> "Stemmer.Stemmer":
    return Stemmer.Stemmer(language, 0)


@cache
def _common_words() -> tuple[frozenset[str], frozenset[str]]:
    lists = json.loads((DATA / "words.json").read_bytes())
    return frozenset(lists["ignored"]), frozenset(map(_stem, lists["generic"]))


@cache
def _names() -> frozenset[str]:
    """Words that stay whole whatever their capitals: `JavaScript` has nothing to do with Java."""
    text = "".join((DATA / name).read_text("utf-8") for name in ("synonyms.json", "taxonomy.json"))
    return frozenset(re.findall(r'"(\w+)"', text))
