"""Reading a JSON Schema as people save it. Each keyword is honoured, known to be only a remark, or refused."""

import json
from collections.abc import Iterator
from typing import Any

from jiuzhang_cli.declared import suggestion
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.text_input import is_inline_json, json_or_file, parse_json

Schema = dict[str, Any]

# Keywords whose value is a schema or a list of schemas, and those whose value maps names to schemas.
HOLDS_SCHEMAS = (
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "propertyNames", "contains"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "additionalProperties", "unevaluatedProperties"),
)
MAPS_TO_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions")
CONSTRAINTS = (
    *HOLDS_SCHEMAS,
    *MAPS_TO_SCHEMAS,
    *("$ref", "$dynamicRef", "type", "enum", "const", "format", "pattern", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minItems", "maxItems", "uniqueItems", "minContains", "maxContains"),
    *("required", "dependentRequired", "minProperties", "maxProperties"),
)
# These never rule an answer out, and nor does any keyword that starts with x-.
REMARKS = (
    *("$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$comment", "$vocabulary"),
    *("title", "description", "default", "examples", "example", "deprecated", "readOnly", "writeOnly"),
    *("contentMediaType", "contentEncoding", "contentSchema", "discriminator", "nullable", "markdownDescription"),
)
# The keys under which APIs' response formats and tool definitions hold a schema or a further wrapper.
WRAPPED_UNDER = ("response_format", "json_schema", "function", "schema", "parameters", "input_schema", "inputSchema")
WRAPPER_KEYS = ("type", "name", "description", "strict")
WRAPPER_TYPES = (None, "json_schema", "function")


def read_schema(value: Any) -> Schema:
    document, origin = json_or_file(parse_json(value, "`schema`") if is_inline_json(value) else value, "schema")
    schema = unwrapped(json.loads(json.dumps(document)), origin)  # a Python caller's tuples become lists
    if not isinstance(schema, dict):
        raise UsageError(f'{origin} should hold a JSON Schema, such as {{"type": "object"}}.')
    if schema and not any(keyword in CONSTRAINTS for keyword in schema):
        raise UsageError(
            f"{origin} has no JSON Schema keyword, so it would allow anything. "
            'Write it like {"type": "object", "properties": {"name": {"type": "string"}}}.'
        )
    for part in subschemas(schema):
        for keyword in part:
            if keyword not in CONSTRAINTS and keyword not in REMARKS and not keyword.startswith("x-"):
                hint = suggestion(keyword, list(CONSTRAINTS)) or f" If it is a remark, call it x-{keyword}."
                raise UsageError(f"{origin} has {keyword!r}, which is no JSON Schema keyword.{hint}")
            if keyword in ("$schema", "$ref") and not isinstance(part[keyword], str):
                raise UsageError(f"{origin} has a {keyword} that is not text.")
    return schema


def unwrapped(document: Any, origin: str) -> Any:
    """The schema inside a response format or a tool's definition, or else the document itself."""
    if isinstance(document, list) and len(document) == 1:
        return unwrapped(document[0], origin)
    if document == {"type": "json_object"}:
        return {"type": "object"}
    if not isinstance(document, dict) or document.get("type") not in WRAPPER_TYPES:
        return document
    inner = next((key for key in WRAPPED_UNDER if isinstance(document.get(key), dict)), None)
    if inner is None:
        return document
    for key in document:
        if key != inner and key not in WRAPPER_KEYS:
            raise UsageError(f"{origin} has {key!r} beside the schema under {inner!r}. Remove it.")
    return unwrapped(document[inner], origin)


def subschemas(schema: Any) -> Iterator[Schema]:
    """The schema and every schema inside it."""
    if isinstance(schema, list):
        for member in schema:
            yield from subschemas(member)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in list(schema.items()):
            if keyword in HOLDS_SCHEMAS:
                yield from subschemas(value)
            elif keyword in MAPS_TO_SCHEMAS and isinstance(value, dict):
                yield from subschemas(list(value.values()))
