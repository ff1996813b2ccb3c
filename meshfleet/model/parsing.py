"""Turning what a model or a person wrote into typed arguments, or into an error that helps."""

import difflib
import functools
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from meshfleet.model.errors import InvalidRequest

T = TypeVar("T")

type_info: Callable[[Any], inspect.Type] = functools.cache(inspect.type_info)


def parse(given: Any, kind: type[T]) -> T:
    """Accepts numbers, booleans, arrays and objects that arrive as JSON text, and null for "not given"."""
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError:
        mended = _mend(given, type_info(kind), "")
    try:
        return msgspec.convert(mended, kind, strict=False)
    except msgspec.ValidationError as error:
        text = str(error).replace("Expected `str` matching regex '\\\\S'", "Expected text that is not blank")
        raise InvalidRequest(text.replace("`$.", "`")) from None


def suggestion(wrong: str, valid: Collection[str]) -> str:
    close = difflib.get_close_matches(wrong[:100].lower(), valid, n=1)
    return f"Did you mean `{close[0]}`?" if close else f"Valid: {', '.join(valid) or 'none'}."


def bare(kind: inspect.Type) -> inspect.Type:
    """The type without its annotations and its `| None`."""
    if isinstance(kind, inspect.Metadata):
        return bare(kind.type)
    return bare(kind.types[0]) if isinstance(kind, inspect.UnionType) else kind


def _mend(value: Any, kind: inspect.Type, path: str) -> Any:
    kind = bare(kind)
    at = f" at `{path.lstrip('.')}`" if path else ""
    if isinstance(value, str) and isinstance(kind, inspect.ListType | inspect.DictType | inspect.StructType):
        try:
            value = msgspec.json.decode(value)
        except (msgspec.DecodeError, RecursionError):
            return value
    match kind, value:
        case inspect.StructType(), dict():
            fields = {field.encode_name: field.type for field in kind.fields}
            for name in value:
                if name not in fields:
                    raise InvalidRequest(f"Unknown name `{name!s:.100}`{at}. {suggestion(str(name), fields)}")
            present = {name: item for name, item in value.items() if item is not None}
            return {name: _mend(item, fields[name], f"{path}.{name}") for name, item in present.items()}
        case inspect.ListType(), list():
            return [_mend(item, kind.item_type, f"{path}[{index}]") for index, item in enumerate(value)]
        case inspect.LiteralType(), str() if value not in kind.values:
            if value.lower() in kind.values:
                return value.lower()
            raise InvalidRequest(
                f"Invalid value `{value:.100}`{at}. Valid: {', '.join(map(str, kind.values))}."
            )
    return value
