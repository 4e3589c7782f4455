"""The `jz` command: its subcommands, and the one place where failures become messages and exit codes."""

import gc
import os
import re
import signal
import sys
from collections.abc import Callable
from typing import Annotated, NoReturn

import typer

from jiuzhang_cli import __version__
from jiuzhang_cli.cli import bench, gen_image, gen_text, mask, models, pull, trace
from jiuzhang_cli.cli.console import ReaderGone, tell, write
from jiuzhang_cli.errors import JzError, RunError, UsageError

COMMANDS: dict[str, tuple[Callable[..., None], tuple[str, ...]]] = {
    "gen-text": (gen_text.gen_text, gen_text.EXAMPLES),
    "gen-image": (gen_image.gen_image, gen_image.EXAMPLES),
    "mask": (mask.mask, mask.EXAMPLES),
    "bench": (bench.bench, bench.EXAMPLES),
    "models": (models.models, models.EXAMPLES),
    "pull": (pull.pull, pull.EXAMPLES),
}

TRACE_COMMANDS = {name: COMMANDS[name] for name in ("gen-text", "gen-image")} | {
    "diff": (trace.diff, trace.DIFF_EXAMPLES)
}


def epilog(examples: tuple[str, ...]) -> str:
    return "\n  ".join(["\b\nExamples:", *examples])  # the mark keeps lines unwrapped, so that they can be pasted


EXAMPLES = tuple(examples[0] for _, examples in COMMANDS.values())
app = typer.Typer(
    name="jz",
    epilog=epilog(EXAMPLES),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
trace_app = typer.Typer(callback=trace.trace, invoke_without_command=True, epilog=epilog(trace.EXAMPLES))
app.add_typer(trace_app, name="trace")
for _group, _commands in ((app, COMMANDS), (trace_app, TRACE_COMMANDS)):
    for _name, (_command, _examples) in _commands.items():
        _group.command(_name, epilog=epilog(_examples))(_command)


@app.callback(invoke_without_command=True)
def jz(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Jiuzhang, a glass-box inference engine for text and image models."""
    if version:
        write(f"jz {__version__}\n")
        raise typer.Exit
    if context.invoked_subcommand is None:
        raise UsageError(f"Name a command: {', '.join(COMMANDS)} or trace. `jz --help` describes them.")


def run(arguments: list[str]) -> int:
    try:
        return int(app(arguments, prog_name="jz", standalone_mode=False) or 0)
    except ReaderGone:
        return 141
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if os.environ.get("JZ_DEBUG") == "1":
            raise
        failure = explained(error)
        tell(f"jz: {failure}")
        return failure.exit_code


def explained(error: Exception) -> JzError:
    if isinstance(error, JzError):
        return error
    if isinstance(error, typer.TyperException):
        return UsageError(error.format_message())
    if isinstance(error, MemoryError) or re.search("can't allocate memory|out of memory", str(error)):
        return RunError("Out of memory. Ask for less, or choose a smaller model.")
    return RunError(f"Unexpected {type(error).__name__}: {error}\nJZ_DEBUG=1 shows where.")


def main() -> NoReturn:
    # As an exception, a termination unwinds through the code that removes partial files.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    # Importing Torch makes a million lasting objects, and sweeping them on the way in and out would cost half a second.
    gc.set_threshold(200_000)
    code = run(sys.argv[1:])
    gc.freeze()
    sys.exit(code)
