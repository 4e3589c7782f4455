"""The help, the man pages and the docs agree with the command."""

import os
import re
import shlex
import subprocess
from functools import reduce

import click
import pytest
from click.shell_completion import ShellComplete

from jiuzhang_cli import __version__
from jiuzhang_cli.checkpoints.catalogue import CATALOGUE
from jiuzhang_cli.checkpoints.sources.source import ALIASES
from jiuzhang_cli.cli.main import COMMANDS, app
from jiuzhang_cli.cli.manual import pages, subcommand
from tests.helpers.processes import JZ, ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("samples/**/*.md")]


def parse(words):
    command, context = app, None
    while True:
        inner = command.list_commands(None) if isinstance(command, click.Group) else []
        cut = next((index for index, word in enumerate(words) if word in inner), len(words))
        context = command.make_context("jz", words[:cut], parent=context)
        if cut == len(words):
            return
        command, words = command.get_command(None, words[cut]), words[cut + 1 :]


def test_the_man_pages_are_current():
    assert {file.name: file.read_text(encoding="utf-8") for file in ROOT.glob("man/*")} == pages(), "run `make man`"


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS), ["trace", "diff"]], ids=" ".join)
def test_each_help_has_examples_that_can_be_pasted(jz, command):
    examples = jz(*command, "-h").text.partition("Examples:\n")[2].strip().splitlines()
    assert examples and all(line.strip().startswith("jz ") for line in examples)
    for line in examples:
        parse(shlex.split(line.partition(" < ")[0])[1:])


def test_the_version_and_completion(jz):
    assert jz("--version").text == f"jz {__version__}\n"
    asked = {"_JZ_COMPLETE": "bash_complete", "COMP_WORDS": "jz trace gen-text --resu", "COMP_CWORD": "3"}
    assert subprocess.check_output([JZ], env=os.environ | asked) == b"plain,--resume\n"


def completions(*words):
    """What a shell is offered for the last word."""
    offers = ShellComplete(app, {}, "jz", "_JZ_COMPLETE").get_completions(list(words[:-1]), words[-1])
    return [offer.value if offer.type == "plain" else offer.type for offer in offers]


@pytest.mark.parametrize("words", [*([name] for name in COMMANDS), ["trace", "diff"]], ids=" ".join)
def test_help_man_page_and_completion_cover_every_option(jz, words):
    command = reduce(subcommand, words, app)
    spellings = {name for option in command.params for name in option.opts if name.startswith("-")} | {"-h", "--help"}
    assert words[-1] in completions(*words[:-1], "")
    assert set(completions(*words, "-")) == spellings
    terms = re.findall(r"(?m)^  (-.*?)(?:  |$)", jz(*words, "-h").text)
    man_terms = re.findall(r"\\fB(.*)\\fR", pages()[f"jz-{'-'.join(words)}.1"].replace("\\-", "-"))
    for listed in (terms, man_terms):
        assert set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", " ".join(listed))) >= spellings


def test_a_model_completes_as_an_alias_or_else_a_path():
    assert completions("gen-text", "-m", "smol") == completions("pull", "smol") == ["smollm2", "smollm2-360m"]
    assert completions("gen-text", "-m", "./") == completions("trace", "--hardware", "") == ["file"]
    assert completions("serve", "--image-model", "sti") == ["sticker"]
    assert completions("score", "--reference", "./") == ["file"]


def test_shared_options_are_listed_apart_and_no_summary_is_cut(jz, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    sections = dict(re.findall(r"(?m)^(\w[\w ]*):\n((?: .*\n)+)", jz("gen-text", "-h").text))
    places = {"Options": "--schema", "Sampling": "--top-k", "Batches": "--resume", "Weights and engine": "--quant"}
    assert list(sections) == list(places)
    assert all(f"  {flag} " in sections[heading] for heading, flag in places.items())
    assert "..." not in jz("-h").text.partition("Commands:")[2]


def test_installed_completion_works_in_a_new_shell(jz, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SHELL", "/bin/bash")
    assert jz("--install-completion").code == jz("--install-completion").code == 0
    assert (tmp_path / ".bashrc").read_text().count("source") == 1
    script = f"source ~/.bashrc; COMP_WORDS=(jz gen-t); COMP_CWORD=1; _jz_completion {JZ}; echo $COMPREPLY"
    assert subprocess.check_output(["bash", "-c", script]) == b"gen-text\n"


def test_every_alias_is_listed(jz):
    assert set(CATALOGUE) == set(ALIASES) == {line.split()[0] for line in jz("models").text.splitlines()[1:]}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_commands_parse_and_its_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for line in re.findall(r"(?m)^(?:\$ )?jz (.*?)(?: [<>|] .*)?$", re.sub(r"\$\(.*?\)", "1", text)):
        parse(shlex.split(line, comments=True))
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8").lower()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], (file, anchor)


def test_the_worked_example_quotes_the_source():
    source = "".join((ROOT / "jiuzhang_cli/models" / file).read_text() for file in ("gpt2.py", "registry.py"))
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/adding-a-model.md").read_text())
    assert blocks and all(line.strip() in source for block in blocks for line in block.splitlines())


def test_the_architecture_pages_example_prints_what_it_says(capsys):
    (code,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text())
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"  # (.*)", code)
