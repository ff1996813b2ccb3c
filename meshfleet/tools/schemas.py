"""JSON schemas of the operations' arguments. They are flat, because some models refuse references and unions."""

from typing import Any

from msgspec import inspect

from meshfleet.model.parsing import bare, type_info
from meshfleet.tools.registry import Operation, operations

_SCALARS = {
    inspect.StrType: "string",
    inspect.IntType: "integer",
    inspect.FloatType: "number",
    inspect.BoolType: "boolean",
}


def tool_list(*, for_agent: bool) -> list[dict[str, Any]]:
    listed = (op for op in operations().values() if (op.agents == "listed" if for_agent else op.listed))
    return [_tool(op) for op in listed]


def _tool(op: Operation[..., Any]) -> dict[str, Any]:
    tool = {"name": op.name, "description": op.description, "inputSchema": schema_of(type_info(op.request))}
    return {**tool, "annotations": {"readOnlyHint": True}} if op.read_only else tool


def schema_of(kind: inspect.Type) -> dict[str, Any]:
    description = _description(kind)
    return {**_shape(bare(kind)), "description": description} if description else _shape(bare(kind))


def _shape(kind: inspect.Type) -> dict[str, Any]:
    match kind:
        case inspect.StructType():
            shape = {"type": "object", "properties": {f.encode_name: schema_of(f.type) for f in kind.fields}}
            required = [field.encode_name for field in kind.fields if field.required]
            return {**shape, "required": required} if required else shape
        case inspect.ListType():
            return {"type": "array", "items": schema_of(kind.item_type)}
        case inspect.DictType() if type(bare(kind.value_type)) in _SCALARS:
            return {"type": "object", "additionalProperties": schema_of(kind.value_type)}
        case inspect.DictType():
            return {"type": "object"}
        case inspect.LiteralType():
            return {"type": "string", "enum": list(kind.values)}
    return {"type": _SCALARS[type(kind)]}


def _description(kind: inspect.Type) -> str | None:
    if isinstance(kind, inspect.UnionType):
        return _description(kind.types[0])
    return (kind.extra_json_schema or {}).get("description") if isinstance(kind, inspect.Metadata) else None
