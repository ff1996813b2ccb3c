"""`{{variables}}` in a fleet's specification."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from meshfleet.model.errors import InvalidRequest
from meshfleet.model.parsing import parse
from meshfleet.model.spec import FleetSpec

LARGEST_FILLING = 64 * 2**20  # characters put in, over all the places

# `${{ name }}` belongs to GitHub Actions, and `\{{name}}` is how to write the braces themselves.
PLACEHOLDER = re.compile(r"(?<!\$)(\\?)\{\{ *([^\W\d][\w-]*) *\}\}")


def variables_in(spec: FleetSpec) -> list[str]:
    return sorted(set(_places(spec)))


def fill(spec: FleetSpec, values: Mapping[str, str]) -> FleetSpec:
    """Put the values in, once: braces, quotes and backslashes in a value stay as they are."""
    places = _places(spec)
    wanted = set(places)
    faults = [
        f"{fault}: {', '.join(sorted(names))}."
        for fault, names in (("Missing", wanted - values.keys()), ("Not used", values.keys() - wanted))
        if names
    ]
    if faults:
        takes = f"the variables {', '.join(sorted(wanted))}" if wanted else "no variables"
        raise InvalidRequest(f"The template takes {takes}. {' '.join(faults)}")
    if sum(len(values[name]) for name in places) > LARGEST_FILLING:
        raise InvalidRequest(
            "The filled template would be over 64 MiB. Name a file in place of its contents."
        )

    def value_of(place: re.Match[str]) -> str:
        return place[0][1:] if place[1] else values[place[2]]

    return parse(
        _map_text(msgspec.to_builtins(spec), lambda text: PLACEHOLDER.sub(value_of, text)), FleetSpec
    )


def _places(spec: FleetSpec) -> list[str]:
    texts: list[str] = []
    _map_text(msgspec.to_builtins(spec), texts.append)
    return [name for text in texts for escaped, name in PLACEHOLDER.findall(text) if not escaped]


def _map_text(value: Any, change: Callable[[str], object]) -> Any:
    match value:
        case str():
            return change(value)
        case list():
            return [_map_text(item, change) for item in value]
        case dict():
            return {key: _map_text(item, change) for key, item in value.items()}
    return value
