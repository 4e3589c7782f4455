"""Binding an answer's calls to their tools' schemas, and turning their tokens into events."""

import codecs
import json
from collections.abc import Sequence
from functools import cached_property, partial
from hashlib import sha256

from jiuzhang_cli.errors import JzError, RunError, UsageError
from jiuzhang_cli.text.events import CallArguments, CallBegun, Event, ToolCall
from jiuzhang_cli.text.schemas.branches import branches
from jiuzhang_cli.text.schemas.guard import (
    EitherGuard,
    Guard,
    SchemaCompiler,
    bounded_reading,
    fault_in_grammar,
    with_keys_listed,
)
from jiuzhang_cli.text.schemas.reading import Schema
from jiuzhang_cli.text.schemas.validation import Validator
from jiuzhang_cli.text.streaming import OpeningFilter
from jiuzhang_cli.text.tools.definitions import Tool, name_of, schema_of
from jiuzhang_cli.text.tools.formats import CallFormat, bare_openings
from jiuzhang_cli.text.tools.grammar import RULES_FOR_KEYS, call_grammar
from jiuzhang_cli.text.tools.reading import Argument, CallReader, Named

# Without these a grammar builds in a time that follows its length, so it needs no trial in another process.
COSTLY_KEYWORDS = ("pattern", "multipleOf", *RULES_FOR_KEYS)
LONGEST_UNTRIED = 200_000


class Toolbox:
    """Some tools, checked and compiled for one model. An agent sends the same ones at every turn, so it is kept."""

    def __init__(self, compiler: SchemaCompiler, form: CallFormat, schemas_as_json: str) -> None:
        self.compiler = compiler
        self.form = form
        self.validators: dict[str, Validator] = {}
        self.schemas: dict[str, Schema] = {}
        with bounded_reading("The list of `tools`"):
            for name, schema in json.loads(schemas_as_json).items():
                try:
                    self.validators[name] = compiler.validator(schema, forgives_slips=True)
                except UsageError as error:
                    raise UsageError(f"The tool {name} cannot be called. {error}") from error
                self.schemas[name] = with_keys_listed(self.validators[name].schema)
            self._grammar = self._sound_grammar(schemas_as_json)

    def guard(self) -> Guard:
        """Make a guard for the calls of one answer, from the first one's opening on."""
        return self._unused_guard.copy()

    def argument(self, tool: str, key: str) -> Argument:
        definitions = self.schemas[tool].get("$defs", {})
        objects = [branch for branch in branches(self.schemas[tool], definitions) if branch["type"] == "object"]
        listed = [branch["properties"][key] for branch in objects if key in branch.get("properties", ())]
        patterned = [rule for branch in objects for rule in branch.get("patternProperties", {}).values()]
        schema = {"anyOf": listed or patterned or [branch.get("additionalProperties", True) for branch in objects]}
        types = {branch["type"] for branch in branches(schema, definitions)}
        return Argument("string" in types, types != {"string"}, partial(_allows, schema | {"$defs": definitions}))

    @cached_property
    def _unused_guard(self) -> Guard:
        """Build the calls' grammar. This waits until a call opens, so that an answer in words needs no index."""
        return self.compiler.grammar_guard(self._grammar)

    def _sound_grammar(self, schemas_as_json: str) -> str:
        options = self.compiler.lark_options(schemas_as_json)
        write = partial(call_grammar, self.form, self.schemas, self.compiler.marks)
        grammar = options + write()
        may_be_slow = len(grammar) > LONGEST_UNTRIED or any(f'"{word}"' in schemas_as_json for word in COSTLY_KEYWORDS)
        if fault_in_grammar(grammar, may_be_slow):
            grammar = options + write(lambda part: not fault_in_grammar(part, may_be_slow))
            if fault := fault_in_grammar(grammar, may_be_slow):
                raise UsageError(f"The schemas of the `tools` cannot be enforced: {fault}")
        return grammar


def toolbox_for(compiler: SchemaCompiler, form: CallFormat, tools: Sequence[Tool]) -> Toolbox:
    schemas = {name_of(tool): schema_of(tool) for tool in tools}
    toolbox: Toolbox = compiler.kept(Toolbox, form, json.dumps(schemas, ensure_ascii=False))
    return toolbox


class Calls:
    """Follows one answer from the opening of its first call.

    Inside a call the grammar binds every token. After one, the model is free: if it opens another, that is bound too,
    and if it writes anything else the answer ends. Binding it there would turn its next remark into a needless call.
    """

    def __init__(self, toolbox: Toolbox, is_required: bool, is_single: bool, id_source: Sequence[int]) -> None:
        """Start with no calls. Their ids derive from the `id_source`, so the same request gives the same events."""
        self.toolbox = toolbox
        self.is_required = is_required
        self.is_single = is_single or toolbox.form.next_opening is None
        self.whole: list[ToolCall] = []
        self.is_open = False
        self.has_ended = False
        self._id_source = id_source
        self._reader = CallReader(toolbox.form, toolbox.argument)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._begun = CallBegun("", "")
        self._arguments = ""

    @property
    def binding(self) -> Guard | None:
        return None if self._reader.is_between_calls else self._guard

    @property
    def is_unfinished(self) -> bool:
        """Say whether a call has opened and not closed, or one is required and has not opened."""
        if not self.is_open:
            return self.is_required
        return not (self.has_ended or self._reader.is_between_calls)

    def first_guard(self, schema_guard: Guard | None) -> Guard | EitherGuard | None:
        """Make the guard for the answer's start. With a schema, the answer is either calls or JSON that fits it."""
        if self.is_required:
            return self.toolbox.guard()
        return schema_guard and EitherGuard([schema_guard, self.toolbox.guard()])

    def opening_filter(self, at_start_only: bool) -> OpeningFilter:
        form = self.toolbox.form
        marks = self.toolbox.compiler.marks
        tokens = {marks[form.opening]: form.opening} if form.opening in marks else {}
        texts = [form.opening] if form.opening and not tokens else []
        bare = bare_openings(form, list(self.toolbox.schemas))
        return OpeningFilter(tokens, [], texts + bare) if at_start_only else OpeningFilter(tokens, texts, bare)

    def open(self, opening: str, rest: str) -> list[Event]:
        """Begin with the opening that the model wrote. The `rest` of that token counts only as far as it fits."""
        self.is_open = True
        compiler = self.toolbox.compiler
        tokens = [compiler.marks[opening]] if opening in compiler.marks else compiler.spelt(opening)
        events: list[Event] = []
        for token in [*tokens, *compiler.spelt(rest)]:
            if self.has_ended or not self._guard.take_if_allowed(token):
                break
            events += self._read(token)
        return events

    def take(self, token: int) -> list[Event]:
        if self.binding:
            self._guard.take(token)
        elif not self._guard.take_if_allowed(token):
            self.has_ended = True
            return []
        return self._read(token)

    @cached_property
    def _guard(self) -> Guard:
        return self.toolbox.guard()

    def _read(self, token: int) -> list[Event]:
        events: list[Event] = []
        for finding in self._reader.add(self._decoder.decode(self.toolbox.compiler.tokens.decode_bytes([token]))):
            if isinstance(finding, Named):
                digest = sha256(repr((len(self.whole), self._id_source)).encode()).hexdigest()
                self._begun = CallBegun(f"call_{digest[:24]}", finding.name)
                self._arguments = ""
                events.append(self._begun)
            elif isinstance(finding, str):
                self._arguments += finding
                events.append(CallArguments(finding))
            else:
                self.whole.append(self._checked_call())
                events.append(self.whole[-1])
                if self.is_single:
                    self.has_ended = True
                    break
        return events

    def _checked_call(self) -> ToolCall:
        """Validate the arguments, which covers what a grammar cannot enforce."""
        name = self._begun.name
        try:
            self.toolbox.validators[name].check(self._arguments)
            arguments = json.loads(self._arguments)
            json.dumps(arguments, allow_nan=False)
        except JzError as error:
            raise type(error)(f"The call of {name} failed its check. {error}") from error
        except ValueError as error:
            raise RunError(f"The call of {name} has a number too large for a float.") from error
        return ToolCall(self._begun.id, name, arguments)


def _allows(schema: Schema, value: object) -> bool:
    try:
        Validator(schema).check(json.dumps(value))
    except JzError:
        return False
    return True
