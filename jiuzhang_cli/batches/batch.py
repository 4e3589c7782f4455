"""A batch: from lines to rows, through a worker or a cluster, to results."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from jiuzhang_cli.batches import cluster
from jiuzhang_cli.batches.journal import Journal
from jiuzhang_cli.batches.lines import Line, Lines
from jiuzhang_cli.batches.options import BatchOptions
from jiuzhang_cli.batches.ordering import Ordering
from jiuzhang_cli.batches.ray_session import check_address
from jiuzhang_cli.batches.row_reading import COPIED_KEYS, format_by_name, row_object
from jiuzhang_cli.batches.rows import Outcome, Result, Row, RowKind, error_of, is_cut
from jiuzhang_cli.batches.settings import Settings, stored_options
from jiuzhang_cli.checkpoints.weight_files import every_weight_file
from jiuzhang_cli.declared import RANDOM_SEED, chosen_seed
from jiuzhang_cli.errors import JzError, Note, UsageError
from jiuzhang_cli.files import write_whole
from jiuzhang_cli.model import Model
from jiuzhang_cli.runtime.options import Options

ResultListener = Callable[[Result], None]


class Batch:
    """Making one checks its input and its options. Its files stay open until `stack` closes."""

    def __init__(
        self, kind: RowKind, model: str, options: Options, batch: BatchOptions, note: Note, stack: ExitStack
    ) -> None:
        assert batch.batch
        self.kind = kind
        self.options = options
        self.batch = batch
        self.note = note
        self.stack = stack
        if batch.ray is not None:
            check_address(batch.ray)
        self.format = batch.batch_format or format_by_name(batch.batch)
        self.lines = Lines(batch.batch, stack, kind.keys if self.format in ("csv", "tsv") else None)
        if self.lines.table and self.lines.table.own_columns:
            note(f"These columns are only copied to the results: {', '.join(self.lines.table.own_columns)}.")
        # With a cluster, the device is the workers' and need not be on this machine.
        self.dry_model = Model(model, replace(options, device="cpu") if batch.ray else options, note, dry=True)
        self._check_inherited_options()
        self.journal: Journal | None = None
        self.base_seed = 0
        self.failures = 0
        self.cut_answers = 0
        self._ordering = Ordering() if batch.ordered else None

    @property
    def done_earlier(self) -> int:
        return sum(self.journal.done) if self.journal else 0

    def begin(self, results: Path | None, given: dict[str, Any], seed: int | None) -> None:
        """Start the file of results, or resume it. `given` are the inherited options as the user gave them."""
        self.base_seed = chosen_seed(seed)
        if results is None:
            if self.batch.resume:
                raise UsageError("`resume` needs the file of results. Name it with -o.")
            return
        settings = self._settings(given, None if seed == RANDOM_SEED else seed)
        self.journal = Journal(results, self.lines.count, self.stack)
        if self.batch.resume and self._resumed(self.journal, settings):
            return
        if not self.journal.is_empty:
            raise UsageError(f"{results} already holds results. Finish them with `resume`, or name another -o.")
        if self.kind.writes_files:
            self._refuse_to_replace_files()
        if not self.journal.is_stream:
            replace(settings, seed=self.base_seed).write(settings_path(results))

    def run(self, on_result: ResultListener) -> None:
        """`on_result` gets each row's result, once its files and its line in the journal have been written."""
        if self.done_earlier < self.lines.count:
            self._run_the_rest(on_result)
        if self.batch.ordered and self.journal and self.done_earlier:
            self.journal.sort()

    def _run_the_rest(self, on_result: ResultListener) -> None:
        name = self.dry_model.name
        left = self.lines.count - self.done_earlier
        rows = self._rows(on_result)
        if self.batch.ray:
            outcomes = cluster.spread(self.batch.ray, self.kind, name, self.options, rows, left, self.note)
        else:
            model = Model(name, self.options, self.note, source=self.dry_model.source)  # the files in the settings
            outcomes = self.kind.new_worker(model, left).run(rows)
        with closing(outcomes):
            for outcome in outcomes:
                self._record(outcome, on_result)

    def _record(self, outcome: Outcome, on_result: ResultListener) -> None:
        for path, content in outcome.files.items():
            write_whole(path, content, alone=True)
        due = self._ordering.due(outcome.result) if self._ordering else [outcome.result]
        for result in due:
            if self.journal:
                self.journal.add(result)
            if error_of(result):
                self.failures += 1
            if is_cut(result):
                self.cut_answers += 1
            on_result(result)

    def _rows(self, on_result: ResultListener) -> Iterator[Row]:
        """The rows that are still to run. A line that makes no request fails here, and never reaches a worker."""
        for line in self.lines:
            heading = {"index": line.position, "line": line.number}
            if self.journal and self.journal.done[line.position]:
                self._claimed_paths(line)  # so that a later row cannot take them
                continue
            if self._ordering:
                self._ordering.expect(line.position)
            try:
                row = self.kind.row(heading, self._values(line, heading), self.base_seed)
            except JzError as error:
                self._record(Row(heading).failed(error), on_result)
                continue
            yield row

    def _values(self, line: Line, heading: dict[str, Any]) -> dict[str, Any]:
        """What is only copied to the result goes into the `heading`, and the rest is for the kind to read."""
        values = row_object(line.whole(), self.format)
        heading |= {key: values.pop(key) for key in COPIED_KEYS if key in values}
        return values

    def _claimed_paths(self, line: Line) -> list[Path]:
        try:
            return self.kind.paths(self._values(line, {}), line.position)
        except UsageError:  # the row will fail when its turn comes
            return []

    def _check_inherited_options(self) -> None:
        """Tries the command line's options on a short prompt. A fault stops the batch, unless some row mends it."""
        try:
            self._check({"prompt": "a"}, {"index": 0})
        except JzError:
            rows_have_options = self.format not in (None, "text")
            if not (rows_have_options and any(map(self._can_run, self.lines))):
                raise

    def _can_run(self, line: Line) -> bool:
        heading = {"index": line.position}
        try:
            self._check(self._values(line, heading), heading)
        except JzError:
            return False
        return True

    def _check(self, values: dict[str, Any], heading: dict[str, Any]) -> None:
        self.kind.check(self.dry_model, self.kind.row(heading, values, base_seed=0))

    def _settings(self, given: dict[str, Any], seed: int | None) -> Settings:
        options = stored_options(given, self.kind.request_type, self.options)
        if self.format == "jsonl":
            options["--batch-format"] = "jsonl"
        source = self.dry_model.source
        identity = source.identity(every_weight_file(source))
        return Settings(self.kind.command, self.lines.digest, self.lines.count, identity, options, seed)

    def _resumed(self, journal: Journal, settings: Settings) -> bool:
        """False if there is nothing to resume. With no results yet, other settings are simply another batch."""
        if journal.is_stream:
            raise UsageError(f"`resume` needs the results in a file, and {journal.path} is not one.")
        try:
            stored = Settings.read(settings_path(journal.path))
            if changes := ", ".join(settings.changes_from(stored, self.kind.request_type)):
                raise UsageError(f"Cannot resume {journal.path}: {changes} changed. Undo that, or name another -o.")
        except UsageError:
            if journal.is_empty:
                return False
            raise
        assert stored.seed is not None
        self.base_seed = stored.seed
        journal.recover()
        self.cut_answers = journal.cut_answers
        return True

    def _refuse_to_replace_files(self) -> None:
        for line in self.lines:
            for path in self._claimed_paths(line):
                if path.exists():
                    raise UsageError(f"{path} exists, and this batch would replace it. Move it, or name another -o.")


def settings_path(results: Path) -> Path:
    return results.with_name(f"{results.name}.settings.json")
