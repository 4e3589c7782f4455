"""Keeping an answer inside a JSON Schema as it is written, through llguidance."""

import json
import re
import signal
import subprocess
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property, lru_cache
from typing import Any

import llguidance
import numpy as np

from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer
from jiuzhang_cli.errors import ModelError, Note, UsageError
from jiuzhang_cli.system import PYTHON
from jiuzhang_cli.text.schemas.drafts import PlainSchema
from jiuzhang_cli.text.schemas.reading import BOUNDS, Schema, subschemas
from jiuzhang_cli.text.schemas.validation import Validator
from jiuzhang_cli.text.schemas.vocabulary import indexed
from jiuzhang_cli.time_limit import LimitExceeded, time_limit

MOST_READING_SECONDS = 5.0
MOST_NOTED = 50
MOST_KEPT = 8
MOST_PATTERNS_COMPARED = 50  # llguidance compares an object's patterns for keys, each with every other
GRAMMAR_OPTIONS: Any = {
    "whitespace_flexible": False,  # with free whitespace, a model can pad for ever and never finish
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": True,  # what the grammar cannot enforce is left to the validator
}


@contextmanager
def bounded_reading(what: str) -> Iterator[None]:
    """Refuse a schema that the block takes too long over."""
    try:
        with time_limit(MOST_READING_SECONDS):
            yield
    except (LimitExceeded, RecursionError) as error:
        raise UsageError(f"{what} is too large or too deeply nested to read. Simplify it.") from error


class SchemaCompiler:
    """Makes guards for one model's answers."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, eos_ids: Collection[int], note: Note) -> None:
        self._tokenizer = tokenizer
        self._eos_ids = sorted(eos_ids)
        self._note = note
        self._noted: set[str] = set()
        self.vocabulary = vocabulary
        # The tokens that may give an answer its structure, by spelling: control tokens, and added ones such as <think>.
        self.marks = {
            mark: token
            for mark, token in tokenizer.added_tokens.items()
            if token in tokenizer.control_ids or mark[0] + mark[-1] in ("<>", "[]")
        }
        # Calls `make` with this compiler and the other arguments, unless it has lately done so.
        self.kept = lru_cache(MOST_KEPT)(lambda make, *arguments: make(self, *arguments))

    @cached_property
    def tokens(self) -> llguidance.LLTokenizer:
        """Index the vocabulary. That is slow, and serves any grammar."""
        size = max(self.vocabulary, self._tokenizer.size)
        try:
            return indexed(self._tokenizer, size, self._eos_ids)
        except ValueError as error:
            raise ModelError(f"`schema` and `tools` cannot work with this model's tokenizer: {error}") from error

    def guard(self, schema: Schema) -> "Guard":
        _ = self.tokens  # whose time is not the schema's fault
        with bounded_reading("The schema"):
            validator = self.validator(schema)
            return Guard(self._matcher(with_keys_listed(validator.schema)), self.vocabulary, validator)

    def validator(self, schema: Schema, forgives_slips: bool = False) -> Validator:
        """Check a schema of any draft. The validator holds its plain form."""
        plain = PlainSchema(schema, forgives_slips)
        validator = Validator(plain.schema)
        self._note_ignored(sorted(plain.ignored))
        return validator

    def grammar_guard(self, lark: str) -> "Guard":
        """Make a guard from a grammar that `fault_in_grammar` has passed."""
        grammar = llguidance.LLMatcher.grammar_from_lark(lark)
        return Guard(llguidance.LLMatcher(self.tokens, grammar, log_level=0), self.vocabulary)

    def lark_options(self, schema_text: str) -> str:
        """Write what a grammar of this schema must start with, which is mostly nothing.

        Where only one text can come next, llguidance forces the tokens that the tokenizer gives for it. If that text
        spells a mark, the grammar would refuse its own token. So with such a schema nothing is forced.
        """
        text = schema_text.replace("\\", "")  # a pattern may escape a mark's characters
        return '%llguidance {"no_forcing": true}\n' if any(mark in text for mark in self.marks) else ""

    def spelt(self, text: str) -> list[int]:
        """Give some ordinary tokens that spell the text."""
        return self.tokens.greedy_tokenize(text) if text else []

    def _matcher(self, schema: Schema) -> llguidance.LLMatcher:
        """Compile the schema, less whatever llguidance refuses and the validator can check."""
        try:
            while (matcher := self._compiled(schema)).is_error():
                looser = loosened(schema, matcher.get_error())
                if looser == schema:
                    raise _unenforceable(matcher.get_error())
                schema = looser
        except ValueError as error:
            raise _unenforceable(str(error)) from error
        return matcher

    def _compiled(self, schema: Schema) -> llguidance.LLMatcher:
        grammar = self._grammar(schema)
        refuse_if_slow(grammar)
        return llguidance.LLMatcher(self.tokens, grammar, log_level=0)

    def _note_ignored(self, keywords: list[str]) -> None:
        """Name each keyword once, and only so many in all, since a batch or a server meets schemas without end."""
        new = [word for word in keywords if word[:40] not in self._noted][: MOST_NOTED - len(self._noted)]
        if new:
            self._noted.update(word[:40] for word in new)
            names = ", ".join(repr(word[:40]) for word in new)
            self._note(f"These are no JSON Schema keywords, and are ignored: {names}.")

    def _grammar(self, schema: Schema) -> str:
        options = self.lark_options(json.dumps(schema, ensure_ascii=False))
        if not options:
            return llguidance.LLMatcher.grammar_from_json_schema(schema, GRAMMAR_OPTIONS)
        with_options = json.dumps(schema | {"x-guidance": GRAMMAR_OPTIONS})
        return llguidance.LLMatcher.grammar_from_lark(f"{options}start: %json {with_options}")


class Guard:
    """Follows one answer. The grammar steers it, and any validator has the last word."""

    def __init__(self, matcher: llguidance.LLMatcher, vocabulary: int, validator: Validator | None = None) -> None:
        self.matcher = matcher
        self.vocabulary = vocabulary
        self.validator = validator

    def allowed(self) -> np.ndarray:
        """Say of each token whether it may come next."""
        biases = np.frombuffer(self.matcher.compute_logit_bias(), dtype=np.uint8)
        self._check()
        return np.asarray(biases[: self.vocabulary] != 0)

    def copy(self) -> "Guard":
        return Guard(self.matcher.deep_copy(), self.vocabulary, self.validator)

    def take(self, token: int) -> None:
        self.matcher.consume_token(token)
        self._check()

    def take_if_allowed(self, token: int) -> bool:
        is_taken = not self.is_complete and self.matcher.try_consume_tokens([token]) == 1
        self._check()
        return is_taken

    @property
    def is_complete(self) -> bool:
        return self.matcher.is_stopped()

    def _check(self) -> None:
        if not self.matcher.is_error():
            return
        problem = self.matcher.get_error()
        if "Current row has" in problem:  # llguidance's limit on what may come next
            raise UsageError(
                "The schema allows too many things at one place, such as hundreds of optional properties. "
                "Drop some, or make them required."
            )
        if problem.startswith("NoExtension"):
            raise UsageError("The schema allows no answer from here on. A $ref that leads only to itself does that.")
        raise _unenforceable(problem)


class EitherGuard:
    """Follows several grammars at once, each for as long as the answer fits it. The first has the validator."""

    def __init__(self, guards: list[Guard]) -> None:
        self.guards = guards
        self.validator = guards[0].validator

    def allowed(self) -> np.ndarray:
        return np.asarray(np.any([guard.allowed() for guard in self.guards], axis=0))

    def copy(self) -> "EitherGuard":
        return EitherGuard([guard.copy() for guard in self.guards])

    def take(self, token: int) -> None:
        self.guards = [guard for guard in self.guards if guard.take_if_allowed(token)]

    @property
    def is_complete(self) -> bool:
        return all(guard.is_complete for guard in self.guards)


def fault_in_grammar(lark: str, may_be_slow: bool) -> str:
    """Give llguidance's reason for refusing a grammar, or nothing if it takes it."""
    grammar = llguidance.LLMatcher.grammar_from_lark(lark)
    if may_be_slow:
        refuse_if_slow(grammar)
    return llguidance.LLMatcher.validate_grammar(grammar).strip().partition("\n")[0][:300]


def with_keys_listed(schema: Schema) -> Schema:
    """Turn an enum of propertyNames, which a grammar cannot follow, into optional properties that say the same."""
    schema = deepcopy(schema)
    for part in subschemas(schema):
        rule = part.get("propertyNames")
        if isinstance(rule, dict) and "$ref" in rule:
            rule = schema["$defs"][rule["$ref"].rpartition("/")[2]]
        if isinstance(rule, dict) and rule.get("enum") and not part.keys() & {"properties", "patternProperties"}:
            values = part.get("additionalProperties", {})
            part["properties"] = {name: values for name in rule["enum"] if isinstance(name, str)}
            part["additionalProperties"] = False
            del part["propertyNames"]
    return schema


def loosened(schema: Schema, problem: str) -> Schema:
    """Leave to the validator what llguidance refuses, such as a pattern that looks ahead or a bound of 1e308."""
    schema = deepcopy(schema)
    circular = re.match(r"circular references with sibling keys.*(#/\S+)", problem)
    for part in subschemas(schema):
        if circular:
            _keep_only_reference(part, circular[1])
            continue
        for keyword in part.keys() & {"pattern", *BOUNDS}:
            if not _has_grammar({keyword: part[keyword]}):
                del part[keyword]
        patterns = part.get("patternProperties")
        if patterns and not _can_follow_keys(patterns):
            del part["patternProperties"]  # any key may then come, with a value that suits one of the rules
            part["additionalProperties"] = {"anyOf": [*patterns.values(), part.get("additionalProperties", True)]}
    return schema


def _keep_only_reference(part: Schema, reference: str) -> None:
    """Drop whatever stands beside this reference, or beside an allOf that holds it."""
    if any(isinstance(rule, dict) and rule.get("$ref") == reference for rule in (part, *part.get("allOf", ()))):
        for keyword in part.keys() - {"$defs"}:
            del part[keyword]
        part["$ref"] = reference


def _can_follow_keys(patterns: Collection[str]) -> bool:
    if len(patterns) > MOST_PATTERNS_COMPARED:
        return False
    return _has_grammar({"patternProperties": dict.fromkeys(patterns, True)})


def _has_grammar(schema: Schema) -> bool:
    grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, GRAMMAR_OPTIONS)
    return not llguidance.LLMatcher.validate_grammar(grammar)


def _unenforceable(problem: str) -> UsageError:
    return UsageError(f"The schema cannot be enforced: {problem.strip().splitlines()[0][:300]}")


MOST_BUILDING_SECONDS = 2  # of CPU time
LONGEST_UNTRIED = 2000  # characters, which spares ordinary schemas the start of a process
TRIAL_PROGRAM = """
import resource, sys
import llguidance
resource.setrlimit(resource.RLIMIT_CPU, (int(sys.argv[1]),) * 2)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
llguidance.LLMatcher.validate_grammar(sys.stdin.buffer.read().decode())
"""


def refuse_if_slow(grammar: str) -> None:
    """Try a long grammar in a process of its own, where it can be stopped.

    llguidance builds a grammar in native code that nothing interrupts, and its time can grow far faster than the
    schema: 300 patterns for keys take seconds, and 2,000 would hold up a server's other answers for many minutes.
    """
    if len(grammar) > LONGEST_UNTRIED and _is_slow(grammar):
        raise LimitExceeded(f"its grammar takes more than {MOST_BUILDING_SECONDS} seconds to build")


@lru_cache(16)
def _is_slow(grammar: str) -> bool:
    command = [*PYTHON, "-c", TRIAL_PROGRAM, str(MOST_BUILDING_SECONDS)]
    finished = subprocess.run(command, input=grammar.encode(), capture_output=True)
    return -finished.returncode in (signal.SIGXCPU, signal.SIGKILL)
