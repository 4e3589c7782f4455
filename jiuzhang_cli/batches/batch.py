"""A batch: from lines to rows, through a worker or a cluster, to results."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from jiuzhang_cli.batches import cluster
from jiuzhang_cli.batches.inputs import BatchInput
from jiuzhang_cli.batches.journal import Journal, Ordering
from jiuzhang_cli.batches.lines import Line
from jiuzhang_cli.batches.options import BatchOptions
from jiuzhang_cli.batches.ray_session import check_address
from jiuzhang_cli.batches.result_table import ResultTable, journal_path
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
    """One batch, from its input to its results.

    Making one checks its input and its options. Its files stay open until `stack` closes.
    """

    def __init__(
        self,
        kind: RowKind,
        model: str,
        options: Options,
        batch: BatchOptions,
        note: Note,
        stack: ExitStack,
        template: str | None = None,
    ) -> None:
        self.kind = kind
        self.options = options
        self.batch = batch
        self.note = note
        self.stack = stack
        if batch.ray is not None:
            check_address(batch.ray)
        self.input = BatchInput(batch, kind.keys, template, note, stack)
        # With a cluster, the device is the workers' and need not be on this machine.
        self.dry_model = Model(model, replace(options, device="cpu") if batch.ray else options, note, dry=True)
        self._check_inherited_options()
        self.journal: Journal | None = None
        self.table: ResultTable | None = None
        self.base_seed = 0
        self.failures = 0
        self.cut_answers = 0
        self._ordering = Ordering() if batch.ordered else None

    @property
    def done_earlier(self) -> int:
        return sum(self.journal.done) if self.journal else 0

    def begin(
        self, results: Path | None, given: dict[str, Any], seed: int | None, table: ResultTable | None = None
    ) -> None:
        """Start the file of results, or resume it. `given` are the inherited options as the user gave them.

        If that file is a `table`, the journal is another beside it.
        """
        self.base_seed = chosen_seed(seed)
        if results is None:
            if self.batch.resume:
                raise UsageError("`resume` needs the file of results. Name it with -o.")
            return
        settings = self._settings(given, None if seed == RANDOM_SEED else seed)
        if table and table.has_content:
            self._take_over(table, settings)
        self.journal = Journal(journal_path(results) if table else results, self.input.count, self.stack)
        self.table = table
        if self.batch.resume and self._resumed(results, self.journal, settings):
            return
        if not self.journal.is_empty:
            raise _holds_results(self.journal.path)
        if self.kind.writes_files:
            self._refuse_to_replace_files()
        if not self.journal.is_stream:
            replace(settings, seed=self.base_seed).write(settings_path(results))

    def run(self, on_result: ResultListener) -> None:
        """Run the rows that are not yet done.

        `on_result` gets each row's result, once its files and its line in the journal have been written.
        """
        try:
            if self.done_earlier < self.input.count:
                self._run_the_rest(on_result)
        except BaseException:
            with suppress(JzError):  # the first failure is the one to report
                self._write_table()
            raise
        if self.batch.ordered and self.journal and self.done_earlier:
            self.journal.sort()
        self._write_table()

    def _write_table(self) -> None:
        if self.table and self.journal and not self.journal.is_empty:
            self.table.write(self.journal)

    def _run_the_rest(self, on_result: ResultListener) -> None:
        name = self.dry_model.name
        left = self.input.count - self.done_earlier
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
            if self.journal and self.table:
                self.table.write_if_due(self.journal)
            if error_of(result):
                self.failures += 1
            if is_cut(result):
                self.cut_answers += 1
            on_result(result)

    def _rows(self, on_result: ResultListener) -> Iterator[Row]:
        """Yield the rows that are still to run. A line that makes no request fails here, and reaches no worker."""
        for line in self.input:
            heading = self.input.heading(line)
            if self.journal and self.journal.done[line.position]:
                self._claimed_paths(line)  # so that a later row cannot take them
                continue
            if self._ordering:
                self._ordering.expect(line.position)
            try:
                row = self.kind.row(heading, self.input.values(line, heading), self.base_seed)
            except JzError as error:
                self._record(Row(heading).failed(error), on_result)
                continue
            yield row

    def _claimed_paths(self, line: Line) -> list[Path]:
        try:
            return self.kind.paths(self.input.values(line, {}), line.position)
        except UsageError:  # the row will fail when its turn comes
            return []

    def _check_inherited_options(self) -> None:
        """Try the command line's options on a short prompt. A fault stops the batch, unless some row mends it."""
        try:
            self._check({"prompt": "a"}, {"index": 0})
        except JzError:
            if not (self.input.rows_have_options and any(map(self._can_run, self.input))):
                raise

    def _can_run(self, line: Line) -> bool:
        heading = {"index": line.position}
        try:
            self._check(self.input.values(line, heading), heading)
        except JzError:
            return False
        return True

    def _check(self, values: dict[str, Any], heading: dict[str, Any]) -> None:
        self.kind.check(self.dry_model, self.kind.row(heading, values, base_seed=0))

    def _settings(self, given: dict[str, Any], seed: int | None) -> Settings:
        options = stored_options(given, self.kind.request_type, self.options)
        if self.input.format == "jsonl":
            options["--batch-format"] = "jsonl"
        if self.input.template:
            options["PROMPT"] = self.input.template.text
        source = self.dry_model.source
        identity = source.identity(every_weight_file(source))
        return Settings(self.kind.command, self.input.lines.digest, self.input.count, identity, options, seed)

    def _resumed(self, results: Path, journal: Journal, settings: Settings) -> bool:
        """Take up an earlier run's results, and tell whether there was one to resume.

        With no results yet, other settings are simply another batch.
        """
        if journal.is_stream:
            raise UsageError(f"`resume` needs the results in a file, and {journal.path} is not one.")
        try:
            stored = self._stored_settings(results, settings)
        except UsageError:
            if journal.is_empty:
                return False
            raise
        assert stored.seed is not None
        self.base_seed = stored.seed
        if self.table:
            self.table.refuse_if_edited(journal)
        journal.recover()
        self.cut_answers = journal.cut_answers
        return True

    def _stored_settings(self, results: Path, settings: Settings) -> Settings:
        """Read the settings of earlier results, and refuse them unless they are this batch's."""
        stored = Settings.read(settings_path(results))
        if changes := ", ".join(settings.changes_from(stored, self.kind.request_type)):
            raise UsageError(f"Cannot resume {results}: {changes} changed. Undo that, or name another -o.")
        return stored

    def _take_over(self, table: ResultTable, settings: Settings) -> None:
        """Get ready to resume a table that is there already, or refuse it if this batch does not resume.

        A file that holds JSON lines under a table's name becomes the journal.
        """
        if not self.batch.resume:
            raise _holds_results(table.path)
        self._stored_settings(table.path, settings)
        journal = journal_path(table.path)
        if journal.exists():
            return
        if not table.holds_json_lines:
            raise UsageError(f"Cannot resume {table.path} without {journal}. Name another -o.")
        table.path.rename(journal)

    def _refuse_to_replace_files(self) -> None:
        for line in self.input:
            for path in self._claimed_paths(line):
                if path.exists():
                    raise UsageError(f"{path} exists, and this batch would replace it. Move it, or name another -o.")


def _holds_results(path: Path) -> UsageError:
    return UsageError(f"{path} already holds results. Finish them with `resume`, or name another -o.")


def settings_path(results: Path) -> Path:
    return results.with_name(f"{results.name}.settings.json")
