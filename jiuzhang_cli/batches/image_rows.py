"""Rows of pictures, which are drawn one after another."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from jiuzhang_cli.batches.row_reading import row_options, with_pictures_read
from jiuzhang_cli.batches.rows import Outcome, Outcomes, Row
from jiuzhang_cli.declared import Declared, converted, options_of
from jiuzhang_cli.errors import JzError, ModelError, Shortfall, UsageError
from jiuzhang_cli.files import numbered
from jiuzhang_cli.images.request import LONE_PICTURES, ImageRequest
from jiuzhang_cli.images.saving import encoded, format_of
from jiuzhang_cli.model import Model

WEIGHT_FILES = ("lora", "text_encoder", "vae", "control")
PICTURES = ("image", "image_size", *LONE_PICTURES)
# A failure of each kind stops the batch, unless the row itself set one of the options that can cause it.
ROW_CAUSES: dict[type[JzError], set[str]] = {
    ModelError: {*WEIGHT_FILES},
    Shortfall: {*WEIGHT_FILES, *PICTURES, "size", "guidance", "negative", "no_prefix_cache", "system", "reason"},
}
SMALLEST_SIZE = (64, 64)
LONGEST_NAME_BYTES = 200
# What the pictures of a row that chooses no name are called.
NUMBERED_NAME = re.compile(r"\d{5,}(-\d+)?\.png", re.IGNORECASE)


class ImageWorker:
    def __init__(self, model: Model, most_rows: int) -> None:
        self.model = model

    def run(self, rows: Iterable[Row]) -> Outcomes:
        for row in rows:
            with self.model.unchanged_weights():
                outcome = self._outcome(row)
            yield outcome

    def _outcome(self, row: Row) -> Outcome:
        try:
            return self._drawn(row)
        except JzError as error:
            if self._stops_batch(error, row):
                raise
            return row.failed(error)

    def _drawn(self, row: Row) -> Outcome:
        drawing = self.model.pictures.prepare(row.request)
        pairs = zip(row.paths, drawing.seeds, strict=True)
        files = {path: encoded(drawing.picture(seed), format_of(path)) for path, seed in pairs}
        result = drawing.result().as_json([str(path) for path in row.paths])
        warnings = [*row.heading.get("warnings", ()), *result["warnings"]]
        return Outcome(row.heading | result | {"warnings": warnings}, files)

    def _stops_batch(self, error: JzError, row: Row) -> bool:
        """Tell whether every row would meet this failure. It is the row's own if a plainer request would run."""
        if isinstance(error, Shortfall) and self._runs(replace(row.request, prompt="a")):
            return False  # the row's prompt was too long for the memory
        for kind, causes in ROW_CAUSES.items():
            if isinstance(error, kind):
                row_may_be_the_cause = bool(row.own_options & causes)
                return not (row_may_be_the_cause and self._runs(_plainest(row.request)))
        return False

    def _runs(self, request: ImageRequest) -> bool:
        """Tell whether this request gets past the model's checks and fits in memory."""
        try:
            self.model.pictures.prepare(request)
        except JzError as error:
            return not isinstance(error, tuple(ROW_CAUSES))
        return True


class ImageRows:
    command = "gen-image"
    request_type: type[Declared] = ImageRequest
    rows_per_task = 1
    writes_files = True
    new_worker = ImageWorker
    keys = [*options_of(ImageRequest), "output"]

    def __init__(self, inherited: dict[str, Any], folder: Path, budget: int | None) -> None:
        self.inherited = with_pictures_read(ImageRequest.converted_keywords(inherited), budget)
        self.folder = folder
        self.budget = budget
        # The row that has each name that a row chose. Case is folded, as some file systems do.
        self.claimed: dict[str, int] = {}

    def row(self, heading: dict[str, Any], values: dict[str, Any], base_seed: int) -> Row:
        own = row_options(values, self.keys)
        paths = self.paths(values, heading["index"])
        seed = base_seed + heading["index"] * (self.inherited.get("count") or 1)
        keywords = {"seed": seed} | self.inherited | own
        keywords.pop("output", None)
        request = ImageRequest(**keywords).with_pictures_read(self.budget)
        return Row(heading, request, frozenset(own), tuple(paths))

    def paths(self, values: dict[str, Any], index: int) -> list[Path]:
        own = row_options(values, self.keys)
        count = converted(options_of(ImageRequest)["count"], (self.inherited | own).get("count"))
        if "output" not in own:
            return numbered(self.folder / f"{index:05}.png", count)
        paths = numbered(self.folder / _checked_name(own["output"]), count)
        for path in paths:
            if self.claimed.setdefault(path.name.casefold(), index) != index:
                raise UsageError(f"An earlier row also has the output {path.name}.")
        return paths

    def make_room_for_results(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"Cannot make the folder {self.folder}: {error.strerror}.") from error

    def check(self, model: Model, row: Row) -> None:
        model.pictures.prepare(row.request)


def _plainest(failed: ImageRequest) -> ImageRequest:
    """Strip a request down to the options without which some models do not run."""
    size = SMALLEST_SIZE if failed.given_size else None
    return ImageRequest(prompt="a", size=size, sampler=failed.sampler, prediction_type=failed.prediction_type)


def _checked_name(name: Any) -> str:
    is_bare_name = isinstance(name, str) and Path(name).name == name and "\0" not in name
    if not is_bare_name or NUMBERED_NAME.fullmatch(name) or len(name.encode()) > LONGEST_NAME_BYTES:
        raise UsageError("A row's output is a short file name with no folder, and not a row number like 00001.png.")
    format_of(Path(name))
    return str(name)
