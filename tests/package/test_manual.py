"""The help, the man pages and the docs agree with the command."""

import os
import re
import shlex
import shutil
import subprocess
from functools import reduce
from pathlib import Path

import pytest
import typer
from typer.core import TyperGroup

from jiuzhang_cli import __version__
from jiuzhang_cli.checkpoints.sources.source import ALIASES
from jiuzhang_cli.cli.main import COMMANDS, app, run
from jiuzhang_cli.cli.manual import pages, root, subcommand
from jiuzhang_cli.families.registry import PUBLISHED
from tests.helpers.imports import modules_after
from tests.helpers.processes import JZ, ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("samples/**/*.md")]


def parse(words):
    command, context = root(), None
    while True:
        inner = command.list_commands(None) if isinstance(command, TyperGroup) else []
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


def test_the_version(jz):
    assert jz("--version").text == f"jz {__version__}\n"


def test_a_typer_app_answers_without_pydantic_click_or_the_other_commands(llama):
    assert isinstance(app, typer.Typer)
    modules = modules_after("gen-text", "hi", "-m", llama, "-n", 2, "--quant", "none", "--stop", "zz", "--raw")
    assert {"typer", "jiuzhang_cli.cli.gen_text"} <= modules
    assert not modules & {"pydantic", "click", "rich", "jiuzhang_cli.cli.gen_image", "jiuzhang_cli.cli.trace"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gen-txt", "No such command 'gen-txt'. Did you mean 'gen-text'?"),
        ("--verison", "No such option '--verison'. Did you mean '--version'?"),
        ("models -z", "No such option '-z'."),
        ("gen-text --topk 3", "No such option '--topk'. (Did you mean one of: '--stop', '--top-k', '--top-p'?)"),
        ("gen-text a b", "Got unexpected extra argument (b)"),
        ("gen-text a --quant q9", "Invalid value for '--quant': 'q9' is not one of 'none', 'q8', 'q4'."),
        ("gen-text --top-p", "Option '--top-p' requires an argument."),
        ("trace diff a", "Missing argument 'B.jsonl'."),
    ],
)
def test_a_line_that_does_not_parse_gets_one_plain_message(jz, line, message):
    outcome = jz(*line.split())
    assert (outcome.code, outcome.stdout, outcome.stderr) == (2, b"", f"jz: {message}\n")


@pytest.fixture
def completions(monkeypatch, capsysbinary):
    """Ask for the last word's completions, as bash does."""

    def offered(*words):
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setenv("_JZ_COMPLETE", "complete_bash")
            patch.setenv("COMP_WORDS", " ".join(["jz", *words]))
            patch.setenv("COMP_CWORD", str(len(words)))
            run([])
        return capsysbinary.readouterr().out.decode().split()

    return offered


@pytest.mark.parametrize("words", [*([name] for name in COMMANDS), ["trace", "diff"]], ids=" ".join)
def test_help_man_page_and_completion_cover_every_option(jz, completions, words):
    command = reduce(subcommand, words, root())
    spellings = {name for option in command.params for name in option.opts if name.startswith("-")} | {"-h", "--help"}
    assert words[-1] in completions(*words[:-1], "")
    assert set(completions(*words, "-")) == spellings
    terms = re.findall(r"(?m)^│ (--\S+(?: +-\w\b)?)", jz(*words, "-h").text)
    man_terms = re.findall(r"\\fB(.*)\\fR", pages()[f"jz-{'-'.join(words)}.1"].replace("\\-", "-"))
    for listed in (terms, man_terms):
        assert set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", " ".join(listed))) >= spellings


def test_a_model_completes_as_an_alias_or_else_a_path(completions):
    """With nothing offered, the shell completes a path."""
    assert (
        completions("gen-text", "-m", "smol")
        == completions("pull", "smol")
        == ["smollm2", "smollm2-360m", "smollm2-1.7b"]
    )
    assert completions("gen-text", "-m", "./") == completions("trace", "--hardware", "") == []
    assert completions("serve", "--image-model", "sti") == ["sticker"]
    assert completions("gen-text", "--quant", "q") == ["q8", "q4"]
    assert completions("score", "--reference", "./") == []


def test_shared_options_are_listed_apart_and_no_summary_is_cut(jz, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    sections = dict(re.findall(r"(?m)^╭─ (.*?) ─.*\n((?:│.*\n)+)", jz("gen-text", "-h").text))
    places = {"Options": "--schema", "Sampling": "--top-k", "Batches": "--resume", "Weights and engine": "--quant"}
    assert list(sections) == list(places)
    assert all(f" {flag} " in sections[heading] for heading, flag in places.items())
    for words in ([], *([name] for name in COMMANDS)):
        assert "…" not in jz(*words, "-h").text


def in_shell(script, home, shell="bash"):
    """Run a script. Its last command keeps the shell alive, since `jz` looks for one among its parents."""
    environment = os.environ | {"HOME": str(home), "PATH": f"{Path(JZ).parent}:{os.environ['PATH']}"}
    return subprocess.run([shell, "-c", f"{script}; exit $?"], env=environment, capture_output=True, text=True)


def test_installed_completion_works_in_a_new_shell(tmp_path):
    assert in_shell("jz --install-completion && jz --install-completion", tmp_path).returncode == 0
    assert (tmp_path / ".bashrc").read_text().count("source") == 1
    script = "source ~/.bashrc; COMP_WORDS=(jz trace gen-t); COMP_CWORD=2; _jz_completion jz; echo $COMPREPLY"
    assert in_shell(script, tmp_path).stdout == "gen-text\n"


@pytest.mark.skipif(not shutil.which("zsh"), reason="it needs zsh")
def test_zsh_completes_at_the_first_tab(tmp_path):
    """Call the function that zsh binds to `jz`, with a stand-in for the one that would list the offers."""
    script = "jz --install-completion; source ~/.zshrc; _arguments() { echo $@ }; words=(jz gen-t); CURRENT=2"
    assert '"gen-text"' in in_shell(f"{script}; $_comps[jz]", tmp_path, "zsh").stdout


def test_help_whose_reader_has_gone_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        finished = subprocess.run([JZ, "gen-text", "-h"], stdout=pipe, stderr=subprocess.PIPE)
    assert (finished.returncode, finished.stderr) == (141, b"")


def test_completion_that_cannot_be_installed_is_bad_usage(tmp_path):
    (tmp_path / ".bash_completions").touch()
    finished = in_shell("jz --install-completion", tmp_path)
    assert finished.returncode == 2 and finished.stderr.startswith("jz: Cannot write")


def test_every_alias_is_listed(jz):
    aliases, _, _also_cached = jz("models").text.partition("\n\n")
    assert set(PUBLISHED) == set(ALIASES) == {line.split()[0] for line in aliases.splitlines()[1:]}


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
    source = "".join(file.read_text(encoding="utf-8") for file in ROOT.glob("jiuzhang_cli/families/*/*.py"))
    blocks = re.findall(r"(?s)```python\n(?!# families/)(.*?)```", (ROOT / "docs/adding-a-model.md").read_text())
    assert blocks and all(line.strip() in source for block in blocks for line in block.splitlines())


def test_the_architecture_pages_example_prints_what_it_says(capsys):
    (code,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text())
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"  # (.*)", code)
