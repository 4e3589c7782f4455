"""Checking a finished answer against its schema, with the jsonschema library."""

import json
import re
from collections.abc import Iterator
from copy import deepcopy
from decimal import Decimal
from typing import Any

import jsonschema
from referencing import Registry

from jiuzhang_cli.errors import RunError, UsageError
from jiuzhang_cli.text.schemas.reading import Schema, subschemas

UUID_OF_VERSION = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"


def with_uuid_patterns(schema: Schema) -> Schema:
    """pydantic's formats uuid1 to uuid8 are no standard ones, so each becomes the pattern that it stands for."""
    schema = deepcopy(schema)
    for part in subschemas(schema):
        if match := re.fullmatch("uuid([1-8])", str(part.get("format"))):
            del part["format"]
            part.setdefault("pattern", UUID_OF_VERSION % match[1])
    return schema


class Validator:
    def __init__(self, schema: Schema) -> None:
        draft: Any = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        try:
            draft.check_schema(schema, format_checker=None)
        except jsonschema.SchemaError as error:
            raise UsageError(f"The schema is not valid at {error.json_path}: {error.message[:200]}.") from error
        exact = jsonschema.validators.extend(draft, {"multipleOf": _multiple_of, "pattern": _pattern})
        # With a registry of its own, the library fetches no reference from the network.
        self.validator = exact(schema, registry=Registry(), format_checker=draft.FORMAT_CHECKER)

    def check(self, answer: str) -> None:
        try:
            fault = jsonschema.exceptions.best_match(self.validator.iter_errors(json.loads(answer)))
        except Exception as error:  # patterns, references and numbers each fail in a way of their own
            raise RunError(f"The answer cannot be checked against the schema: {str(error)[:200]}.") from error
        if fault:
            raise RunError(
                f"The answer breaks the schema's {fault.validator} at {fault.json_path}: {fault.message[:200]}. "
                "Only a finished answer can be checked for that, so say it in the prompt or try another `seed`."
            )


def _multiple_of(validator: Any, unit: float, value: Any, schema: Schema) -> Iterator[jsonschema.ValidationError]:
    """In decimals as they are written. In floats, 0.3 is no multiple of 0.1."""
    if validator.is_type(value, "number"):
        times = Decimal(str(value)) / Decimal(str(unit))
        if times != times.to_integral_value():
            yield jsonschema.ValidationError(f"{value} is not a multiple of {unit}")


def _pattern(validator: Any, pattern: str, value: Any, schema: Schema) -> Iterator[jsonschema.ValidationError]:
    """With the regex package, since JSON Schema's patterns may use classes such as \\p{L}, which `re` lacks."""
    import regex

    if validator.is_type(value, "string") and not regex.search(pattern, value):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")
