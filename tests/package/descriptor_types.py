"""Print a program that assigns all that the descriptors name to variables of the right types, for mypy to check.

A descriptor names its code in strings, which mypy cannot follow. `make test` gives it this program as well.
"""

import re
from collections.abc import Mapping

from jiuzhang_cli.families.registry import FAMILIES

IMPORTS = """
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL.Image import Image

from jiuzhang_cli.checkpoints.formats.stored import TensorFile
from jiuzhang_cli.checkpoints.gguf.conversion import Conversion
from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.tokenizers.rules import TokenizerClass, WordRules
from jiuzhang_cli.errors import Note
from jiuzhang_cli.images.family import ImageFamily
from jiuzhang_cli.images.oracle import Oracle
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.encoder import Encoder
from jiuzhang_cli.models.heads import Assistant
from jiuzhang_cli.models.text import TextArchitecture
from jiuzhang_cli.text.channels import ChannelFormat
from jiuzhang_cli.text.chats import Prompter
from jiuzhang_cli.text.tools.formats import CallFormat
"""
# By the field that holds the name.
TYPES = {
    "text": "Callable[[Config], TextArchitecture]",
    "encoder": "Callable[[Config], Encoder]",
    "assistant": "Callable[[Config], Assistant]",
    "prompter": "type[Prompter]",
    "picture_prompter": "type[Prompter]",
    "check_tokenizer": "Callable[[Config, int], None]",
    "oracle_names": "Mapping[str, str | None]",
    "oracle_pictures": "Callable[[Any, Path, Sequence[Image], Sequence[list[int]]], Iterator[dict[str, Any]]]",
    "family": "type[ImageFamily[Any]]",
    "oracle": "type[Oracle]",
    "open": "Callable[[str, TensorFile, str | None, Note], Source]",
    "gguf": "Conversion",
    "word_rules": "WordRules",
    "tokenizers": "TokenizerClass",
    "call_formats": "CallFormat",
    "channels": "ChannelFormat",
    "tool_templates": "str",
}
LAZY = re.compile(r"[\w.]+:[\w.]+")


def lazy_names(field, value):
    """Yield each name of code in one field of a descriptor, with the innermost field that holds it."""
    if isinstance(value, str) and LAZY.fullmatch(value):
        yield field, value
    elif hasattr(value, "_asdict"):
        for inner_field, inner in value._asdict().items():
            yield from lazy_names(inner_field, inner)
    elif isinstance(value, Mapping | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from lazy_names(field, inner)


def program():
    fields = [field for family in FAMILIES.values() for field in vars(family).items()]
    names = sorted({name for field in fields for name in lazy_names(*field)})
    lines = [IMPORTS]
    for field, name in names:
        module, attribute = f"jiuzhang_cli.families.{name}".split(":")
        variable = re.sub(r"\W", "_", f"{field}_{name}")
        lines += [f"import {module}", f"{variable}: {TYPES[field]} = {module}.{attribute}"]
    return "\n".join(lines)


if __name__ == "__main__":
    print(program())
