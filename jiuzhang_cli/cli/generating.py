"""What gen-text and gen-image share: choosing and opening the model, and keeping their inputs safe."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from jiuzhang_cli.cli.console import Console
from jiuzhang_cli.declared import Declared, as_list, options_of
from jiuzhang_cli.errors import Note
from jiuzhang_cli.files import check_outputs
from jiuzhang_cli.runtime.options import Options

if TYPE_CHECKING:
    from jiuzhang_cli.embeddings.model import Encoding
    from jiuzhang_cli.engine.device import Device
    from jiuzhang_cli.engine.scheduler import Event
    from jiuzhang_cli.images.drawing import Drawing
    from jiuzhang_cli.model import Model
    from jiuzhang_cli.text.answer import Answer

DEFAULT_MODELS = {"text": "smollm2", "image": "sticker", "embedding": "minilm", "rank": "minilm-rank"}


class Tracing(Protocol):
    """What `jz trace` hands to the generating command under it, as the context's object."""

    quiet: bool
    dry: bool
    outputs: list[Path]  # the files that the trace writes

    def check_output(self, output: Path | None, json: bool) -> None:
        """Refuse what the generating command cannot write under a trace."""

    def device(self, options: Options, note: Note) -> "Device | None":
        """Give the device to plan for, if it is not the one that the options choose."""

    def check_model(self, model: "Model") -> None:
        """Refuse a model that the trace cannot follow, before its weights are fetched."""

    def observe(self, event: "Event") -> None: ...

    def begin(self, model: "Model", seed: int, work: "Answer | Drawing | Encoding") -> None:
        """Get ready for the work's first step."""

    def report(self, facts: dict[str, int], results: list[Any]) -> None:
        """Show the trace after the last step. `results` are the token ids or the pictures."""


def chosen_model(model: str | None, kind: str) -> str:
    from jiuzhang_cli.checkpoints.sources.source import Alias

    return model if model is not None else os.environ.get(f"JZ_{kind.upper()}_MODEL") or Alias(DEFAULT_MODELS[kind])


def note_random_weights(options: Options, console: Console) -> None:
    if options.random_weights:
        console.note("The weights are random, so the output is meaningless.")


def open_model(name: str, options: Options, console: Console, tracing: Tracing | None) -> "Model":
    from jiuzhang_cli.model import Model

    if not tracing:
        return Model(name, options, console.note)
    device = tracing.device(options, console.note)
    model = Model(name, options, console.note, tracing.observe, tracing.dry, device=device)
    tracing.check_model(model)
    return model


def input_files(declaration: type[Declared], keywords: dict[str, Any]) -> Iterator[Path]:
    """Yield the files that these flags name."""
    for name, value in keywords.items():
        if options_of(declaration)[name].names_files:
            for text in as_list(value):
                if name == "edit":
                    from jiuzhang_cli.editing.language import file_in

                    yield from filter(None, [file_in(text)])
                    continue
                yield Path(text)
                if name == "lora":
                    yield from lora_files(text)
                if name == "control":
                    yield from (Path(text, "config.json"), *Path(text).glob("diffusion_pytorch_model*"))


def lora_files(*loras: Any) -> Iterator[Path]:
    """List the files of these LoRAs, with the settings that PEFT keeps beside each."""
    for lora in loras:
        from jiuzhang_cli.checkpoints.lora.option import read_lora

        path, _ = read_lora(lora)
        yield from (path, path.with_name("adapter_config.json"))


def spare_model_files(model: "Model", outputs: Iterable[Path | None], optional: Path | None = None) -> None:
    """Refuse an output that would replace one of the model's own files. The `optional` one need not be writable."""
    from jiuzhang_cli.checkpoints.weight_files import model_files

    if existing := [path for path in outputs if path and path.exists()]:
        check_outputs(existing, [*model_files(model.source), *lora_files(*model.options.lora)], optional)
        check_outputs(existing, [model.options.chat_template], optional)
        if model.source.is_text_model() and model.options.draft != "auto" and model.text.draft:
            check_outputs(existing, model_files(model.text.draft.source), optional)
