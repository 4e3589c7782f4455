"""Reading a JSON Schema as people save it: what it may be wrapped in, its keywords, and slips of the pen in those."""

import json
import re
from collections.abc import Iterator
from typing import Any

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.text_input import is_inline_json, json_or_file, parse_json

Schema = dict[str, Any]

# Keywords whose value is a schema or a list of schemas, and those whose value maps names to schemas.
HOLDS_SCHEMAS = (
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "propertyNames", "contains"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "additionalProperties", "unevaluatedProperties"),
)
DEFINITIONS = ("$defs", "definitions")
MAPS_TO_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "dependencies", *DEFINITIONS)
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
COUNTS = (
    *("minLength", "maxLength", "minItems", "maxItems"),
    *("minContains", "maxContains", "minProperties", "maxProperties"),
)
# Each with the types that its value can have.
CONSTRAINTS: dict[str, Any] = {
    **dict.fromkeys(HOLDS_SCHEMAS, dict | list | bool),
    **dict.fromkeys((*MAPS_TO_SCHEMAS, "dependentRequired"), dict),
    **dict.fromkeys((*REFERENCES, "format", "pattern"), str),
    **dict.fromkeys((*BOUNDS, *COUNTS, "multipleOf"), int | float),
    **{"type": str | list, "enum": list, "const": object, "required": list | bool, "uniqueItems": bool},
}
# These never rule an answer out, and nor does any keyword that starts with x-.
REMARKS = (
    *("$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$comment", "$vocabulary"),
    *("title", "description", "default", "examples", "example", "deprecated", "readOnly", "writeOnly"),
    *("contentMediaType", "contentEncoding", "contentSchema", "discriminator", "nullable", "markdownDescription"),
)
# Everyday words such as note, when, cost and href are one letter away from these.
NEAR_OTHER_WORDS = ("not", "if", "then", "else", "const", "$ref")


def subschemas(schema: Any) -> Iterator[Schema]:
    """Yield the schema and every schema inside it."""
    if isinstance(schema, list):
        for member in schema:
            yield from subschemas(member)
    elif isinstance(schema, dict):
        yield schema
        yield from subschemas(children(schema))


def children(schema: Schema) -> list[Any]:
    """List the schemas, and lists of them, that are directly inside this one."""
    found = [value for keyword, value in schema.items() if keyword in HOLDS_SCHEMAS]
    for keyword in MAPS_TO_SCHEMAS:
        if isinstance(schema.get(keyword), dict):
            found += schema[keyword].values()
    return found


def unknown_keywords(schema: Schema, origin: str, forgives_slips: bool = False) -> list[str]:
    """List the keywords to ignore. Refuse one that is a constraint misspelled, as the answer would escape it."""
    unknown = [word for word in schema if word not in CONSTRAINTS and word not in REMARKS and word[:2] != "x-"]
    for word in () if forgives_slips else unknown:
        meant = _meant(word, schema[word])
        if meant and meant not in schema:
            raise UsageError(
                f"{origin} has {word!r}, which is no JSON Schema keyword. Did you mean {meant}? "
                f"If it is a remark, call it x-{word}."
            )
    return unknown


def _with_a_letter_less(word: str) -> list[str]:
    """List the word and its shortenings. Two words share one if a letter was added, lost, changed or moved.

    The first letter stays, or menu would pass for enum, and terms for items.
    """
    return [word, *(word[:place] + word[place + 1 :] for place in range(1, len(word)))]


RULES = [keyword for keyword in CONSTRAINTS if keyword not in DEFINITIONS]
BY_SPELLING = {spelling: rule for rule in RULES for spelling in (rule.lower(), rule.lower().lstrip("$"))}
BY_SHORTENING = {
    short: rule for rule in RULES if rule not in NEAR_OTHER_WORDS for short in _with_a_letter_less(rule.lower())
}
LONGEST_SLIP = 2 * max(map(len, RULES))


def _meant(word: str, value: Any) -> str | None:
    """Find the constraint that differs only in case and separators, or by one letter if the value suits it too."""
    spelling = re.sub(r"(?<=\w)[-_ ]", "", word[:LONGEST_SLIP].strip().lower())
    if spelling in BY_SPELLING:
        return BY_SPELLING[spelling]
    if not spelling.isalpha():  # a prefix, as in _format or @type, is there on purpose
        return None
    near = (BY_SHORTENING[short] for short in _with_a_letter_less(spelling) if short in BY_SHORTENING)
    return next((rule for rule in near if isinstance(value, CONSTRAINTS[rule])), None)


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
