"""jz chat"""

import io
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from jiuzhang_cli.cli import generating
from jiuzhang_cli.cli.chat_files import ChatFile
from jiuzhang_cli.cli.commands import Command, examples
from jiuzhang_cli.cli.console import Console, tell, write
from jiuzhang_cli.cli.flags import ModelFlag, Reporting, flags
from jiuzhang_cli.cli.gen_text import refuse_idle_effort
from jiuzhang_cli.declared import options_of
from jiuzhang_cli.errors import JzError, UsageError
from jiuzhang_cli.files import expanded
from jiuzhang_cli.runtime.options import Options
from jiuzhang_cli.text.request import TextRequest
from jiuzhang_cli.text.sampling import Sampling
from jiuzhang_cli.text_input import BYTE_ORDER_MARK, STDIN, checked_text

if TYPE_CHECKING:
    from jiuzhang_cli.text.conversation import Conversation

EXAMPLES = examples("jz chat", 'jz chat --system "Answer in one sentence."', "jz chat --messages chat.json")
OPTIONS = [
    *options_of(Sampling),
    "max_tokens",
    "system",
    "messages",
    "template_arg",
    "reasoning_effort",
    "hide_reasoning",
    "seed",
    "no_lookahead",
]
HELP = """\
/save FILE   Write the conversation, as a file for --messages
/save! FILE  The same, even if FILE holds another conversation
/load FILE   Go on from a saved conversation
/undo        Forget the last question and its answer
/clear       Start again, with the same system message
/exit        Leave, as Ctrl-D does
Ctrl-C stops an answer. A line that ends in \\ goes on. // sends a first /."""


app = typer.Typer(add_completion=False)


@app.command("chat", cls=Command, epilog=EXAMPLES)
@flags("keywords", TextRequest, only=OPTIONS, as_keywords=True)
@flags("own", Reporting, only=["quiet"])
@flags("options", Options, without=["config"])
def command(*, model: ModelFlag = None, keywords: dict[str, Any], own: Reporting, options: Options) -> None:
    """Talk with a language model. /help lists what else you can type.

    If stdin is not a terminal, each of its lines is a turn.
    """
    if Path(keywords.get("messages", "")) == STDIN:
        raise UsageError("`messages` must name a file, since the turns come from stdin.")
    file = ChatFile(keywords)
    console = Console(own.quiet)
    generating.note_random_weights(options, console)

    from jiuzhang_cli.model import Model
    from jiuzhang_cli.text.conversation import Conversation

    loaded = Model(generating.chosen_model(model, "text"), options, console.note)
    is_terminal = sys.stdin.isatty()
    chat = Chat(Conversation(loaded.text, loaded.name, file.request), file, keywords, console, is_terminal)
    refuse_idle_effort(keywords, chat.conversation.thinks)
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # so that a line in another encoding fails by itself
    if is_terminal:
        import readline  # importing it gives `input` line editing and history

        readline.parse_and_bind("set enable-bracketed-paste on")  # so that a paste of several lines is one turn
        console.note(f"Talking with {loaded.name}. /help lists the commands, and Ctrl-D leaves.")
    while True:
        line = next_turn(is_terminal)
        if line is None or line.strip() in ("/exit", "/quit"):
            return
        try:
            with loaded.unchanged_weights():
                chat.take_turn(checked_text(line, "That line"))
        except JzError as error:
            if not is_terminal:  # nobody is there to try again
                raise
            tell(f"jz: {error}")
        except KeyboardInterrupt:
            if not is_terminal:
                raise


def next_turn(is_terminal: bool) -> str | None:
    """Read the user's next turn, or give None at the input's end. On a terminal, Ctrl-C drops what was typed."""
    lines: list[str] = []
    while True:
        try:
            line = typed_line("... " if lines else ">>> ") if is_terminal else input().removeprefix(BYTE_ORDER_MARK)
        except EOFError:
            return "\n".join(lines) or None
        except KeyboardInterrupt:
            if not is_terminal:
                raise
            lines.clear()
            continue
        line = line.removesuffix("\r")
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            return "\n".join(lines)


def typed_line(prompt: str) -> str:
    """Read a line from the terminal. `input` prompts on stdout, which is right only if that is the terminal too."""
    if not sys.stdout.isatty():
        print(prompt, end="", file=sys.stderr, flush=True)
    try:
        return input(prompt if sys.stdout.isatty() else "")
    except (EOFError, KeyboardInterrupt):
        tell("")
        raise


@dataclass
class Chat:
    conversation: "Conversation"
    file: ChatFile
    keywords: dict[str, Any]  # the options of the command line
    console: Console
    is_terminal: bool

    def take_turn(self, line: str) -> None:
        """Run a line that is a /command, or else send it to the model and print the answer."""
        if line.startswith("/") and not line.startswith("//"):
            name, _, argument = line.strip().partition(" ")
            self._run_command(name, argument.strip())
        elif line.strip():
            try:
                self.conversation.ask(line.removeprefix("/"), write)
            finally:
                write("\n\n" if self.is_terminal else "\n")
            if self.conversation.was_cut:
                self.console.note("The answer was cut short. `max_tokens` sets its length.")

    def _run_command(self, name: str, argument: str) -> None:
        path = expanded(argument.strip("'\""))
        match name, bool(argument):
            case "/help", False:
                tell(HELP)
            case "/undo", False:
                self.conversation.undo()
            case "/clear", False:
                self.conversation.clear()
                self.file.forget_files()
            case "/save" | "/save!", True:
                self.file.save(self.conversation.messages, path, overwrite=name == "/save!")
                self.console.note(f"Saved {len(self.conversation.messages)} messages.")
            case "/load", True:
                file = ChatFile.load(path, self.keywords)
                self.conversation.start_from(file.request)
                self.file = file
                self.console.note(f"Loaded {len(self.conversation.messages)} messages.")
            case _:
                raise UsageError(f"{name[:40]} is not a command, or not used so. /help lists them.")
