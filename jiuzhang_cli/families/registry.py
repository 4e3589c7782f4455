"""The list of families, and what the rest of the package looks up in their descriptors."""

from collections.abc import Callable, Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TypeVar

from jiuzhang_cli.families.family import Family, Lazy, ModelType

T = TypeVar("T")

# A new family is a folder beside this file, and a line here.
FOLDERS = (
    "llama",
    "qwen",
    "gemma",
    "hunyuan",
    "phi",
    "ministral",
    "gpt2",
    "gpt_oss",
    "bert",
    "nomic",
    "stable_diffusion",
    "sticker",
    "qwen_image",
    "klein",
    "z_image",
    "hunyuan_image",
)


def resolve(name: Lazy) -> Any:
    """Import what a descriptor names."""
    return resolve_name(f"{__package__}.{name}")


def file_of(name: Lazy) -> Path:
    """Find the source file of what a descriptor names, without importing it."""
    return Path(__file__).parent.joinpath(*name.partition(":")[0].split(".")).with_suffix(".py")


FAMILIES: dict[str, Family] = {folder: resolve(f"{folder}:FAMILY") for folder in FOLDERS}


def merged(table_of: Callable[[Family], Mapping[str, T]]) -> dict[str, T]:
    """Join one of the descriptors' tables across all families."""
    return {key: value for family in FAMILIES.values() for key, value in table_of(family).items()}


MODEL_TYPES = merged(lambda family: family.model_types)
PIPELINES = merged(lambda family: family.pictures)
GGUF_ARCHITECTURES = merged(lambda family: family.gguf)
WORD_RULES = merged(lambda family: family.word_rules)
TOKENIZERS = merged(lambda family: family.tokenizers)
CHANNEL_FORMATS = merged(lambda family: family.channels)
TOOL_TEMPLATES = merged(lambda family: family.tool_templates)
PUBLISHED = merged(lambda family: family.aliases)
FILE_KINDS = [family.single_file for family in FAMILIES.values() if family.single_file]
CALL_FORMATS = [name for family in FAMILIES.values() for name in family.call_formats]

TEXT_ARCHITECTURES = {name: kind.text for name, kind in MODEL_TYPES.items() if kind.text}
ENCODERS = {name: kind.encoder for name, kind in MODEL_TYPES.items() if kind.encoder}
ASSISTANTS = {name: kind.assistant for name, kind in MODEL_TYPES.items() if kind.assistant}


def model_type(name: str) -> ModelType:
    """Return what is declared of a `model_type`. An unknown one can do nothing."""
    return MODEL_TYPES.get(name, ModelType())


def with_family_help(option: str, text: str) -> str:
    """Follow the help of a picture's option with what each family says of it."""
    added = [family.option_help[option] for family in FAMILIES.values() if option in family.option_help]
    return " ".join([text, *added])


def family_of_type(name: str) -> Family:
    return next(family for family in FAMILIES.values() if name in family.model_types)
