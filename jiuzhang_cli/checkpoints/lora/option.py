"""How a user names LoRAs, for text and pictures alike: FILE[:WEIGHT], or PEFT's folder in place of the file."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from jiuzhang_cli.declared import as_list
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.files import is_file

Lora = tuple[Path, float]  # the file, and its weight

PEFT_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def read_lora(lora: Any) -> Lora:
    """Read FILE[:WEIGHT] or a pair. A name that exists is taken whole, so a file may have a colon in it."""
    text = ":".join(map(str, lora)) if isinstance(lora, tuple | list) else str(lora)
    if file := _lora_file(text):
        return file, 1.0
    name, _, weight = text.rpartition(":")
    file = _lora_file(name)
    if file is None:
        raise UsageError(f"`lora` {text}: there is no such file, nor a folder with {PEFT_FILES[0]}.")
    with suppress(ValueError):
        if math.isfinite(float(weight)):
            return file, float(weight)
    raise UsageError(f"`lora` {text}: the weight after the colon should be a number, such as 0.8.")


def read_loras(loras: Any) -> tuple[Lora, ...]:
    given = as_list(loras)
    is_one_pair = len(given) == 2 and isinstance(given[1], int | float)
    return tuple(map(read_lora, [given] if is_one_pair else given))


def _lora_file(name: str) -> Path | None:
    candidates = [Path(name), *(Path(name, file) for file in PEFT_FILES)]
    return next(filter(is_file, candidates), None) if name else None
