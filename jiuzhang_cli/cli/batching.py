"""What the commands share under --batch: running it, and telling how it went."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import typer

from jiuzhang_cli.batches.batch import Batch, settings_path
from jiuzhang_cli.batches.options import BatchOptions
from jiuzhang_cli.batches.result_table import ResultTable, journal_path, names_table
from jiuzhang_cli.batches.rows import Result, RowKind, error_of, place_of
from jiuzhang_cli.batches.text_rows import TextRows
from jiuzhang_cli.cli.console import Console, tell
from jiuzhang_cli.cli.generating import Tracing, input_files, spare_model_files
from jiuzhang_cli.declared import converted, options_of
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.files import check_outputs, is_stream
from jiuzhang_cli.runtime.options import Options

MOST_SHOWN = 5  # of a batch's errors, and of its warnings


def refuse_beside_batch(keywords: dict[str, Any], prompt: str | None, tracing: Tracing | None) -> None:
    if tracing:
        raise UsageError("`jz trace` follows one request, so it cannot go with `batch`.")
    given = keywords | {"prompt": prompt}
    for name in ("prompt", "messages", "ids"):
        if given.get(name) is not None:
            raise UsageError(f"`batch` brings the prompts, so it cannot go with `{name}`.")


def batch_keywords(keywords: dict[str, Any], prompt: str | None, tracing: Tracing | None) -> dict[str, Any]:
    """Refuse what cannot go with a batch, and give the keywords with any PROMPT, which is the rows' template."""
    refuse_beside_batch(keywords, None, tracing)
    return keywords if prompt is None else keywords | {"prompt": prompt}


def run_batch(
    make_kind: Callable[[dict[str, Any]], RowKind],
    keywords: dict[str, Any],
    model: str,
    options: Options,
    batch_options: BatchOptions,
    results: Path | None,
    shown: Callable[[Result], str],
    console: Console,
) -> None:
    """Run a batch from the command line, showing its progress and summing it up.

    `make_kind` takes the options that every row inherits. `shown` gives what stdout gets for a row's result.
    """
    inherited = {name: value for name, value in keywords.items() if name not in ("seed", "prompt")}
    kind = make_kind(inherited)
    seed = converted(options_of(kind.request_type)["seed"], keywords["seed"]) if "seed" in keywords else None
    with ExitStack() as stack:
        batch = Batch(kind, model, options, batch_options, console.note, stack, keywords.get("prompt"))
        table = _table(results, batch)
        if results:
            _refuse_results_among_rows(results, batch.input.folder)
            kind.make_room_for_results()
            outputs = [results] if is_stream(results) else [results, settings_path(results)]
            outputs += [journal_path(results)] if table else []
            check_outputs(outputs, [batch_options.batch, *input_files(kind.request_type, inherited)])
            spare_model_files(batch.dry_model, outputs)
        batch.begin(results, inherited, seed, table)
        warnings = _run_and_show(batch, shown, console)
    if warnings > MOST_SHOWN:
        place = results or "the results"
        console.note(f'Only {MOST_SHOWN} of {warnings} warnings are shown. All are in {place}, under "warnings".')
    _sum_up(batch, console)


def _table(results: Path | None, batch: Batch) -> ResultTable | None:
    if not (results and names_table(results)):
        return None
    if not isinstance(batch.kind, TextRows):
        raise UsageError(f"{results} names a table, which only `jz gen-text` writes. Name a .jsonl file.")
    return ResultTable(results, batch.input, batch.kind.inherited.get("schema"))


def _refuse_results_among_rows(results: Path, folder: Path | None) -> None:
    if folder and results.resolve().is_relative_to(folder.resolve()):
        raise UsageError(f"{results} would be among the rows of {folder}. Put -o outside that folder.")


def _run_and_show(batch: Batch, shown: Callable[[Result], str], console: Console) -> int:
    """Run the rows, show their results and the first few problems, and return the count of warnings."""
    warnings = 0
    with console.progress("Rows", batch.input.count - batch.done_earlier) as advance:

        def show(result: Result) -> None:
            nonlocal warnings
            if error_of(result) and batch.failures <= MOST_SHOWN:
                tell(f"jz: {error_of(result)}")
            for warning in result.get("warnings", ()):
                warnings += 1
                if warnings <= MOST_SHOWN:
                    console.note(f"{place_of(result)}: {warning}")
            advance(shown(result))

        batch.run(show)
    return warnings


def _sum_up(batch: Batch, console: Console) -> None:
    """Say how the batch went, and exit with 1 if any row failed."""
    rows = batch.input.count
    if batch.cut_answers:
        console.note(f"Answers cut by -n or the model's context: {batch.cut_answers} of {rows}.")
    if batch.failures:
        tell(f"jz: {batch.failures} of {rows} rows failed. Their results have an error.")
        raise typer.Exit(1)
    earlier = f", {batch.done_earlier} of them earlier" if batch.done_earlier else ""
    console.note(f"Rows done: {rows}{earlier}.")
