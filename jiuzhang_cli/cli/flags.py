"""Turning declared options into a command's flags, and spelling their keywords as flags in messages."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from importlib import import_module
from typing import Any

import click
from click.exceptions import Exit

from jiuzhang_cli.cli.headings import Flag
from jiuzhang_cli.declared import Declared, Option, option, options_of
from jiuzhang_cli.errors import NAMED_OPTION, UsageError

Command = Callable[..., None]

# As usual, a later flag overrides an earlier setting. But a second file or text would drop the first, so it is refused.
GIVEN_ONCE = ("FILE", "FILE|JSON", "TEXT", "GLOB", "1,2,3")
# How each keyword is typed. `flags` adds the rest.
SPELLINGS = {"prompt": "PROMPT", "model": "-m"}


@dataclass(frozen=True, kw_only=True)
class Reporting(Declared):
    """The flags that every command has."""

    json: bool = option("Print one JSON object.", default=False)
    quiet: bool = option("Print only errors on stderr.", short="-q", default=False)


class Subcommands(click.Group):
    """A group whose commands are imported only when they are named. Each is the `command` of its own module."""

    def __init__(self, *arguments: Any, modules: Sequence[str], **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.modules = modules

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except KeyboardInterrupt:  # Click would print a line end for it
            raise Exit(130) from None  # `context.exit` would first close the run's files as if it had ended well
        except EOFError as error:  # Click would take it for the user's Ctrl-D, and say nothing
            raise RuntimeError(f"some input ended early ({error})") from error
        except click.NoSuchOption as error:
            is_own = any(error.option_name in parameter.opts for parameter in self.params)
            if not (is_own and context.invoked_subcommand in self.modules):
                raise
            place = f"belongs to `{context.command_path}`, so it goes before {context.invoked_subcommand}"
            raise UsageError(f"{error.option_name} {place}.") from error

    def list_commands(self, context: click.Context) -> list[str]:
        return [*self.modules, *self.commands]

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name not in self.modules:
            return self.commands.get(name)
        command: click.Command = import_module(f"{__package__}.{name.replace('-', '_')}").command
        return command


def flags(
    argument: str,
    declaration: type[Declared],
    *,
    only: Collection[str] | None = None,
    without: Collection[str] = (),
    as_keywords: bool = False,
) -> Callable[[Command], Command]:
    """Gives a command a flag for each field of the declaration, and passes it their values as one `argument`.

    That is an instance of the declaration, or with `as_keywords` a dictionary of just the flags that were typed.
    """
    chosen = [
        rules
        for name, rules in options_of(declaration).items()
        if name not in without and (only is None or name in only)
    ]
    SPELLINGS.update({rules.name: rules.short or rules.flag for rules in chosen if rules.name not in SPELLINGS})

    def add_flags(command: Command) -> Command:
        @wraps(command)
        def grouped(*context: Any, **values: Any) -> None:
            typed = {rules.name: _value(rules, values.pop(rules.name)) for rules in chosen}
            keywords = {name: value for name, value in typed.items() if value is not None}
            command(*context, **values, **{argument: keywords if as_keywords else declaration(**keywords)})

        result: Command = grouped
        for rules in reversed(chosen):
            result = _flag(rules, declaration)(result)
        return result

    return add_flags


def complete_model(context: click.Context, parameter: click.Parameter, typed: str) -> list[Any]:
    """The aliases that start as typed, or else the shell's own completion of paths."""
    from jiuzhang_cli.checkpoints.sources.source import ALIASES

    aliases = [alias for alias in ALIASES if alias.startswith(typed)]
    return aliases or click.Path().shell_complete(context, parameter, typed)


model_flag = click.option(
    "-m",
    "--model",
    metavar="MODEL",
    help="An alias from `jz models`, a folder, a file or a hub id. For GGUF, ID:Q4_K_M.",
    shell_complete=complete_model,
)


def examples(*lines: str) -> str:
    """A command's epilog. The mark at its start keeps the lines unwrapped, so that they can be pasted."""
    return "\n  ".join(["\b\nExamples:", *lines])


def spelled(message: str) -> str:
    """The message with each option that it names spelled as a flag."""

    def as_flag(match: re.Match[str]) -> str:
        if match["name"] not in SPELLINGS:
            return match[0]
        return " ".join(filter(None, [SPELLINGS[match["name"]], match["value"]]))

    return NAMED_OPTION.sub(as_flag, message)


def _flag(rules: Option, declaration: type[Declared]) -> Callable[[Command], Command]:
    """Values stay text, as the declaration converts and checks them. The types here serve help and completion."""
    names = [name for name in (rules.short, rules.flag) if name]
    flag = partial(click.option, *names, rules.name, cls=Flag, declaration=declaration)
    if rules.kind is bool:
        return flag(is_flag=True, help=rules.help)
    if rules.metavar == "MODEL":
        flag = partial(flag, shell_complete=complete_model)
    kind: Any = click.Path(readable=False) if "FILE" in (rules.metavar or "") else str
    if rules.choices:
        kind = click.Choice(rules.choices)
    default = "" if rules.default in (None, ()) else f" Default: {rules.default}."
    return flag(type=kind, metavar=rules.metavar, multiple=True, help=rules.help + default)


def _value(rules: Option, typed: bool | Sequence[str]) -> Any:
    """None if the flag was not typed."""
    if not typed:
        return None
    if isinstance(typed, bool) or rules.repeatable:
        return typed
    if rules.metavar in GIVEN_ONCE and len(set(typed)) > 1:
        raise UsageError(f"{rules.flag} is given twice, and takes one {rules.metavar}. Drop one.")
    return typed[-1]
