"""Rows of texts to embed, and the matrix that their results make."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jiuzhang_cli.batches.row_reading import row_options
from jiuzhang_cli.batches.rows import Outcome, Outcomes, Row
from jiuzhang_cli.declared import Declared, options_of
from jiuzhang_cli.embeddings.model import Encoding
from jiuzhang_cli.embeddings.request import EmbedOptions, checked_string
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.files import whole_file
from jiuzhang_cli.model import Model

# Rows are gathered until they reach either of these, so that they fill their runs and memory stays flat.
ROWS_AT_ONCE = 256
CHARACTERS_AT_ONCE = 200_000
# A row's text may be under either key.
TEXT_KEYS = ("text", "prompt")


class TextToEmbed(NamedTuple):
    text: str
    options: EmbedOptions


class EmbeddingWorker:
    def __init__(self, model: Model, most_rows: int) -> None:
        self.model = model

    def run(self, rows: Iterable[Row]) -> Outcomes:
        for gathered in _gathered(rows):
            for options, alike in groupby(gathered, key=lambda row: row.request.options):
                yield from self._outcomes(list(alike), options)

    def _outcomes(self, rows: list[Row], options: EmbedOptions) -> Iterator[Outcome]:
        encoder = self.model.encoder
        try:
            encoding = self._read(rows, options)
        except UsageError:
            refusals = [self._refusal(row) for row in rows]
            yield from filter(None, refusals)
            rows = [row for row, refusal in zip(rows, refusals, strict=True) if refusal is None]
            if not rows:
                return
            encoding = self._read(rows, options)
        with self.model.unchanged_weights():
            vectors = encoder.embed(encoding, options).vectors
        for row, text, vector in zip(rows, encoding.texts, vectors, strict=True):
            result = row.heading | {"embedding": vector.tolist(), "tokens": len(text.ids)}
            if text.was_cut:
                result["warnings"] = [f"It was cut to {len(text.ids):,} tokens."]
            yield Outcome(result)

    def _read(self, rows: list[Row], options: EmbedOptions) -> Encoding:
        return self.model.encoder.read_texts([row.request.text for row in rows], options)

    def _refusal(self, row: Row) -> Outcome | None:
        try:
            self._read([row], row.request.options)
        except UsageError as error:
            return row.failed(error)
        return None


def _gathered(rows: Iterable[Row]) -> Iterator[list[Row]]:
    gathered: list[Row] = []
    characters = 0
    for row in rows:
        gathered.append(row)
        characters += len(row.request.text)
        if len(gathered) == ROWS_AT_ONCE or characters >= CHARACTERS_AT_ONCE:
            yield gathered
            gathered = []
            characters = 0
    yield gathered


class EmbeddingRows:
    command = "embed"
    request_type: type[Declared] = EmbedOptions
    rows_per_task = ROWS_AT_ONCE
    writes_files = False
    new_worker = EmbeddingWorker
    keys = [*TEXT_KEYS, *options_of(EmbedOptions)]

    def __init__(self, inherited: dict[str, Any], has_template: bool, makes_matrix: bool) -> None:
        self.has_template = has_template
        self.inherited = EmbedOptions.converted_keywords(inherited)
        self.makes_matrix = makes_matrix

    def row(self, heading: dict[str, Any], values: dict[str, Any], base_seed: int) -> Row:
        own = row_options(values, self.keys)
        if self.has_template and "prompt" in own:  # the template has made it, and `text` is only one of its fields
            own.pop("text", None)
        texts = [own.pop(key) for key in TEXT_KEYS if key in own]
        if len(texts) != 1:
            raise UsageError('It needs one text, as in {"text": "Hello"}.')
        if self.makes_matrix and "dimensions" in own:
            raise UsageError("All the rows of a matrix have one length, so it cannot set its own `dimensions`.")
        request = TextToEmbed(checked_string(texts[0], "Its text"), EmbedOptions(**self.inherited | own))
        return Row(heading, request, frozenset(own))

    def paths(self, values: dict[str, Any], index: int) -> list[Path]:
        return []

    def make_room_for_results(self) -> None:
        """Do nothing, as the results' file needs no folder of its own."""

    def check(self, model: Model, row: Row) -> None:
        model.encoder.read_texts([row.request.text], row.request.options)


def write_matrix(results: Path, path: Path) -> None:
    """Write a finished batch's vectors as a .npy file, in the order of its rows. Only one is in memory at a time."""
    with results.open("rb") as lines, whole_file(path, alone=True) as file:
        width = len(json.loads(lines.readline())["embedding"])
        shape = (1 + sum(1 for line in lines if line.strip()), width)
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        start = file.tell()
        lines.seek(0)
        for result in map(json.loads, filter(bytes.strip, lines)):
            vector = np.array(result["embedding"], "<f4")
            file.seek(start + result["index"] * vector.nbytes)
            file.write(vector.tobytes())
