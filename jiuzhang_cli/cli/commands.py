"""The classes of every Typer command and group in `jz`.

They override methods that Typer does not document, so pyproject.toml bounds its version.
"""

import inspect
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any, ClassVar

import typer
from typer.core import TyperCommand, TyperGroup

from jiuzhang_cli.errors import UsageError


class _Shared:
    """What a command and a group both change."""

    help: str | None
    epilog: str | None

    def get_params(self, ctx: Any) -> list[Any]:
        """Make each parameter pass its value on as typed.

        A declaration converts and checks its own values. Typer would import pydantic to do so, which takes longer than
        a short answer, and it has no public way to be told not to.
        """
        parameters: list[Any] = super().get_params(ctx)  # type: ignore[misc]
        for parameter in parameters:
            parameter.process_value = partial(_unconverted, parameter)
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""  # help would show <bool>, as if the flag took a value
        return parameters

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Drop the braces that Typer puts around a required argument, since they usually mark a choice."""
        return [piece.strip("{}") for piece in super().collect_usage_pieces(ctx)]  # type: ignore[misc]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        """Print Typer's panels, and then the examples. Rich would wrap an example, so that it could not be pasted."""
        description, examples = self.help, self.epilog
        self.help, self.epilog = as_markup("\n\n".join(paragraphs(description))), None
        try:
            super().format_help(ctx, formatter)  # type: ignore[misc]
        finally:
            self.help, self.epilog = description, examples
        formatter.write(f"\n{examples}")


class Command(_Shared, TyperCommand):
    allow_extra_args = True  # so that they are refused below, in our own words

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        extra = super().parse_args(ctx, args)
        if extra and not ctx.resilient_parsing:
            raise UsageError(f"Got unexpected extra argument{'s' if len(extra) > 1 else ''} ({' '.join(extra)})")
        return extra


class Group(_Shared, TyperGroup):
    """A group that imports a command only when it is named. Each is the `app` of its own module."""

    modules: ClassVar[Sequence[str]] = ()

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        not_yet_imported: dict[str, Any] = dict.fromkeys(self.modules)
        self.commands = {**not_yet_imported, **self.commands}
        self.subcommand_metavar = "[COMMAND] [ARGS]..."

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name in self.modules and self.commands[cmd_name] is None:
            module = import_module(f"{__package__}.{cmd_name.replace('-', '_')}")
            self.commands[cmd_name] = typer.main.get_command(module.app)
        return self.commands.get(cmd_name)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except EOFError as error:  # Typer would take it for the user's Ctrl-D, and say nothing
            raise RuntimeError(f"some input ended early ({error})") from error
        except typer.TyperException as error:
            flag = _unknown_flag(error)
            is_own = any(flag in parameter.opts for parameter in self.params)
            if not (is_own and ctx.invoked_subcommand in self.modules):
                raise
            place = f"belongs to `{ctx.command_path}`, so it goes before {ctx.invoked_subcommand}"
            raise UsageError(f"{flag} {place}.") from error


def parse_failure(error: typer.TyperException) -> UsageError:
    """Turn Typer's refusal of a command line into ours."""
    flag = _unknown_flag(error)
    if flag is None:
        return UsageError(error.format_message())
    near = [repr(name) for name in sorted(vars(error)["possibilities"] or ())]
    if len(near) > 1:
        return UsageError(f"No such option {flag!r}. (Did you mean one of: {', '.join(near)}?)")
    return UsageError(f"No such option {flag!r}." + (f" Did you mean {near[0]}?" if near else ""))


def _unknown_flag(error: typer.TyperException) -> str | None:
    """Name the flag that was not found, if that is the error. Typer does not export its class."""
    return vars(error)["option_name"] if type(error).__name__ == "NoSuchOption" else None


def _unconverted(parameter: Any, context: typer.Context, value: Any) -> Any:
    """Check only that the value is there, and is one of any choices."""
    choices = parameter.type_descriptor.choices
    if value is None and parameter.required:
        raise UsageError(f"Missing argument '{parameter.metavar}'.")
    if value is not None and choices:
        for typed in value if parameter.multiple else [value]:
            if typed not in choices:
                raise typer.BadParameter(f"{typed!r} is not one of {', '.join(map(repr, choices))}.")
    return parameter.callback(context, parameter, value) if parameter.callback else value


def examples(*lines: str) -> str:
    """Make a command's epilog."""
    return "\n  ".join(["Examples:", *lines])


def paragraphs(description: str | None) -> list[str]:
    """Split a command's description into paragraphs of one line each. The first is its summary."""
    return [" ".join(paragraph.split()) for paragraph in inspect.cleandoc(description or "").split("\n\n")]


def as_markup(text: str) -> str:
    """Escape the brackets that Rich would read as a style."""
    return text.replace("[", r"\[")
