"""Reading a fleet file into JSON's kinds of value. What the fields mean is for the daemon to check."""

import contextlib
import json
import math
import os
import re
import sys
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import typer

from meshfleet.cli.calls import Json
from meshfleet.model.errors import InvalidRequest, MeshError, NotFound
from meshfleet.model.wire import MAX_LINE_BYTES

Format = Literal["json", "toml", "yaml"]
FileFormat = Annotated[
    Format | None, typer.Option("--format", help="By default the file's extension says, and else it is JSON.")
]
SUFFIXES: dict[str, Format] = {".json": "json", ".toml": "toml", ".yaml": "yaml", ".yml": "yaml"}

DEEPEST = 16  # a fleet nests 4 deep
MOST_VALUES = 500_000  # 100 for each agent of the largest fleet
TOO_DEEP = f"It nests more than {DEEPEST} deep."
TOO_LARGE = f"It is too large: the limits are {MAX_LINE_BYTES // 2**20} MiB and {MOST_VALUES:,} values"

_UNSEEN = {
    "(?m)^```": "a Markdown fence",
    "\xa0": "a no-break space",
    "[“”]": "a curly quote",
    "\r[^\n]": "a line that ends in a bare CR",
}


@contextlib.contextmanager
def blaming(source: str) -> Iterator[None]:
    """Name the file in an error about its contents."""
    try:
        yield
    except (InvalidRequest, NotFound) as error:
        raise type(error)(f"{'standard input' if source == '-' else source}: {error}") from None


def read_fleet_file(source: str, file_format: Format | None = None) -> Json:
    """Top-level names that start with `x-` or `$` are the author's own, and are dropped."""
    with blaming(source):
        try:
            with contextlib.nullcontext(sys.stdin.buffer) if source == "-" else open(source, "rb") as file:
                data = file.read(MAX_LINE_BYTES + 1)
        except OSError as error:
            raise (NotFound if isinstance(error, FileNotFoundError) else InvalidRequest)(
                error.strerror
            ) from None
        if len(data) > MAX_LINE_BYTES:
            raise InvalidRequest(f"{TOO_LARGE}.")
        fleet = decode(data, file_format or SUFFIXES.get(os.path.splitext(source)[1].lower(), "json"))
        return {name: value for name, value in fleet.items() if not name.startswith(("x-", "$"))}


def decode(data: bytes, file_format: Format) -> Json:
    if not data.strip():
        raise InvalidRequest("It is empty.")
    try:
        value = _DECODERS[file_format](data)
    except RecursionError:
        raise InvalidRequest(TOO_DEEP) from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidRequest(f"Line {line} is not UTF-8. Save the file as UTF-8.") from None
    except ValueError as error:
        problem = str(error).removesuffix(".")
        raise InvalidRequest(f"Not valid {file_format.upper()}: {problem}.{_unseen(data, problem)}") from None
    if not isinstance(value, dict):
        raise InvalidRequest("Its top level must be an object of named fields, such as `agents`.")
    _Inspection().check(value, "", 0)
    return value


def _unseen(data: bytes, problem: str) -> str:
    """What is hard to see, or came with a paste, on the line that a parser complains of."""
    place = re.search(r"at line (\d+)", problem)
    lines = data.split(b"\n")[max(0, int(place[1]) - 2) : int(place[1])] if place else []
    near = b"\n".join(lines).decode(errors="replace")
    return "".join(f" There is {what} there." for sign, what in _UNSEEN.items() if re.search(sign, near))


class _Repeated(dict[str, Any]):
    """An object with a name that stands twice. The error waits until its place in the file is known."""

    name = ""


def _object(pairs: list[tuple[str, Any]]) -> Json:
    if len(fields := dict(pairs)) == len(pairs):
        return fields
    repeated = _Repeated()
    for name, value in pairs:
        repeated.name = name if name in repeated else repeated.name
        repeated[name] = value
    return repeated


def _json(data: bytes) -> object:
    try:
        return json.loads(data, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        lenient = error.doc[error.pos : error.pos + 1] in ("/", "#", "]", "}")
        hint = " JSON has no comments or trailing commas, as YAML and TOML do." if lenient else ""
        raise ValueError(
            f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}.{hint}"
        ) from None


def _toml(data: bytes) -> object:
    import tomllib

    return tomllib.loads(data.decode("utf-8-sig"))


def _yaml(data: bytes) -> object:
    from meshfleet.cli.yaml_files import load

    return load(data, deepest=DEEPEST, most_values=MOST_VALUES)


_DECODERS = {"json": _json, "toml": _toml, "yaml": _yaml}


class _Inspection:
    """Walks the value as it will be sent, so each use of a YAML alias counts, and stops at the first limit."""

    def __init__(self) -> None:
        self._values = self._characters = 0

    def check(self, value: object, path: str, depth: int) -> None:
        self._values += 1
        self._characters += len(value) if isinstance(value, str) else 0
        if depth > DEEPEST:
            raise InvalidRequest(TOO_DEEP)
        if self._values > MOST_VALUES or self._characters > MAX_LINE_BYTES:
            raise InvalidRequest(f"{TOO_LARGE}, with any aliases written out.")
        match value:
            case _Repeated():
                raise InvalidRequest(f"`{f'{path}.{value.name:.100}'.lstrip('.')}` is given twice.")
            case dict():
                for name, item in value.items():
                    self._characters += len(name)
                    self.check(item, f"{path}.{name:.100}", depth + 1)
            case list():
                for index, item in enumerate(value):
                    self.check(item, f"{path}[{index}]", depth + 1)
            case float() if not math.isfinite(value):
                raise InvalidRequest(f"`{path[1:]}` is not a finite number.")
            case str() | int() | float() | None:
                pass
            case _:
                raise InvalidRequest(f"`{path[1:]}` is a date or a time. Put it in quotes.")


def unfilled(request: Json) -> list[str]:
    """The `{{variables}}` of a request, as they are written."""
    if "{{" not in json.dumps(request):
        return []
    from meshfleet.fleets.templates import variables_in
    from meshfleet.model.parsing import parse
    from meshfleet.model.spec import FleetSpec

    try:
        spec = parse({name: request.get(name) for name in FleetSpec.__struct_fields__}, FleetSpec)
    except MeshError:
        return []  # the daemon will say what is wrong
    return ["{{" + name + "}}" for name in variables_in(spec)]
