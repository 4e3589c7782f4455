"""Man pages, generated from the commands themselves. Argument: the folder to write them to."""

import sys
from pathlib import Path
from typing import Any

from typer.main import get_command

from jiuzhang_cli import __version__
from jiuzhang_cli.cli import trace
from jiuzhang_cli.cli.main import COMMANDS, EXAMPLES, app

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
    "130, 143": "Interrupted; terminated.",
    "141": "The reader closed the pipe.",
}
ENVIRONMENT = {
    "JZ_TEXT_MODEL, JZ_IMAGE_MODEL": "The models used without -m. Otherwise smollm2 and sticker.",
    "JZ_DEVICE": "The device used without --device. Otherwise auto.",
    "JZ_CACHE": "Where compiled kernels are kept. Otherwise the user's cache folder.",
    "JZ_DEBUG": "If 1, an error shows its traceback.",
    "HF_HOME, HF_TOKEN, HF_HUB_OFFLINE": "The Hugging Face cache, credentials and offline switch.",
    "NO_COLOR": "Turns colour off.",
}


def roff(text: str) -> str:
    escaped = text.replace("\\", r"\e").replace("-", r"\-")
    return r"\&" + "".join(letter if letter.isascii() else rf"\[u{ord(letter):04X}]" for letter in escaped)


def terms(title: str, entries: dict[str, str]) -> list[str]:
    return [f".SH {title}", *(f".TP\n\\fB{roff(term)}\\fR\n{roff(text)}" for term, text in entries.items())]


def page(name: str, command: Any, body: list[str], examples: list[str]) -> str:
    context = command.context_class(command, info_name=name)
    lines = [f'.TH {name.upper().replace(" ", "-")} 1 "" "jz {__version__}" "Jiuzhang"']
    lines += [".SH NAME", rf"{name.replace(' ', '-')} \- {command.help}"]
    lines += [".SH SYNOPSIS", roff(" ".join([name, *command.collect_usage_pieces(context)])), *body]
    lines += terms("OPTIONS", dict(option.get_help_record(context) for option in command.params))
    lines += [".SH EXAMPLES", ".nf", *map(roff, examples), ".fi"]
    return "\n".join([*lines, *terms("EXIT STATUS", EXIT_STATUS), *terms("ENVIRONMENT", ENVIRONMENT)]) + "\n"


def pages() -> dict[str, str]:
    root: Any = get_command(app)
    commands = terms("COMMANDS", {f"jz-{name}(1)": command.help for name, command in root.commands.items()})
    written = {"jz.1": page("jz", root, commands, list(EXAMPLES))}
    for name, (_, examples) in COMMANDS.items():
        written[f"jz-{name}.1"] = page(f"jz {name}", root.commands[name], [], list(examples))
    diff = root.commands["trace"].commands["diff"]
    written["jz-trace.1"] = page("jz trace", root.commands["trace"], terms("COMMANDS", TRACED), list(trace.EXAMPLES))
    return written | {"jz-trace-diff.1": page("jz trace diff", diff, [], list(trace.DIFF_EXAMPLES))}


if __name__ == "__main__":
    for file, text in pages().items():
        Path(sys.argv[1], file).write_text(text, encoding="utf-8")
