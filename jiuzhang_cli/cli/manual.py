"""Man pages, generated from the commands themselves. Argument: the folder to write them to."""

import sys
from pathlib import Path
from typing import Any

import typer
from rich.text import Text
from typer.core import TyperGroup, TyperOption

from jiuzhang_cli import __version__
from jiuzhang_cli.cli.commands import Command, Group, paragraphs
from jiuzhang_cli.cli.main import COMMANDS, app

TRACED = {
    "gen-text, gen-image": "Trace this command, with its own arguments. With neither, the bundled model is traced.",
    "diff": "See jz-trace-diff(1).",
}
EXIT_STATUS = {
    "0": "Done.",
    "1": "A check failed, or some rows of a batch did.",
    "2": "Bad usage or input.",
    "3": "The model is missing, damaged, unsupported or of the wrong kind.",
    "4": "The run failed: not enough memory, NaN or infinity, or a failed write.",
    "129, 130, 143": "The terminal closed; interrupted; terminated.",
    "141": "The reader closed the pipe.",
}
ENVIRONMENT = {
    "JZ_TEXT_MODEL, JZ_IMAGE_MODEL": "The models used without -m. Otherwise smollm2 and sticker.",
    "JZ_DEVICE": "The device used without --device. Otherwise auto.",
    "JZ_API_KEY": "The key that jz serve asks for without --api-key.",
    "JZ_CACHE": "Where kernels, packed tokenizers and GPU self-checks are kept. Otherwise the user's cache folder.",
    "JZ_DEBUG": "If 1, an error shows its traceback.",
    "HF_HOME, HF_TOKEN, HF_HUB_OFFLINE": "The Hugging Face cache, credentials and offline switch.",
    "NO_COLOR": "Turns colour off.",
}


def roff(text: str) -> str:
    escaped = text.replace("\\", r"\e").replace("-", r"\-")
    return r"\&" + "".join(letter if letter.isascii() else rf"\[u{ord(letter):04X}]" for letter in escaped)


def section(title: str, entries: dict[str, str]) -> list[str]:
    """Write a list of terms, each with its meaning."""
    return [f".SH {title}", *(f".TP\n\\fB{roff(term)}\\fR\n{roff(text)}" for term, text in entries.items())]


def options_by_panel(command: Command | Group, context: typer.Context) -> dict[str, dict[str, str]]:
    """Group each option's spelling and help as the command's help does."""
    panels: dict[str, dict[str, str]] = {"Options": {}}
    for option in command.get_params(context):
        if isinstance(option, TyperOption):
            spelling = f"{', '.join(sorted(option.opts, key=len))} {option.metavar or ''}".strip()
            text = Text.from_markup(option.help or "").plain
            panels.setdefault(option.rich_help_panel or "Options", {})[spelling] = text
    return panels


def example_lines(command: Command | Group) -> list[str]:
    return [line.strip() for line in (command.epilog or "").splitlines() if line.startswith(" ")]


def page(name: str, command: Command | Group, subcommands: dict[str, str] | None = None) -> str:
    context = typer.Context(command, info_name=name, **root().context_settings)
    summary, *details = paragraphs(command.help)
    title = name.replace(" ", "-")
    lines = [f'.TH {title.upper()} 1 "" "jz {__version__}" "Jiuzhang"']
    lines += [".SH NAME", rf"{title} \- {summary}"]
    lines += [".SH SYNOPSIS", roff(" ".join([name, *command.collect_usage_pieces(context)]))]
    if details:
        lines += [".SH DESCRIPTION", *map(roff, details)]
    if subcommands:
        lines += section("COMMANDS", subcommands)
    for heading, entries in options_by_panel(command, context).items():
        lines += section(heading.upper(), entries)
    lines += [".SH EXAMPLES", ".nf", *map(roff, example_lines(command)), ".fi"]
    lines += section("EXIT STATUS", EXIT_STATUS)
    lines += section("ENVIRONMENT", ENVIRONMENT)
    return "\n".join(lines) + "\n"


def root() -> Any:
    return typer.main.get_command(app)


def subcommand(group: TyperGroup, name: str) -> Any:
    return group.get_command(typer.Context(group), name)


def pages() -> dict[str, str]:
    """Write every man page, by its file's name."""
    commands = {name: subcommand(root(), name) for name in COMMANDS}
    summaries = {f"jz-{name}(1)": paragraphs(command.help)[0] for name, command in commands.items()}
    written = {"jz.1": page("jz", root(), summaries)}
    for name, command in commands.items():
        written[f"jz-{name}.1"] = page(f"jz {name}", command, TRACED if name == "trace" else None)
    written["jz-trace-diff.1"] = page("jz trace diff", subcommand(commands["trace"], "diff"))
    return written


if __name__ == "__main__":
    for file, text in pages().items():
        Path(sys.argv[1], file).write_text(text, encoding="utf-8")
