"""Rewrites a JSON schema as libraries write it into one with the same meaning that llguidance compiles."""

from typing import Any

_HOLD_SCHEMAS = {
    *("additionalItems", "additionalProperties", "allOf", "anyOf", "contains", "else", "if", "items", "not", "oneOf"),
    *("prefixItems", "propertyNames", "then", "unevaluatedItems", "unevaluatedProperties"),
}
_HOLD_NAMED_SCHEMAS = {"$defs", "definitions", "dependentSchemas", "patternProperties", "properties"}
_ANNOTATIONS = {"$comment", "default", "deprecated", "description", "examples", "title"}
# Keywords that llguidance lacks, and the values with which they constrain nothing.
_NO_OPS: dict[str, tuple[Any, ...]] = {
    "propertyNames": (True, {}, {"type": "string"}),
    "uniqueItems": (False,),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), (True, {})),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
}
# Those that llguidance enforces. By the standard, any other is only a note.
_FORMATS = "date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"
_BOUNDS = ("exclusiveMinimum", "minimum", max, 1e-9), ("exclusiveMaximum", "maximum", min, -1e-9)


def with_json_options(schema: dict[str, Any], *, one_line: bool = False) -> dict[str, Any]:
    """The schema with our options for llguidance. They replace its own, which could turn validation off."""
    rewritten = _rewritten(schema)
    schema = {"anyOf": [False]} if rewritten is False else rewritten
    if one_line:
        return schema | {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
    # Bounded, or a model could fill its whole output with it.
    return schema | {"x-guidance": {"whitespace_pattern": r"[ \t\n]{1,24}"}}


def _rewritten(node: Any) -> Any:
    if isinstance(node, list):
        return list(map(_rewritten, node))
    if not isinstance(node, dict):
        return node
    node = {key: _rewritten_value(key, value) for key, value in node.items()}
    if _bare(node.get("not")) in (True, {}):
        # Zod writes this for `undefined`.
        return False
    node = {key: value for key, value in node.items() if _bare(value) not in _NO_OPS.get(key, ())}
    if isinstance(node.get("format"), str) and node["format"] not in _FORMATS:
        del node["format"]
    _list_property_names(node)
    _close_bounds(node)
    return node


def _rewritten_value(key: str, value: Any) -> Any:
    if key in _HOLD_SCHEMAS:
        return _rewritten(value)
    if key in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
        return {name: _rewritten(schema) for name, schema in value.items()}
    return value


def _bare(schema: Any) -> Any:
    return {key: schema[key] for key in schema.keys() - _ANNOTATIONS} if isinstance(schema, dict) else schema


def _list_property_names(node: dict[str, Any]) -> None:
    """Spells out a record whose keys are an enum's or match a pattern."""
    names = _bare(node.get("propertyNames"))
    if not isinstance(names, dict) or node.keys() & {"properties", "patternProperties"}:
        return
    names.pop("type", None)
    values = node.get("additionalProperties", True)
    if names.keys() == {"enum"} and isinstance(names["enum"], list):
        node["properties"] = {name: values for name in names["enum"] if isinstance(name, str)}
    elif names.keys() == {"pattern"} and isinstance(names["pattern"], str):
        node["patternProperties"] = {names["pattern"]: values}
    else:
        return
    node["additionalProperties"] = False
    del node["propertyNames"]


def _close_bounds(node: dict[str, Any]) -> None:
    """Moves exclusive bounds inwards, since llguidance can let a number equal one, as with (0, 0.5]."""
    if node.get("type") == "number" or (isinstance(node.get("type"), list) and "number" in node["type"]):
        for name, closed, inner, step in _BOUNDS:
            if isinstance(bound := node.get(name), int | float) and not isinstance(bound, bool) and abs(bound) < 1e6:
                moved = round(bound + step, 9)
                node[closed] = inner(moved, node[closed]) if type(node.get(closed)) in (int, float) else moved
                del node[name]
