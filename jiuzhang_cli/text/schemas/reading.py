"""Reading a JSON Schema as people save it: by itself, or inside a response format or a tool's definition."""

import json
from typing import Any

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.text.schemas.keywords import CONSTRAINTS, Schema, subschemas, unknown_keywords
from jiuzhang_cli.text_input import is_inline_json, json_or_file, parse_json

# The keys under which APIs' response formats and tool definitions hold a schema or a further wrapper.
WRAPPED_UNDER = ("response_format", "json_schema", "function", "schema", "parameters", "input_schema", "inputSchema")
WRAPPER_TYPES = (None, "json_schema", "json_object", "function", "custom")


def read_schema(value: Any) -> Schema:
    document, origin = json_or_file(parse_json(value, "`schema`") if is_inline_json(value) else value, "schema")
    schema = unwrapped(json.loads(json.dumps(document)), origin)  # a Python caller's tuples become lists
    if not isinstance(schema, dict):
        raise UsageError(f'{origin} should hold a JSON Schema, such as {{"type": "object"}}.')
    for part in subschemas(schema):
        unknown_keywords(part, origin)  # so that a slip is refused before a model is opened
    if schema and not any(keyword in CONSTRAINTS for keyword in schema):
        raise UsageError(
            f"{origin} has no JSON Schema keyword, so it would allow anything. "
            'Write it like {"type": "object", "properties": {"name": {"type": "string"}}}.'
        )
    return schema


def unwrapped(document: Any, origin: str) -> Any:
    """Give the schema inside a response format or a tool's definition, or else the document itself."""
    if isinstance(document, list) and len(document) == 1:
        return unwrapped(document[0], origin)
    if not isinstance(document, dict) or document.get("type") not in WRAPPER_TYPES:
        return document
    inner = next((key for key in WRAPPED_UNDER if isinstance(document.get(key), dict)), None)
    beside = [key for key in document if key in CONSTRAINTS and key != "type"]
    if inner is None:
        return document | {"type": "object"} if document.get("type") == "json_object" else document
    if beside and "$schema" in document:  # a schema, one of whose unknown keywords has a wrapper's name
        return document
    if beside:
        raise UsageError(f"{origin} has {beside[0]!r} beside the schema under {inner!r}. Remove it.")
    return unwrapped(document[inner], origin)
