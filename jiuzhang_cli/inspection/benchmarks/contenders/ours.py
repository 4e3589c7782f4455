"""What all of our own contenders do: open the model, and settle the workload for the others."""

from dataclasses import replace
from typing import Any

import numpy as np

from jiuzhang_cli.checkpoints.gguf.source import GgufSource
from jiuzhang_cli.checkpoints.weights import manifest
from jiuzhang_cli.engine.device import Device
from jiuzhang_cli.engine.memory import shared_bytes
from jiuzhang_cli.errors import Note
from jiuzhang_cli.inspection.benchmarks.contenders.contender import WorkCounter
from jiuzhang_cli.inspection.benchmarks.workload import Workload
from jiuzhang_cli.model import Model
from jiuzhang_cli.models.text import Sizes
from jiuzhang_cli.text.decoding import Decoding
from jiuzhang_cli.text.model import TextModel
from jiuzhang_cli.text.sizing import CHUNK_TOKENS


def open_model(workload: Workload, note: Note) -> Model:
    return Model(workload.model, workload.options, note)


def open_counted(workload: Workload, counter: WorkCounter) -> Model:
    """Open the model for a dry run, whose work the counter adds up."""
    return Model(workload.model, workload.options, observer=counter, dry=True)


class LoneSequence:
    """One sequence that is fed by hand, on a plan that reads up to `prompt_tokens` at once."""

    def __init__(self, model: TextModel, prompt_tokens: int, positions: int) -> None:
        self.decoding = Decoding(model, Sizes(min(prompt_tokens, CHUNK_TOKENS), positions))
        self.pool = self.decoding.pool
        self.sequence = self.decoding.open(self.decoding.sizes.positions)
        self.ids: list[int] = []

    def feed(self, ids: list[int], name: str = "prefill") -> np.ndarray:
        """Append the ids, and give the logits after the last."""
        self.ids += ids
        (logits,) = self.decoding.read(self.sequence, ids, name=name)
        return logits

    def advance(self, token: int) -> np.ndarray:
        return self.feed([token], "decode")

    def rewind(self, length: int) -> None:
        """Go back to the first tokens. Any that the pool no longer holds are read again."""
        kept = self.ids[:length]
        self.pool.close(self.sequence)
        self.sequence = self.decoding.open(self.decoding.sizes.positions)
        self.pool.catch_up(self.sequence, kept)
        self.ids = kept[: self.sequence.length]
        if len(self.ids) < length:
            self.feed(kept[len(self.ids) :])


def settled(workload: Workload, device: Device, **fields: Any) -> Workload:
    """Return the workload with these fields, and with the device and the threads that were chosen."""
    return replace(workload, **fields).with_options(device=device.name, threads=device.threads)


def settled_for_text(workload: Workload, model: TextModel) -> Workload:
    """Settle a text workload. The model's weights must have been loaded, as they decide its arithmetic."""
    config = model.source.need("config.json")
    gguf_file = str(config) if isinstance(model.source, GgufSource) else ""
    workload = replace(workload, folder=str(config.parent), gguf_file=gguf_file)
    return settled(workload, model.session.device, arithmetic=model.session.arithmetic["text"])


def text_conditions(model: TextModel, decoding: Decoding) -> dict[str, Any]:
    cache = "+".join(sorted({pond.dtype for pond in decoding.stage.plan.having("cache")}))
    lora = {"lora": model.loras.checksum().hex()} if model.loras else {}
    return {"device": model.session.device.description, "weights": _weight_types(model), "cache": cache} | lora


def _weight_types(model: TextModel) -> str:
    """Name the weights' type: each of a GGUF file's packed formats, or else that of the largest weight."""
    if formats := {spec.format for spec in model.source.stated_specs().values() if spec.is_packed}:
        return "+".join(sorted(formats))
    specs = model.source.stated_specs() or manifest([model.architecture.plan(Sizes(1, 1))])
    return max(specs.values(), key=lambda spec: spec.level).dtype


def weight_megabytes(decoding: Decoding) -> float:
    return shared_bytes([decoding.stage.plan], "weight") / 1e6
