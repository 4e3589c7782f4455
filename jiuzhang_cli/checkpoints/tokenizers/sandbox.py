"""Running a chat template, which is a stranger's code, with limits on what it can reach, its time and its memory."""

import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import contextmanager
from functools import cached_property, wraps
from typing import Any

from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from jiuzhang_cli.errors import JzError, ModelError, PastContext, UsageError
from jiuzhang_cli.time_limit import LimitExceeded, time_limit

MOST_SECONDS = 2.0
MOST_GIVEN_CHARACTERS = 1 << 24  # in the messages, tools and variables together
MOST_CHARACTERS = 1 << 25  # in any one value that the template computes
# The output may have this many characters, and this many more for each one that the template was given.
MOST_OWN_CHARACTERS = 1 << 20
MOST_GROWTH = 16
MOST_INTEGER_BITS = 1 << 12

# The filters and string methods that make a result as wide as an integer argument says.
PADDERS = ("batch", "center", "expandtabs", "indent", "ljust", "rjust", "slice", "zfill")
# A field width in a format string, of ten million or more.
HUGE_FIELD = re.compile(r"[%:][-+#<>^ .]*\d{8}")


class Template:
    """A template that is compiled when first rendered. Threads may share it. `name` starts its error messages."""

    def __init__(self, text: str, name: str, fault: type[JzError] = ModelError) -> None:
        """Hold a template whose failures are raised as a `fault`."""
        self._fault = fault
        self._text = text
        self._name = name
        self._sandbox = _Sandbox()

    @cached_property
    def variables(self) -> set[str]:
        """List the names that the template reads from its context."""
        with self._reporting_failures():
            return meta.find_undeclared_variables(self._sandbox.parse(self._text))

    def render(self, context: Mapping[str, Any]) -> str:
        given = _printed_size(context)
        if given > MOST_GIVEN_CHARACTERS:
            raise PastContext(f"The prompt is more than {MOST_GIVEN_CHARACTERS} characters. Shorten it.")
        parts = []
        length = 0
        with self._reporting_failures():
            output = self._compiled.generate(context)
            with time_limit(MOST_SECONDS, looping_file="<template>"):
                for part in output:
                    length += len(part)
                    _check_size(length, MOST_OWN_CHARACTERS + MOST_GROWTH * given)
                    parts.append(part)
        return "".join(parts)

    @cached_property
    def _compiled(self) -> Any:
        return self._sandbox.from_string(_SizeChecks().visit(self._sandbox.parse(self._text)))

    @contextmanager
    def _reporting_failures(self) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except (Exception, LimitExceeded) as error:
            raise self._fault(f"{self._name} failed: {error}. `raw` runs without it.") from error


def _check_size(size: int, most: int = MOST_CHARACTERS) -> None:
    if size > most:
        raise LimitExceeded(f"it built a value of more than {most} characters")


def _printed_size(value: Any) -> int:
    """Estimate how long the value is when printed. A list that holds one string many times is long."""
    if isinstance(value, str):
        return len(value) + 1
    if isinstance(value, dict):
        value = list(value.items())
    return 1 + sum(map(_printed_size, value)) if isinstance(value, list | tuple) else 1


def _checked(value: Any) -> Any:
    if isinstance(value, int) and value.bit_length() > MOST_INTEGER_BITS:
        raise LimitExceeded("it built a huge number")
    _check_size(_printed_size(value))
    return value


def _check_growth(name: str, arguments: list[Any]) -> None:
    """Stop a filter or a string method that would make a huge result in one call. Its subject is the first argument."""
    subject, *others = arguments
    if name in PADDERS:
        width = max((other for other in others if isinstance(other, int)), default=0)
        places = 1 + subject.count("\n") + subject.count("\t") if isinstance(subject, str) else 1
        _check_size(width * places)
    elif name == "replace" and len(others) >= 2:
        _check_size(str(subject).count(str(others[0])) * len(str(others[1])))
    elif name == "join" and others and isinstance(subject, Sized) and isinstance(others[0], Sized):
        _check_size(len(subject) * len(others[0]))
    elif name == "format" and HUGE_FIELD.search(str(subject)):
        _check_size(sys.maxsize)


def _limited_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    subject_index = 1 if hasattr(function, "jinja_pass_arg") else 0  # some filters are first handed Jinja's state

    @wraps(function)
    def limited(*arguments: Any, **keywords: Any) -> Any:
        _check_growth(name, [*arguments[subject_index:], *keywords.values()])
        result = function(*arguments, **keywords)
        return _checked(result) if isinstance(result, str) else result

    return limited


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Write JSON for a prompt. Jinja's own filter escapes HTML, which a prompt must not."""
    _check_growth("indent", ["", indent])
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class _GenerationTag(Extension):
    """A tag that marks the assistant's text for training, and changes nothing in the prompt."""

    tags = {"generation"}

    def parse(self, parser: Any) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox with transformers' settings, and with the size of every computed value checked."""

    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self) -> None:
        extensions = [loopcontrols, _GenerationTag]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False)
        self.filters["tojson"] = _to_json
        self.filters = {name: _limited_filter(name, function) for name, function in self.filters.items()}
        self.filters["size_checked"] = _checked

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" and isinstance(right, int) and right > MOST_INTEGER_BITS:
            raise LimitExceeded("it built a huge number")
        if operator == "*" and isinstance(left, int) != isinstance(right, int):
            times, repeated = (left, right) if isinstance(left, int) else (right, left)
            _check_size(times * _printed_size(repeated) if isinstance(repeated, Sized) else 0)
        if operator == "%" and isinstance(left, str):
            _check_growth("format", [left])
        return _checked(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `str.format`
        if isinstance(getattr(method, "__self__", None), str):
            _check_growth(method.__name__, [method.__self__, *arguments])
        result = super().call(context, function, *arguments, **keywords)
        return _checked(result) if isinstance(result, str) else result

    def concat(self, parts: Any) -> str:
        """Join the output of a macro or of a `set` block."""
        return "".join(_checked(list(parts)))


class _SizeChecks(NodeTransformer):
    """Passes `a ~ b`, and each list, tuple and dict in a template, through `_checked`. No sandbox hook sees those."""

    def check(self, node: nodes.Expr) -> nodes.Node:
        self.generic_visit(node)
        if getattr(node, "ctx", "load") != "load":  # the targets of an assignment
            return node
        return nodes.Filter(node, "size_checked", [], [], None, None, lineno=node.lineno, environment=node.environment)

    visit_Concat = visit_List = visit_Tuple = visit_Dict = check
