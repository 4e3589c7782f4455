"""jz score"""

import os
import sys
from dataclasses import dataclass, replace
from math import exp, inf
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jiuzhang_cli.cli import generating
from jiuzhang_cli.cli.commands import Command, examples
from jiuzhang_cli.cli.console import CONTROL_CHARACTERS, Console, as_json, tell, write, write_coloured
from jiuzhang_cli.cli.flags import ModelFlag, Reporting, flags
from jiuzhang_cli.declared import option
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.runtime.options import Options
from jiuzhang_cli.text.scoring import ScoreOptions
from jiuzhang_cli.text_input import read_text

if TYPE_CHECKING:
    from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer
    from jiuzhang_cli.model import Model
    from jiuzhang_cli.text.scoring import ScoreResult

EXAMPLES = examples(
    "jz score README.md",
    "jz score README.md --max-perplexity 80",
    "jz score README.md --quant q8 --reference smollm2 --max-kl 0.01",
)
# A token takes the style of the first of these chances that it is under.
STYLES = {0.0001: "bold white on red", 0.001: "red", 0.05: "yellow", 0.5: "", inf: "dim"}


@dataclass(frozen=True, kw_only=True)
class ScoreFlags(Reporting):
    reference: str | None = option("Also compare with this model: unquantised, unedited and with no LoRA.", "MODEL")
    max_perplexity: float | None = option("Exit with 1 above this.", "X", least=1)
    max_kl: float | None = option("Exit with 1 above this.", "X", least=0)
    colour: bool = option("On a terminal, show the text coloured by surprise.", default=False)

    def check(self) -> None:
        self.refuse_without("reference", "max_kl")
        self.refuse_together("colour", "json")
        if self.colour and (os.environ.get("NO_COLOR") or not sys.stdout.isatty()):
            raise UsageError("`colour` needs a terminal, and no NO_COLOR. `json` has each token's log-probability.")


app = typer.Typer(add_completion=False)


@app.command("score", cls=Command, epilog=EXAMPLES)
@flags("own", ScoreFlags)
@flags("request", ScoreOptions)
@flags("options", Options, without=["config", "draft", "chat_template"])
def command(
    *,
    file: Annotated[str, typer.Argument(metavar="FILE", hidden=True)] = "-",
    model: ModelFlag = None,
    own: ScoreFlags,
    request: ScoreOptions,
    options: Options,
) -> None:
    """Measure how well a language model predicts a text.

    With no FILE, or -, the text is read from stdin.
    """
    console = Console(own.quiet)
    text = read_text(Path(file))
    generating.note_random_weights(options, console)

    from jiuzhang_cli.text.scoring import Scoring

    loaded, reference = open_with_exact(generating.chosen_model(model, "text"), own.reference, options, console)
    scoring = Scoring(loaded.text, text, request, reference.text if reference else None)
    progress = console.progress("Scoring", scoring.tokens)
    with loaded.unchanged_weights(), (reference or loaded).unchanged_weights(), progress as advance:
        result = scoring.run(loaded.name, advance)
    if own.colour:
        write_coloured(coloured_text(result, loaded.text.tokenizer))
    write(as_json(result.as_json()) if own.json else summary(result))
    if failures := broken_thresholds(result, own):
        tell(f"jz: {' '.join(failures)}")
        raise typer.Exit(1)


def open_with_exact(
    name: str, exact_name: str | None, options: Options, console: Console
) -> tuple["Model", "Model | None"]:
    """Open a model, and within the same budget any other that it is compared with: unquantised, and with no LoRA."""
    from jiuzhang_cli.model import Model

    exact = None
    if exact_name is not None:
        plain = replace(options, quant="none", dtype="float32", revision=None, variant=None, lora=())
        exact = Model(exact_name, plain, console.note)
    return Model(name, options, console.note, beside=exact), exact


def summary(result: "ScoreResult") -> str:
    rows = {"Tokens": f"{result.tokens:,}", "Perplexity": f"{result.perplexity:.4f}"}
    if result.kl is not None:
        rows["Reference's perplexity"] = f"{result.reference_perplexity:.4f}"
        rows["KL divergence"] = f"{result.kl:.6f}"
        rows["Top-1 agreement"] = f"{result.top1_agreement:.2%}"
    if result.windows > 1:
        rows["Windows"] = f"{result.windows:,} of {result.window:,} tokens, overlapping by {result.overlap:,}"
    width = max(map(len, rows))
    return "".join(f"{name:{width}}  {value}\n" for name, value in rows.items())


def broken_thresholds(result: "ScoreResult", own: ScoreFlags) -> list[str]:
    failures = []
    if own.max_perplexity is not None and result.perplexity > own.max_perplexity:
        failures.append(f"The perplexity is {result.perplexity:.4f}, above `max_perplexity={own.max_perplexity:g}`.")
    if own.max_kl is not None and result.kl is not None and result.kl > own.max_kl:
        failures.append(f"The KL divergence is {result.kl:.6f}, above `max_kl={own.max_kl:g}`.")
    return failures


def coloured_text(result: "ScoreResult", tokenizer: "Tokenizer") -> list[tuple[str, str]]:
    """Colour each token by its probability, and add a key to the colours."""
    from jiuzhang_cli.text.streaming import Detokeniser

    detokeniser = Detokeniser(lambda ids: tokenizer.decode(ids, skip_special_tokens=False), [])
    pieces = []
    for token, logprob in zip(result.token_ids, [0.0, *result.token_logprobs], strict=True):
        style = next(style for chance, style in STYLES.items() if exp(logprob) < chance)
        pieces.append((CONTROL_CHARACTERS.sub("", detokeniser.add(token)), style))
    pieces.append(("\nChance:", ""))
    for chance, style in STYLES.items():
        pieces += [("  ", ""), (f"under {100 * chance:g}%" if chance < 1 else "more", style)]
    return [*pieces, ("\n\n", "")]
