"""Turning declared options into a command's flags, and spelling their keywords as flags in messages."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer

from jiuzhang_cli.cli.commands import as_markup
from jiuzhang_cli.declared import Declared, Option, option, options_of
from jiuzhang_cli.errors import NAMED_OPTION, UsageError

Callback = Callable[..., None]

# As usual, a later flag overrides an earlier setting. But a second file or text would drop the first, so it is refused.
GIVEN_ONCE = ("FILE", "FILE|JSON", "TEXT", "GLOB", "1,2,3")
# How each keyword is typed. `flags` adds the rest.
SPELLINGS = {"prompt": "PROMPT", "model": "-m"}


@dataclass(frozen=True, kw_only=True)
class Reporting(Declared):
    """The flags that every command has."""

    json: bool = option("Print one JSON object.", default=False)
    quiet: bool = option("Print only errors on stderr.", short="-q", default=False)


def flags(
    argument: str,
    declaration: type[Declared],
    *,
    only: Collection[str] | None = None,
    without: Collection[str] = (),
    as_keywords: bool = False,
) -> Callable[[Callback], Callback]:
    """Replace one parameter of a command, its `argument`, with a flag for each field of the declaration.

    The argument is then an instance of the declaration, or with `as_keywords` a dictionary of the typed flags.
    """
    chosen = [
        rules
        for name, rules in options_of(declaration).items()
        if name not in without and (only is None or name in only)
    ]
    SPELLINGS.update({rules.name: rules.short or rules.flag for rules in chosen if rules.name not in SPELLINGS})

    def add_flags(command: Callback) -> Callback:
        @wraps(command)
        def grouped(**values: Any) -> None:
            typed = {rules.name: _value(rules, values.pop(rules.name)) for rules in chosen}
            keywords = {name: value for name, value in typed.items() if value is not None}
            command(**values, **{argument: keywords if as_keywords else declaration(**keywords)})

        parameters = []
        for name, parameter in signature(command).parameters.items():
            parameters += [_flag(rules, declaration) for rules in chosen] if name == argument else [parameter]
        grouped.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        grouped.__annotations__ = {}  # Typer would otherwise take a flag's type from the argument of the same name
        return grouped

    return add_flags


def complete_model(incomplete: str) -> list[str]:
    """List the aliases that start as typed. With none, the shell completes a path."""
    from jiuzhang_cli.checkpoints.sources.source import ALIASES

    return [alias for alias in ALIASES if alias.startswith(incomplete)]


ModelFlag = Annotated[
    str | None,
    typer.Option(
        "-m",
        "--model",
        metavar="MODEL",
        help="An alias from `jz models`, a folder, a file or a hub id. For GGUF, ID:Q4_K_M.",
        autocompletion=complete_model,
    ),
]


def spelled(message: str) -> str:
    """Spell each option that the message names as a flag."""

    def as_flag(match: re.Match[str]) -> str:
        if match["name"] not in SPELLINGS:
            return match[0]
        return " ".join(filter(None, [SPELLINGS[match["name"]], match["value"]]))

    return NAMED_OPTION.sub(as_flag, message)


def _flag(rules: Option, declaration: type[Declared]) -> Parameter:
    """Describe a field to Typer. Its values stay text, since the declaration converts and checks them."""
    text, metavar = rules.help, rules.metavar
    kind: Any = list[str]
    default = None
    if rules.kind is bool:
        kind, default = bool, False
    elif rules.choices:
        kind, metavar = list[rules.kind], metavar or "NAME"  # type: ignore[name-defined]
        meaning, label, own_default = text.partition("Default:")
        text = f"{meaning.strip()} One of {', '.join(rules.choices)}. {label}{own_default}".strip()
    if rules.kind is not bool and rules.default not in (None, ()):
        text += f" Default: {rules.default}."
    flag = typer.Option(
        default,
        *filter(None, [rules.short, rules.flag]),
        metavar=metavar,
        help=as_markup(text),
        rich_help_panel=_heading(rules, declaration),
        autocompletion=complete_model if metavar == "MODEL" else None,
    )
    return Parameter(rules.name, Parameter.KEYWORD_ONLY, default=flag, annotation=kind)


def _heading(rules: Option, declaration: type[Declared]) -> str | None:
    """Find an option's help panel. A class's heading covers its own fields, and not those that a subclass adds."""
    for base in declaration.__mro__:
        if issubclass(base, Declared) and "heading" in vars(base) and rules.name in options_of(base):
            return base.heading
    return None


def _value(rules: Option, typed: bool | Sequence[str] | None) -> Any:
    """Pick the value that counts, or None if the flag was not typed."""
    if not typed:
        return None
    if isinstance(typed, bool) or rules.repeatable:
        return typed
    if rules.metavar in GIVEN_ONCE and len(set(typed)) > 1:
        raise UsageError(f"{rules.flag} is given twice, and takes one {rules.metavar}. Drop one.")
    return typed[-1]
