"""Keeping an answer inside a JSON Schema as it is written, through llguidance."""

import json
from collections.abc import Collection
from copy import deepcopy
from typing import Any

import llguidance
import numpy as np

from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer
from jiuzhang_cli.errors import ModelError, RunError, UsageError
from jiuzhang_cli.text.schemas.reading import Schema, subschemas
from jiuzhang_cli.text.schemas.validation import Validator, with_uuid_patterns

GRAMMAR_OPTIONS: Any = {
    "whitespace_flexible": False,  # with free whitespace, a model can pad for ever and never finish
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": True,  # what the grammar cannot enforce is left to the validator
}


class SchemaCompiler:
    """Indexes a model's vocabulary, which is slow and serves any schema."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, eos_ids: Collection[int]) -> None:
        self.vocabulary = vocabulary
        try:
            size = max(vocabulary, tokenizer.size)
            self.tokens = llguidance.LLTokenizer(tokenizer.to_json(), size, sorted(eos_ids) or None)
        except ValueError as error:
            raise ModelError(f"`schema` cannot work with this model's tokenizer: {error}") from error
        # The tokens that llguidance never takes for text. It counts added ones such as <think> among them.
        self.marks = [mark for mark, token in tokenizer.added_tokens.items() if self.tokens.is_special_token(token)]

    def guard(self, schema: Schema) -> "SchemaGuard":
        schema = with_uuid_patterns(schema)
        validator = Validator(schema)
        try:
            grammar = self._grammar(_with_keys_listed(schema))
            problem = llguidance.LLMatcher.validate_grammar(grammar, self.tokens)
        except ValueError as error:
            problem = str(error)
        if problem:
            raise UsageError(f"The schema cannot be enforced: {_first_line(problem)}")
        return SchemaGuard(llguidance.LLMatcher(self.tokens, grammar, log_level=0), self.vocabulary, validator)

    def _grammar(self, schema: Schema) -> str:
        """Where only one text can come next, llguidance forces the tokens that the tokenizer gives for it.

        If that text spells a mark, the grammar would refuse its own token. So with such a schema nothing is forced.
        """
        text = json.dumps(schema, ensure_ascii=False).replace("\\", "")  # a pattern may escape a mark's characters
        if not any(mark in text for mark in self.marks):
            return llguidance.LLMatcher.grammar_from_json_schema(schema, GRAMMAR_OPTIONS)
        with_options = json.dumps(schema | {"x-guidance": GRAMMAR_OPTIONS})
        return llguidance.LLMatcher.grammar_from_lark(
            f'%llguidance {{"no_forcing": true}}\nstart: %json {with_options}'
        )


class SchemaGuard:
    """Follows one answer. The grammar steers it, and the validator has the last word."""

    def __init__(self, matcher: llguidance.LLMatcher, vocabulary: int, validator: Validator) -> None:
        self.matcher = matcher
        self.vocabulary = vocabulary
        self.validator = validator

    def allowed(self) -> np.ndarray:
        """Says of each token whether it may come next."""
        biases = np.frombuffer(self.matcher.compute_logit_bias(), dtype=np.uint8)
        self._check()
        return np.asarray(biases[: self.vocabulary] != 0)

    def take(self, token: int) -> None:
        self.matcher.consume_token(token)
        self._check()

    @property
    def is_complete(self) -> bool:
        return self.matcher.is_stopped()

    def _check(self) -> None:
        if not self.matcher.is_error():
            return
        problem = _first_line(self.matcher.get_error())
        if "Current row has" in problem:  # llguidance's limit on what may come next
            raise UsageError(
                "The schema allows too many things at one place, such as hundreds of optional properties. "
                "Drop some, or make them required."
            )
        raise RunError(f"The schema could not be followed: {problem}")


def _with_keys_listed(schema: Schema) -> Schema:
    """A grammar cannot follow propertyNames. Where that is an enum, a list of optional properties says the same."""
    schema = deepcopy(schema)
    for part in subschemas(schema):
        names = _resolved(part.get("propertyNames"), schema).get("enum")
        if names and not part.keys() & {"properties", "patternProperties"}:
            values = part.get("additionalProperties", {})
            part["properties"] = {name: values for name in names if isinstance(name, str)}
            part["additionalProperties"] = False
            del part["propertyNames"]
    return schema


def _resolved(part: Any, root: Schema) -> Schema:
    """The part, or the definition that it refers to."""
    if not isinstance(part, dict):
        return {}
    match part.get("$ref", "").split("/"):
        case ["#", "$defs" | "definitions" as section, name]:
            return _resolved(root.get(section, {}).get(name), {})
    return part


def _first_line(message: str) -> str:
    return message.strip().splitlines()[0]
