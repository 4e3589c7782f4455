"""What a family of models declares about itself, as `FAMILY` in its folder's `__init__.py`.

Every command reads every descriptor, so a descriptor imports nothing but this file. It points to its code by name.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

# The name of something in a family's folder, such as "name.configs:read". `registry.resolve` imports it on first use.
Lazy = str

BUNDLED = Path(__file__).parents[1] / "assets"


class ModelType(NamedTuple):
    """What one `model_type` of a config.json can do. Anything that it cannot do is left empty."""

    text: Lazy = ""  # reads its config as a `TextArchitecture`
    encoder: Lazy = ""  # reads its config as an `Encoder`, for embeddings or ranks
    assistant: Lazy = ""  # reads its config as a head that drafts for another model
    prompter: Lazy = ""  # a `Prompter`, if it has no chat template
    picture_prompter: Lazy = ""  # a `Prompter` for chats that hold pictures
    tokenizer: str = ""  # the class that transformers gives it, where its files name none
    overrules_tokenizer: bool = False  # whether it gets that class even where its files name another
    check_tokenizer: Lazy = ""  # refuses more of tokenizer_config.json, given that and the vocabulary's size
    stop_tokens: tuple[str, ...] = ()  # that end its turn, and that its configs may not list
    generation_keys: tuple[str, ...] = ()  # its own in generation_config.json, which the text loop leaves to it
    oracle_names: Lazy = ""  # for `--against`: a map from its layers' names to those that transformers gives them
    oracle_pictures: Lazy = ""  # for `--against`: makes transformers' inputs for a prompt that holds pictures


class Published(NamedTuple):
    """The checkpoint that an alias stands for."""

    source: str | Path  # a hub id, or a bundled folder
    kind: Literal["text", "embedding", "rank", "image", "both"]
    nbytes: int  # of the default files
    licence: str
    parts: tuple[str, ...] = ()  # the folders that hold a pipeline's weights
    draft: str = ""  # the alias of a small model that guesses ahead for it
    onnx: str = ""  # for `jz bench`: the hub id of its ONNX files, if that is another


class Pipeline(NamedTuple):
    """One kind of checkpoint that draws pictures."""

    title: str
    alias: str  # a model of this kind, for messages to suggest
    family: Lazy  # its `ImageFamily`
    oracle: Lazy = ""  # its `Oracle`, if diffusers can run it


class FileKind(NamedTuple):
    """A picture model, or its denoiser alone, in one file with no configs."""

    marker: str  # a tensor that no other kind of model has
    open: Lazy  # takes the model's name, its tensors, any `config` option and a `Note`, and returns a `Source`
    formats: tuple[Literal["safetensors", "gguf", "pickle"], ...] = ("safetensors", "gguf")


@dataclass(frozen=True, eq=False)
class Family:
    title: str
    model_types: Mapping[str, ModelType] = field(default_factory=dict)
    pictures: Mapping[str, Pipeline] = field(default_factory=dict)  # by diffusers' class, or else by model_type
    single_file: FileKind | None = None
    gguf: Mapping[str, Lazy] = field(default_factory=dict)  # a `Conversion` for each `general.architecture`
    word_rules: Mapping[str, Lazy] = field(default_factory=dict)  # a `WordRules` for each `tokenizer.ggml.pre`
    tokenizers: Mapping[str, Lazy] = field(default_factory=dict)  # a `TokenizerClass` by transformers' name for it
    call_formats: tuple[Lazy, ...] = ()  # each `CallFormat` in which its templates write a tool's call
    channels: Mapping[str, Lazy] = field(default_factory=dict)  # a `ChannelFormat`, by a text that its templates hold
    # Templates for chats with tools, each by a text that marks a checkpoint's own template as needing it.
    tool_templates: Mapping[str, Lazy] = field(default_factory=dict)
    aliases: Mapping[str, Published] = field(default_factory=dict)
    option_help: Mapping[str, str] = field(default_factory=dict)  # what it adds to the help of a picture's options
    builds_on: tuple[str, ...] = ()  # the folders of the families whose code and names it uses
