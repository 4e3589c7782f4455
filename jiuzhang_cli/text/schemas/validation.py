"""Checking a finished answer against its plain schema, with the jsonschema library and in bounded time."""

import json
import re
from collections.abc import Iterator
from copy import deepcopy
from fractions import Fraction
from functools import lru_cache
from typing import Any

import jsonschema
from referencing import Registry

from jiuzhang_cli.errors import RunError, UsageError
from jiuzhang_cli.text.schemas.reading import Schema, subschemas
from jiuzhang_cli.time_limit import LimitExceeded, time_limit

# A check may take this long, and this much longer for each character of the answer.
MOST_SECONDS = 1.0
SECONDS_A_CHARACTER = 1e-4
MOST_MATCH_SECONDS = 0.5
# The regex package writes out a{3} as aaa, at some 300 bytes an item.
MOST_PATTERN_ITEMS = 10_000
PATTERN_ITEM = re.compile(
    r"\{(?P<times>\d{1,20})(?:,\d*)?\}|(?P<blank>\s|\(\?#[^)]*\)?)|\\.|\[(?:\\.|[^\]])*\]?|.", re.DOTALL
)

# What a plain schema must look like. Draft 7's description is one document, and so much quicker to apply than 2020's.
FORM = deepcopy(jsonschema.Draft7Validator.META_SCHEMA)
FORM["properties"] |= {
    **dict.fromkeys(("$defs", "dependentSchemas"), FORM["properties"]["properties"]),
    **dict.fromkeys(("minContains", "maxContains"), FORM["properties"]["maxItems"]),
    **dict.fromkeys(("items", "unevaluatedItems", "unevaluatedProperties"), {"$ref": "#"}),
    "prefixItems": FORM["properties"]["allOf"],
    "dependentRequired": {"type": "object", "additionalProperties": FORM["properties"]["required"]},
}
del FORM["$id"], FORM["$schema"]


class Validator:
    def __init__(self, schema: Schema) -> None:
        if fault := jsonschema.exceptions.best_match(jsonschema.Draft7Validator(FORM).iter_errors(schema)):
            raise UsageError(f"The schema is not valid at {fault.json_path}: {fault.message[:200]}.")
        self.schema = schema
        self._has_key_patterns = any("patternProperties" in part for part in subschemas(schema))

    def check(self, answer: str) -> None:
        try:
            with time_limit(MOST_SECONDS + SECONDS_A_CHARACTER * len(answer)):
                fault = self._fault_in(json.loads(answer))
        except (LimitExceeded, TimeoutError) as error:
            raise UsageError(
                "The schema takes too long to check. Simplify its patterns, such as (a+)+, or its nested alternatives."
            ) from error
        except RecursionError as error:
            raise UsageError("The schema's $ref leads back to itself, so no answer can be checked.") from error
        except Exception as error:  # patterns and numbers each fail in a way of their own
            raise UsageError(f"The answer cannot be checked against the schema: {str(error)[:200]}.") from error
        if fault:
            raise RunError(
                f"The answer breaks the schema's {fault.validator} at {fault.json_path}: {fault.message[:200]}. "
                "Only a finished answer can be checked for that, so say it in the prompt or try another `seed`."
            )

    def _fault_in(self, value: Any) -> Any:
        schema = _with_keys_matched(self.schema, set(_keys_in(value))) if self._has_key_patterns else self.schema
        # With a registry of its own, the library fetches no reference from the network.
        validator = ExactValidator(schema, registry=Registry(), format_checker=ExactValidator.FORMAT_CHECKER)
        return jsonschema.exceptions.best_match(validator.iter_errors(value))


def _keys_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    for member in value if isinstance(value, list) else ():
        yield from _keys_in(member)


def _with_keys_matched(schema: Schema, keys: set[str]) -> Schema:
    """Replace each pattern for keys by one that spells out the keys that it matches.

    Three of the library's keywords run those patterns with `re`, which nothing can interrupt.
    """
    schema = deepcopy(schema)
    for part in subschemas(schema):
        spelled: dict[str, Any] = {}
        for pattern, rule in part.get("patternProperties", {}).items():
            if matched := [re.escape(key) for key in keys if _matches(pattern, key)]:
                spelled.setdefault(rf"\A(?:{'|'.join(matched)})\Z", {"allOf": []})["allOf"].append(rule)
        part.pop("patternProperties", None)
        if spelled:
            part["patternProperties"] = spelled
    return schema


def _matches(pattern: str, text: str) -> bool:
    """Search with a time limit, and without holding up other threads."""
    return bool(_compiled(pattern).search(text, concurrent=True, timeout=MOST_MATCH_SECONDS))


@lru_cache(128)
def _compiled(pattern: str) -> Any:
    """Compile with the regex package, since JSON Schema's patterns may use classes such as \\p{L}, which `re` lacks."""
    import regex

    if _items_written_out(pattern) > MOST_PATTERN_ITEMS:
        raise ValueError(f"the pattern {pattern[:40]!r} repeats to more than {MOST_PATTERN_ITEMS:,} items")
    return regex.compile(pattern, cache_pattern=False)


def _items_written_out(pattern: str) -> int:
    groups = [0]  # the items so far in each open group
    last = 0  # the items in what a count would repeat
    for item in PATTERN_ITEM.finditer(pattern):
        if item[0] == "(":
            groups.append(0)
        elif item["times"]:
            groups[-1] += last * max(int(item["times"]) - 1, 0)
        elif item["blank"]:  # a count after a comment or a space may repeat what came before it
            last = max(last, 1)
            groups[-1] += 1
        else:
            last = groups.pop() if item[0] == ")" and len(groups) > 1 else 1
            groups[-1] += last
    return sum(groups)


def _multiple_of(validator: Any, unit: float, value: Any, schema: Schema) -> Iterator[jsonschema.ValidationError]:
    """Divide in decimals as they are written. In floats, 0.3 is no multiple of 0.1."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(unit)):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {unit}")


def _pattern(validator: Any, pattern: str, value: Any, schema: Schema) -> Iterator[jsonschema.ValidationError]:
    if validator.is_type(value, "string") and not _matches(pattern, value):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


ExactValidator = jsonschema.validators.extend(
    jsonschema.Draft202012Validator, {"multipleOf": _multiple_of, "pattern": _pattern}
)
