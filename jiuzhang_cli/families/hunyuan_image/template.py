"""The order of a request's pieces, each of which is tokenised alone, and the built-in system prompts.

instruct:  <|startoftext|> [system "\\n\\n"] "User: " references prompt "\\n\\nAssistant: " reasoning <answer> target
pretrain:  <|startoftext|> [system] references prompt reasoning target
reference: <boi> size ratio <timestep> {latents <joint_img_sep> features} <eoi>
target:    <boi> size ratio <timestep> [<guidance>] [<timestep_r>] {latents}

Each span in braces sees all of itself. The rest is causal.
"""

import ast
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer
from jiuzhang_cli.errors import ModelError, UsageError
from jiuzhang_cli.families.hunyuan_image.backbone import Backbone
from jiuzhang_cli.families.hunyuan_image.sequence import STEPS, TokenSequence, buckets
from jiuzhang_cli.families.hunyuan_image.vae import SCALE
from jiuzhang_cli.families.hunyuan_image.vocabulary import Vocabulary
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.picture_layers import Grid
from jiuzhang_cli.units import LARGEST_SIDE, Size

GENERATION_FILE = "generation_config.json"
# What a config alone is sized with. A real run needs the file, since only it tells Instruct from the base model.
ASSUMED_GENERATION = {"sequence_template": "pretrain", "diff_infer_steps": 50, "diff_guidance_scale": 5.0}
ASSUMED_DISTILLED = {"sequence_template": "instruct", "diff_infer_steps": 8, "diff_guidance_scale": 2.5}


class ReferenceShape(NamedTuple):
    size: Size  # the bucket in which the VAE sees it
    patches: Grid  # in which the vision tower sees it
    padding: int  # the tower's tokens past those


def latent_grid(size: Size) -> Grid:
    width, height = size
    return height // SCALE, width // SCALE


class Template:
    def __init__(self, source: Source, config: Config, backbone: Backbone, tokenizer: Tokenizer | None) -> None:
        self.source = source
        self.backbone = backbone
        self.vocabulary = Vocabulary(source, tokenizer, backbone.vocabulary, backbone.context)
        assumed = ASSUMED_DISTILLED if backbone.is_distilled else ASSUMED_GENERATION
        self.generation = source.config(GENERATION_FILE, optional=True).over(**assumed)
        kind = self.generation.get("sequence_template", str)
        if kind not in ("pretrain", "instruct"):
            raise self.generation.unsupported("sequence_template")
        self.is_instruct = kind == "instruct"
        self.base_size = config.size("image_base_size", 1024, LARGEST_SIDE // 2)
        if self.base_size % (STEPS * SCALE):
            raise config.fault(f"image_base_size must be a multiple of {STEPS * SCALE}")
        self.square = (self.base_size, self.base_size)
        self.buckets = buckets(self.base_size, with_extras=self.is_instruct)

    def opening(self, system: str | None, references: Sequence[ReferenceShape], prompt: str) -> TokenSequence:
        """Lay out all that comes before the model's turn. With no `system`, use the checkpoint's own."""
        vocabulary = self.vocabulary
        sequence = TokenSequence()
        sequence.add(vocabulary.token("|startoftext|"))
        system_ids = self._built_in_system if system is None else vocabulary.with_reasoning_tags(system.strip())
        sequence.add(*system_ids)
        if system_ids:
            self._add_if_instruct(sequence, "\n\n")
        self._add_if_instruct(sequence, "User: ")
        for reference in references:
            self._add_reference(sequence, reference)
            self.check_length(len(sequence))
        sequence.add_guided(vocabulary.plain(prompt))
        self._add_if_instruct(sequence, "\n\n", "Assistant: ")
        return sequence

    def add_reasoning(self, sequence: TokenSequence, sections: Mapping[str, list[int]]) -> None:
        """Append each section's ids, between its pair of tags."""
        for tag, ids in sections.items():
            sequence.add(self.vocabulary.token(tag))
            sequence.add_guided(ids)
            sequence.add(self.vocabulary.token(f"/{tag}"))

    def add_target(self, sequence: TokenSequence, size: Size) -> None:
        """Append the picture to draw.

        The tokens with which the publisher closes it are left out, as nothing sees them.
        """
        sequence.add(*self.before_ratio(), self.ratio_token(size))
        sequence.add(*map(self.vocabulary.token, self.backbone.leading_tokens))
        start = len(sequence)
        sequence.add_grid(self.vocabulary.token("img"), latent_grid(size))
        sequence.end_block(start)

    def before_ratio(self) -> list[int]:
        """Return the tokens between the reasoning and the target's ratio."""
        answer = [self.vocabulary.token("answer")] if self.is_instruct else []
        return [*answer, *self._picture_start()]

    def ratio_token(self, size: Size) -> int:
        return self.vocabulary.token(f"img_ratio_{self.buckets.index(size)}")

    def check_length(self, tokens: int) -> None:
        context = self.backbone.context
        if tokens > context:
            raise UsageError(
                f"The prompt and its pictures are at least {tokens} tokens, and the model's context is {context}. "
                "Shorten it, or give fewer of `image`."
            )

    @cached_property
    def _built_in_system(self) -> list[int]:
        return self.vocabulary.trusted(built_in_system_prompt(self.source, self.generation).strip())

    def _add_if_instruct(self, sequence: TokenSequence, *pieces: str) -> None:
        if self.is_instruct:
            for piece in pieces:
                sequence.add(*self.vocabulary.plain(piece))

    def _picture_start(self) -> list[int]:
        return [self.vocabulary.token("boi"), self.vocabulary.token(f"img_size_{self.base_size}")]

    def _add_reference(self, sequence: TokenSequence, reference: ReferenceShape) -> None:
        token = self.vocabulary.token
        sequence.add(*self._picture_start(), self.ratio_token(reference.size), token("timestep"))
        start = len(sequence)
        sequence.add_grid(token("img"), latent_grid(reference.size))
        sequence.add(token("joint_img_sep"))
        sequence.add_grid(token("img"), reference.patches)
        sequence.add(*[token("img")] * reference.padding)
        sequence.end_block(start)
        sequence.add(token("eoi"))


# The built-in system prompts exist only in this file of the checkpoint, which is parsed and never run.
SYSTEM_FILE = "system_prompt.py"
# For each value of `use_system_prompt`, the constant that holds it.
SYSTEM_PROMPTS = {
    "en_unified": "unified_system_prompt_en",
    "en_vanilla": "t2i_system_prompt_en_vanilla",
    "en_recaption": "t2i_system_prompt_en_recaption",
    "en_think_recaption": "t2i_system_prompt_en_think_recaption",
}
# The published file is a twentieth of this, and parsing takes hundreds of bytes a character.
MOST_PARSED_BYTES = 400_000
SYSTEM_ADVICE = "Pass `system` with your own text, or with an empty one for none"


def built_in_system_prompt(source: Source, generation: Config) -> str:
    """Return the system prompt that the generation config names, which may be empty."""
    name = generation.get("use_system_prompt", str, "None")
    if name == "None":
        return ""
    if name not in SYSTEM_PROMPTS:
        raise generation.fault(f"use_system_prompt = {name[:40]!r} is not supported. {SYSTEM_ADVICE}")
    path = source.find(SYSTEM_FILE)
    if path is None:
        raise ModelError(f"{source.name} has no {SYSTEM_FILE}, which holds its system prompt. {SYSTEM_ADVICE}.")
    if path.stat().st_size > MOST_PARSED_BYTES:
        raise ModelError(
            f"{source.name}/{SYSTEM_FILE} is over {MOST_PARSED_BYTES:,} bytes, too large to parse. {SYSTEM_ADVICE}."
        )
    prompt = string_constant(source.text(SYSTEM_FILE), SYSTEM_PROMPTS[name])
    if prompt is None:
        raise ModelError(
            f"{source.name}/{SYSTEM_FILE} does not set {SYSTEM_PROMPTS[name]} to a plain string. {SYSTEM_ADVICE}."
        )
    return prompt


def string_constant(code: str, name: str) -> str | None:
    """Find the string that the code assigns to this name. Return None if it does anything else to the name."""
    try:
        with warnings.catch_warnings(action="ignore"):  # such as of a backslash that escapes nothing
            module = ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    names = (node for node in ast.walk(module) if isinstance(node, ast.Name) and node.id == name)
    if sum(not isinstance(node.ctx, ast.Load) for node in names) != 1:
        return None
    for statement in module.body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=target)], value=ast.Constant(value=str(text))) if target == name:
                return text
    return None
