"""The `jz` command: its subcommands, and the one place where failures become messages and exit codes."""

import os
import re
import signal
import sys
from typing import NoReturn

import click

from jiuzhang_cli import __version__
from jiuzhang_cli.cli.console import tell, write
from jiuzhang_cli.cli.flags import Subcommands, examples
from jiuzhang_cli.cli.leaving import run_and_leave
from jiuzhang_cli.errors import JzError, ReaderGone, RunError, UsageError

COMMANDS = ("gen-text", "gen-image", "chat", "serve", "score", "mask", "trace", "bench", "models", "pull")
EXAMPLES = examples(
    'jz gen-text "Why do ponds freeze from the top?"',
    'jz gen-image "a red apple" -o out.png',
    "jz chat",
    "jz serve",
    "jz score README.md",
    "jz mask --segments text,img0,img1,target",
    'jz trace gen-text "Why do ponds freeze from the top?" -n 3',
    "jz bench",
    "jz models",
    "jz pull smollm2",
)


@click.group(
    "jz",
    cls=Subcommands,
    modules=COMMANDS,
    invoke_without_command=True,
    epilog=EXAMPLES,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.option("--version", is_flag=True, help="Print the version.")
@click.option("--install-completion", is_flag=True, help="Set up completion in your shell.")
@click.option("--show-completion", is_flag=True, help="Print the script that does so.")
@click.pass_context
def app(context: click.Context, version: bool, install_completion: bool, show_completion: bool) -> None:
    """Jiuzhang, a glass-box inference engine for text and image models."""
    if version:
        write(f"jz {__version__}\n")
        context.exit()
    if install_completion or show_completion:
        from jiuzhang_cli.cli import completion

        if install_completion:
            write(f"Wrote {completion.install(app)}. Completion works in new terminals.\n")
        else:
            write(completion.script(app))
        context.exit()
    if context.invoked_subcommand is None:
        raise UsageError(f"Name a command: {', '.join(COMMANDS)}. `jz --help` describes them.")


def run(arguments: list[str]) -> int:
    """Gives the exit code."""
    try:
        return int(app.main(arguments, prog_name="jz", standalone_mode=False) or 0)
    except ReaderGone:
        return 141
    except (KeyboardInterrupt, click.Abort):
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
    if isinstance(error, click.ClickException):
        return UsageError(error.format_message())
    if isinstance(error, MemoryError) or re.search("can't allocate memory|out of memory", str(error)):
        return RunError("Out of memory. Ask for less, or choose a smaller model.")
    return RunError(f"Unexpected {type(error).__name__}: {error}\nJZ_DEBUG=1 shows where.")


def exit_at_once(error: JzError) -> NoReturn:
    """For a failure that no Python code can unwind from."""
    tell(f"jz: {error}")
    os._exit(error.exit_code)


def exit_on_signal(number: int, frame: object) -> NoReturn:
    """As an exception, the signal unwinds through the code that removes partial files."""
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
