"""Splitting a plain schema into simple alternatives, for grammars of values that are not spelt as JSON."""

from typing import Any

from jiuzhang_cli.text.schemas.reading import Schema

JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}
COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")


def branches(schema: Any, definitions: Schema) -> list[Schema]:
    """List schemas that together allow what this one does. Each has one `type`, and no reference, anyOf or enum.

    Where two rules for an object or an array cannot be merged, one is kept, and the validator checks the other.
    """
    if isinstance(schema, bool):
        return branches({}, definitions) if schema else []
    choices = [[member] for member in schema.get("allOf", ())]
    choices += [schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema]
    if "$ref" in schema:
        choices.append([definitions[schema["$ref"].rpartition("/")[2]]])
    if "enum" in schema:
        choices.append([{"const": value} for value in schema["enum"]])
    found = _by_type({key: value for key, value in schema.items() if key not in (*COMBINERS, "enum", "$defs")})
    for choice in choices:
        others = [branch for member in choice for branch in branches(member, definitions)]
        found = [both for one in found for other in others if (both := _merged(one, other))]
    return found


def _by_type(schema: Schema) -> list[Schema]:
    types = schema.get("type", [kind for kind in JSON_TYPES.values() if kind != "integer"])
    found = [schema | {"type": kind} for kind in ([types] if isinstance(types, str) else types)]
    if "const" not in schema:
        return found
    constant = _constant(schema["const"])
    typed = [{"type": branch["type"]} for branch in found]
    return [both for branch in typed if (both := _merged(branch, constant))][:1]


def _constant(value: Any) -> Schema:
    """Write the schema of one value, with `const` only around scalars."""
    if isinstance(value, dict):
        properties = {key: {"const": member} for key, member in value.items()}
        return {"type": "object", "properties": properties, "required": [*value], "additionalProperties": False}
    if isinstance(value, list):
        items = [{"const": member} for member in value]
        return {"type": "array", "prefixItems": items, "minItems": len(value), "maxItems": len(value)}
    is_whole = isinstance(value, float) and value.is_integer()
    return {"type": "integer" if is_whole else JSON_TYPES[type(value)], "const": value}


def _merged(one: Schema, other: Schema) -> Schema | None:
    """Give what both allow, or None if that is plainly nothing."""
    types = {one["type"], other["type"]}
    if len(types) > 1 and types != {"integer", "number"}:
        return None
    if "const" in one and "const" in other and one["const"] != other["const"]:
        return None
    both = one | other | {"type": min(types)}
    for keyword in one.keys() & other.keys():
        ours, theirs = one[keyword], other[keyword]
        if keyword == "properties":
            shared = {key: {"allOf": [ours[key], theirs[key]]} for key in ours if key in theirs}
            both[keyword] = ours | theirs | shared
        elif keyword == "required":
            both[keyword] = list(dict.fromkeys([*ours, *theirs]))
        elif keyword in ("items", "additionalProperties"):
            both[keyword] = {"allOf": [ours, theirs]}
        elif keyword.lower().startswith(("min", "exclusivemin")):
            both[keyword] = max(ours, theirs)
        elif keyword.lower().startswith(("max", "exclusivemax")):
            both[keyword] = min(ours, theirs)
    return both
