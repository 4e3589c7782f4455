"""--batch, for both generating commands: from lines to rows, to a worker or a cluster, to results."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import Context, Exit

from jiuzhang_cli.checkpoints.identity import digest_of
from jiuzhang_cli.checkpoints.source import Source
from jiuzhang_cli.checkpoints.weight_files import every_weight_file
from jiuzhang_cli.cli import options
from jiuzhang_cli.cli.console import Console, as_json, tell
from jiuzhang_cli.cli.rows import row_object, row_options
from jiuzhang_cli.errors import JzError, UsageError
from jiuzhang_cli.pipelines.batches import cluster
from jiuzhang_cli.pipelines.batches.journal import Journal
from jiuzhang_cli.pipelines.batches.lines import Lines
from jiuzhang_cli.pipelines.batches.ray_session import check_address
from jiuzhang_cli.pipelines.batches.rows import Hire, Outcome, Row
from jiuzhang_cli.pipelines.choices import Choices
from jiuzhang_cli.pipelines.files import write_whole

if TYPE_CHECKING:
    from jiuzhang_cli.pipelines.runtime import Runtime

# Beside a row's own options, these change what the results hold.
ENGINE_OPTIONS = ("variant", "random_weights", "backend", "quant", "dtype")
FILE_OPTIONS = ("schema", "image", "init", "lora")
MOST_FAILURES_SHOWN = 5


@dataclass
class Batch:
    """A command's part in a batch is its `row_names`, and the methods that it overrides."""

    context: Context
    choices: Choices
    console: Console
    results: Path | None  # None is stdout

    row_names = tuple[str, ...]()
    together = 1  # the most rows that a cluster's worker gets at once

    def request(self, values: Mapping[str, Any], index: int, base_seed: int) -> Any:
        raise NotImplementedError

    def check(self, source: Source, runtime: "Runtime", request: Any | None) -> Hire:
        """Refuses a model or a `request` that cannot run, with no weight loaded, and gives the kind of worker."""
        raise NotImplementedError

    def before_rows(self) -> None:
        pass

    def skip(self, values: Mapping[str, Any], index: int) -> None:
        """For a row that an earlier run finished."""

    def shown(self, result: dict[str, Any]) -> str:
        return "" if self.results else as_json(result)

    @property
    def defaults(self) -> dict[str, Any]:
        """What a row takes from the command line, where the seed and the output are the whole batch's."""
        return self.context.params | {"seed": None, "output": None}

    def run(self) -> None:
        given, stack = self.context.params, self.context.with_resource(ExitStack())
        if self.context.obj:
            raise UsageError("`jz trace` follows one request, so it cannot go with --batch.")
        if clash := next((name for name in ("prompt", "messages", "ids") if given.get(name) is not None), None):
            raise UsageError(
                f"--batch brings the prompts, so it cannot go with {'PROMPT' if clash == 'prompt' else '--' + clash}."
            )
        if given["resume"] and not self.results:
            raise UsageError("--resume needs the file of results. Name it with -o.")
        if given["ray"] is not None:
            check_address(given["ray"])
        self.format, self.lines = self._format(), Lines(Path(given["batch"]), stack)
        # A JSON row can mend what the command line lacks, so only plain prompts stand or fall together.
        trial = self.request(self.defaults | {"prompt": "a"}, 0, 0) if self.format != "jsonl" else None
        source, device = self.choices.source(self.console.note), self.choices.device if given["ray"] is None else "cpu"
        hire = self.check(source, self.choices.runtime(self.console.note, dry=True, device=device), trial)
        self.before_rows()
        seed = options.chosen_seed(given["seed"])
        self.journal = self.results and Journal(self.results, self._settings(source), seed, given["resume"], stack)
        self.failures, self.failures_shown = self.journal.failures if self.journal else 0, 0
        left = self.lines.count - (sum(self.journal.done) if self.journal else 0)
        with self.console.progress("Rows", left) as advance:
            rows = self._rows(self.journal.seed if self.journal else seed, advance)
            if given["ray"] is not None and left:
                outcomes = cluster.spread(
                    given["ray"], hire, self.choices, rows, left, self.together, self.console.note
                )
            else:
                outcomes = hire(self.choices, self.console.note, left).run(rows)
            with closing(outcomes):  # type: ignore[type-var]
                for outcome in outcomes:
                    self._record(outcome, advance)
        if self.failures:
            tell(f"jz: {self.failures} of {self.lines.count} rows failed. Their results have an error.")
            raise Exit(1)
        earlier = f", {self.lines.count - left} of them earlier" if left < self.lines.count else ""
        self.console.note(f"Rows done: {self.lines.count}{earlier}.")

    def _format(self) -> str | None:
        path = Path(self.context.params["batch"])
        if chosen := self.context.params["batch_format"]:
            return str(chosen)
        if path.suffix.lower() in (".json", ".csv", ".tsv"):
            raise UsageError(
                f"A batch is a prompt per line, or JSON Lines. If {path} is either, say which with --batch-format."
            )
        return "jsonl" if path.suffix.lower() in (".jsonl", ".ndjson") else "text" if path.is_file() else None

    def _settings(self, source: Source) -> dict[str, Any]:
        """Options at their defaults are left out, so that one added later does not stop a resume."""
        given, stored = self.context.params, {}
        for parameter in self.context.command.params:
            name, value = parameter.name or "", self.defaults.get(parameter.name or "")
            if name in (*self.row_names, *ENGINE_OPTIONS) and value not in (None, (), [], parameter.default):
                stored[parameter.opts[-1]] = _by_content(name, value) if name in FILE_OPTIONS else value
        stored |= {"--batch-format": "jsonl"} if self.format == "jsonl" else {}
        facts = {"command": self.context.info_name, "input": self.lines.digest, "rows": self.lines.count}
        return facts | {
            "model": source.identity(every_weight_file(source)),
            "options": json.loads(json.dumps(stored)),
            "seed": given["seed"],
        }

    def _rows(self, base_seed: int, advance: Callable[[str], None]) -> Iterator[Row]:
        for line in self.lines:
            is_done = self.journal and self.journal.done[line.position]
            row = Row({"index": line.position, "line": line.number}, None)
            try:
                values = row_object(line.whole(), self.format)
                row.heading.update({"id": values.pop("id")} if "id" in values else {})
                own = row_options(self.context, values, self.row_names)
                if is_done:
                    self.skip(self.defaults | own, line.position)
                    continue
                request = self.request(self.defaults | own, line.position, base_seed)
            except JzError as error:
                if not is_done:
                    self._record(row.failed(error), advance)
                continue
            yield Row(row.heading, request, frozenset(own))

    def _record(self, outcome: Outcome, advance: Callable[[str], None]) -> None:
        for path, content in outcome.files.items():
            write_whole(Path(path), content, alone=True)
        if self.journal:
            self.journal.stream.write_line(as_json(outcome.result).removesuffix("\n"))
        if "error" in outcome.result:
            self.failures, self.failures_shown = self.failures + 1, self.failures_shown + 1
            if self.failures_shown <= MOST_FAILURES_SHOWN:
                tell(f"jz: {outcome.result['error']}")
        advance(self.shown(outcome.result))


def _by_content(name: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_by_content(name, item) for item in value]
    path, *weight = options.parse_lora(value) if name == "lora" else [Path(value)]
    if not path.is_file():
        raise UsageError(f"With --batch, --{name} must name a file, and {value} is not one.")
    return [digest_of(path), *weight]
