"""YAML with no guessing: `no`, `on`, `1.10` and `007` stay the text that was written.

The daemon reads text as a number where a field wants one, so only null and switches are settled here.
"""

from typing import Any

import yaml

from meshfleet.model.spec import FleetOptions

_NULLS = ("", "~", "null", "Null", "NULL")
_SWITCHES = {name for name, kind in FleetOptions.__annotations__.items() if kind == bool | None}
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_ADVICE = {
    "mapping values": " Check the indentation, and put text that holds `: ` in quotes.",
    "cannot start any token": " Indent with spaces and not tabs, and put text that starts with a sign in quotes.",
}
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def load(data: bytes, *, deepest: int, most_values: int) -> object:
    """Raises ValueError. An alias is shared and not copied, so the caller must bound the result's size."""
    try:
        return _Builder(data, deepest, most_values).document()
    except yaml.MarkedYAMLError as error:
        hint = "".join(advice for sign, advice in _ADVICE.items() if sign in str(error.problem))
        problem = " ".join(filter(None, (error.context, error.problem)))
        raise ValueError(f"{problem}{_place(error.problem_mark)}.{hint}") from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise ValueError(f"{error.reason} at line {line}. Save the file as UTF-8 text.") from None


def _place(mark: Any) -> str:
    return f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""


def _fault(event: yaml.Event, problem: str, advice: str = "") -> ValueError:
    return ValueError(f"{problem}{_place(event.start_mark)}. {advice}".strip())


class _Builder:
    def __init__(self, data: bytes, deepest: int, most_values: int) -> None:
        self._events = yaml.parse(data, _LOADER)
        self._anchors: dict[str | None, object] = {}
        self._deepest, self._room = deepest, most_values

    def document(self) -> object:
        found = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and (value := self._value(event, 0)) != "":
                if found is not None:
                    raise _fault(event, "a second document begins", "A file holds one fleet.")
                found = value
        return found

    def _spend(self, event: yaml.Event, values: int) -> None:
        self._room -= values
        if self._room < 0:
            raise _fault(event, "there are too many values")

    def _value(self, event: Any, depth: int) -> object:
        self._spend(event, 1)
        if depth > self._deepest:
            raise RecursionError
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _fault(
                    event, f"*{event.anchor} has no finished anchor before it", "Text needs quotes there."
                )
            return self._anchors[event.anchor]
        if event.tag and event.tag.removeprefix("tag:yaml.org,2002:") not in (
            *("str", "int", "float", "bool", "null", "seq", "map", "merge"),
        ):
            raise _fault(
                event, f"the tag {event.tag:.100} means nothing", "Text that starts with ! needs quotes."
            )
        value: object
        if isinstance(event, yaml.ScalarEvent):
            value = event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = items = list[object]()
            while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
                items.append(self._value(item, depth + 1))
        else:
            value = self._mapping(depth + 1)
        self._anchors[event.anchor] = value
        return value

    def _mapping(self, depth: int) -> dict[str, object]:
        merged: dict[str, object] = {}
        own: dict[str, object] = {}
        while not isinstance(key := next(self._events), yaml.MappingEndEvent):
            if not isinstance(name := self._value(key, depth), str):
                raise _fault(key, "a name is not text", "Text that starts with {{ needs quotes.")
            if name in own:
                raise _fault(key, f"`{name:.100}` is given a second time")
            value = self._value(event := next(self._events), depth)
            if name == "<<":
                for source in reversed(value) if isinstance(value, list) else [value]:
                    if not isinstance(source, dict):
                        raise _fault(key, "`<<` merges only mappings")
                    self._spend(key, len(source) + 1)
                    merged.update(source)
            elif isinstance(event, yaml.ScalarEvent) and not event.style and value in _NULLS:
                own[name] = None
            else:
                own[name] = (
                    _TRUTH.get(value.lower(), value)
                    if name in _SWITCHES and isinstance(value, str)
                    else value
                )
        return {**merged, **own}
