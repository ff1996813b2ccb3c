"""Telling what kind of ledger a file is, and reading it without changing it."""

import codecs
import contextlib
import re
import shutil
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from meshfleet.ledger.schema import APPLICATION_ID
from meshfleet.model.errors import InvalidRequest
from meshfleet.upkeep import original
from meshfleet.upkeep.archive import KINDS, MARKER, VERSION, Contents, Report

T = TypeVar("T")

SQLITE_HEADER = b"SQLite format 3\0"
USUAL_NAMES = ("agent-mesh.db", "agent-mesh.json")  # the newer format first

# JavaScript writes half of a surrogate pair where it has cut a text inside an emoji. No UTF-8 holds that.
_ESCAPES = re.compile(
    rb"(\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})|\\ud[89a-f][0-9a-f]{2}", flags=re.IGNORECASE
)


def read(path: Path, scratch: Path, report: Report) -> Contents:
    if path.is_dir():
        path = next((path / name for name in USUAL_NAMES if (path / name).exists()), path)
    if not path.is_file():
        raise InvalidRequest(f"{path} is not a file. Name an export, or {' or '.join(USUAL_NAMES)}.")
    with path.open("rb") as file:
        head = file.read(len(SQLITE_HEADER))
    try:
        if head == SQLITE_HEADER:
            return _from_database(path.resolve(), scratch, report)
        return _from_json(path, report)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, sqlite3.DatabaseError) as error:
        raise InvalidRequest(
            f"{path} cannot be read as a ledger in UTF-8 JSON or SQLite ({error}). Nothing was imported."
        ) from None


def _whole_characters(text: bytes) -> bytes:
    return _ESCAPES.sub(lambda escape: escape[1] or rb"\ufffd", text)


def _from_json(path: Path, report: Report) -> Contents:
    text = _whole_characters(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    document = msgspec.json.decode(text, type=dict[str, msgspec.Raw])

    def part(name: str, shape: type[T]) -> T | None:
        try:
            found: T | None = msgspec.json.decode(
                document.get(name, b"null"), type=shape | None, strict=False
            )
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"{path}: `{name}` is wrong: {error}. Nothing was imported.") from None
        return found

    if MARKER in document:
        _require_known(path, MARKER, part(MARKER, int), VERSION)
        lists = {kind: enumerate(part(kind, list[msgspec.Raw]) or ()) for kind in KINDS}
        return Contents(*(report.decode(kind, lists[kind], shape) for kind, shape in KINDS.items()))
    if document and document.keys().isdisjoint({"schema_version", *original.COLLECTIONS}):
        raise InvalidRequest(f"{path} is JSON, but no ledger: it has no fleets, messages or templates.")
    _require_known(path, "schema_version", part("schema_version", int), original.SCHEMA_VERSION)
    return original.convert(lambda name: (part(name, dict[str, msgspec.Raw]) or {}).items(), report)


def _require_known(path: Path, name: str, version: int | None, newest: int) -> None:
    if (version or 0) > newest:
        raise InvalidRequest(f"{path} has {name} {version}, and this Meshfleet reads up to {newest}.")


def _from_database(path: Path, scratch: Path, report: Report) -> Contents:
    with contextlib.closing(sqlite3.connect(_copy_database(path, scratch))) as database:
        database.text_factory = bytes
        if database.execute("PRAGMA application_id").fetchone()[0] == APPLICATION_ID:
            raise InvalidRequest(f"{path} is a Meshfleet store. Run `meshfleet export` in its home first.")
        listing = "SELECT name FROM sqlite_master WHERE type = 'table'"
        tables = {name.decode() for (name,) in database.execute(listing)}
        if "meta" not in tables or tables.isdisjoint(original.COLLECTIONS):
            raise InvalidRequest(f"{path} is a SQLite file, but no ledger: it lacks the tables of one.")
        query = "SELECT max(CAST(value AS INTEGER)) FROM meta WHERE key = 'schema_version'"
        _require_known(path, "schema_version", database.execute(query).fetchone()[0], original.SCHEMA_VERSION)

        def rows(name: str) -> Iterator[tuple[str, bytes]]:
            if name in tables:
                key = original.COLLECTIONS[name]
                query = f"SELECT quote({key}), CAST(coalesce(data, '') AS BLOB) FROM {name} ORDER BY rowid"
                for found, data in database.execute(query):
                    yield found.decode(errors="replace").strip("'"), _whole_characters(data)

        return original.convert(rows, report)


def _copy_database(path: Path, scratch: Path) -> Path:
    """Even a read-only connection writes beside a WAL database, and an immutable one misses its last commits."""
    log = path.with_name(f"{path.name}-wal")

    def state() -> list[tuple[Path, int, int]]:
        return [(f, f.stat().st_size, f.stat().st_mtime_ns) for f in (path, log) if f.exists()]

    before = state()
    for file, _, _ in before:
        shutil.copyfile(file, scratch / ("source.db" if file == path else "source.db-wal"))
    if state() != before:
        raise InvalidRequest(
            f"{path} changed while it was read. Stop the program that writes it, and repeat."
        )
    return scratch / "source.db"
