"""The `jz` command: its subcommands, and the one place where failures become messages and exit codes."""

import os
import re
import signal
import sys
from typing import Annotated, NoReturn

import typer
from typer._completion_shared import _completion_scripts

from jiuzhang_cli import __version__
from jiuzhang_cli.cli.commands import Group, examples, parse_failure
from jiuzhang_cli.cli.console import tell, write
from jiuzhang_cli.cli.leaving import run_and_leave
from jiuzhang_cli.errors import THREAD_ADVICE, JzError, ReaderGone, RunError, UsageError

COMMANDS = (
    "gen-text",
    "gen-image",
    "chat",
    "serve",
    "embed",
    "rank",
    "score",
    "mask",
    "trace",
    "lens",
    "patch",
    "bench",
    "models",
    "pull",
)
# How Torch, C++ and the system each say it.
OUT_OF_MEMORY = "can't allocate memory|out of memory|std::bad_alloc|Cannot allocate memory"
EXAMPLES = examples(
    'jz gen-text "Why do ponds freeze from the top?"',
    'jz gen-image "a red apple" -o out.png',
    "jz chat",
    "jz serve",
    'jz embed "a frozen pond" "ice on a lake"',
    'jz rank "Why do ponds freeze?" README.md --top 3',
    "jz score README.md",
    "jz mask --segments text,img0,img1,target",
    'jz trace gen-text "Why do ponds freeze from the top?" -n 3',
    'jz lens --raw "The capital of France is"',
    'jz patch --raw "Rome is in" --from "Paris is in" --answer " France"',
    "jz bench",
    "jz models",
    "jz pull smollm2",
)
# zsh loads Typer's script at the first Tab. That script only defines a function, so the Tab would do nothing.
_completion_scripts["zsh"] += "[[ $funcstack[1] != _jz ]] || _jz_completion\n"


class Jz(Group):
    modules = COMMANDS

    def parse_args(self, ctx: typer.Context, args: list[str]) -> list[str]:  # type: ignore[override]
        """Report a failure of Typer's two completion flags, which act while they are parsed, as bad usage."""
        try:
            return super().parse_args(ctx, args)
        except typer.Exit as error:
            if error.exit_code:
                raise UsageError("Completion works in bash, zsh and fish. Run this in the one that you use.") from error
            raise
        except OSError as error:
            if error.filename:
                raise UsageError(f"Cannot write {error.filename}: {error.strerror}.") from error
            raise


app = typer.Typer(name="jz", cls=Jz, epilog=EXAMPLES, context_settings={"help_option_names": ["-h", "--help"]})


@app.callback(invoke_without_command=True)
def command(
    ctx: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Run text and image models, and see inside them, with the Jiuzhang engine."""
    if version:
        write(f"jz {__version__}\n")
        raise typer.Exit
    if ctx.invoked_subcommand is None:
        raise UsageError(f"Name a command: {', '.join(COMMANDS)}. `jz --help` describes them.")


def run(arguments: list[str]) -> int:
    """Run a command line, and return its exit code."""
    try:
        return int(typer.main.get_command(app)(arguments, prog_name="jz", standalone_mode=False) or 0)
    except ReaderGone:
        return 141
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except SystemExit as leaving:
        if isinstance(leaving.__context__, BrokenPipeError):  # Typer and Rich exit with 1 if help's reader has gone
            return 141
        raise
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
        return parse_failure(error)
    if "can't start new thread" in str(error):
        return RunError(f"A thread could not start. {THREAD_ADVICE}")
    if isinstance(error, MemoryError) or re.search(OUT_OF_MEMORY, str(error)):
        return RunError("Out of memory. Ask for less, or choose a smaller model.")
    return RunError(f"Unexpected {type(error).__name__}: {error}\nJZ_DEBUG=1 shows where.")


def exit_at_once(error: JzError) -> NoReturn:
    """Report a failure that no Python code can unwind from, and end the process."""
    tell(f"jz: {error}")
    os._exit(error.exit_code)


def exit_on_signal(number: int, frame: object) -> NoReturn:
    """Raise the signal as an exception, so that it unwinds through the code that removes partial files."""
    sys.exit(128 + number)


def main() -> NoReturn:
    from jiuzhang_cli.checkpoints.changes import on_truncated_weights

    signal.signal(signal.SIGTERM, exit_on_signal)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup it stays ignored
        signal.signal(signal.SIGHUP, exit_on_signal)
    on_truncated_weights(exit_at_once)
    # NumPy's matrix threads would spin for a while after its import, on the cores that our own need.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    run_and_leave(lambda: run(sys.argv[1:]))
