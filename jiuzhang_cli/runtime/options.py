"""The options of a loaded model: which of its files to use, and how and where to run it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from jiuzhang_cli.declared import Declared, option
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.text_input import checked_text
from jiuzhang_cli.units import parse_bytes


def read_device(name: Any) -> str:
    if not re.fullmatch("auto|cpu|mps|cuda(:[0-9]{1,4})?", str(name)):
        raise UsageError(f"`device` and JZ_DEVICE take auto, cpu, cuda, cuda:N or mps, not {name!r}.")
    return str(name)


def read_draft(given: Any) -> str:
    """Take a model's name or path. A path is made absolute, so that it is never taken for an alias or a hub id."""
    if isinstance(given, os.PathLike):
        given = str(Path(given).absolute())
    if not isinstance(given, str):
        raise UsageError(f"`draft` takes a model's name or path, auto or none, not {type(given).__name__}.")
    return checked_text(given, "`draft`")


def read_loras(given: Any) -> tuple[tuple[Path, float], ...]:
    """Find each LoRA's file and weight. The paths are absolute, so they hold in another folder or process."""
    from jiuzhang_cli.checkpoints.lora import option as lora_option

    return tuple((path.absolute(), weight) for path, weight in lora_option.read_loras(given))


@dataclass(frozen=True, kw_only=True)
class Options(Declared):
    heading = "Weights and engine"

    revision: str | None = option("A hub branch, tag or commit.", "REV")
    variant: str | None = option("A publisher's other weight files, such as fp16.", "NAME")
    config: str | None = option("For a single file: a model whose configs and tokenizer it uses.", "MODEL")
    lora: tuple[tuple[Path, float], ...] = option(
        "A LoRA: PEFT's folder, or a GGUF adapter. Repeatable.",
        "PATH[:WEIGHT]",
        default=(),
        read=read_loras,
        names_files=True,
        repeatable=True,
    )
    chat_template: Path | None = option("A Jinja chat template, in place of the model's own.", "FILE")
    random_weights: bool = option("Run the config on random weights, for sizing and benchmarks.", default=False)
    device: str = option("auto, cpu, cuda, cuda:N or mps. Default: JZ_DEVICE, or auto.", "NAME", read=read_device)
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = option(
        "For products and attention. auto: float32 on a CPU, the checkpoint's type on a GPU.", default="auto"
    )
    threads: int | None = option("Default: the cores this process may use.", "N", least=1, most=1024)
    backend: Literal["tuned", "reference"] = option("reference runs each step in plain Torch.", default="tuned")
    quant: Literal["none", "q8", "q4"] = option("Weights in 8 bits, or for text 4: smaller, and lossy.", default="none")
    draft: str = option(
        "A small model that guesses ahead: faster, with the same answer.",
        "MODEL|auto|none",
        default="auto",
        read=read_draft,
    )
    max_memory: int | None = option("Stay within this, such as 8GiB. Default: what is free.", "SIZE", read=parse_bytes)

    def check(self) -> None:
        self._set("device", self.device or read_device(os.environ.get("JZ_DEVICE") or "auto"))
        if self.is_16_bit and self.backend == "reference":
            raise UsageError(f"`dtype={self.dtype}` cannot take effect: the reference backend works in float32.")

    @property
    def is_16_bit(self) -> bool:
        return self.dtype in ("bfloat16", "float16")
