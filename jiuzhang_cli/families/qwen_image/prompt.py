"""The prompt inside its fixed template, with a place for each reference, and the encoder that gives its features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.tokenizers.loader import has_tokenizer, load_tokenizer
from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Plain, word_counter
from jiuzhang_cli.engine.buffers import Array, Buffer
from jiuzhang_cli.engine.builder import Builder
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.families.qwen.preprocessor import PLACEHOLDER
from jiuzhang_cli.families.qwen.vision import MERGE
from jiuzhang_cli.families.qwen.vl import POSITION_AXES, Qwen3Vl
from jiuzhang_cli.images.family import PromptKeys
from jiuzhang_cli.images.settings import check_prompt_length
from jiuzhang_cli.models.attention_rules import Segmented
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.decoder import Decoder, block, rotary
from jiuzhang_cli.models.layers import embedding
from jiuzhang_cli.models.picture_layers import Grid
from jiuzhang_cli.models.token_sequence import TokenSequence
from jiuzhang_cli.multimodal.runner import Runner, check_finite, token_rows

SYSTEM_TURN = "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n"
BEFORE_PROMPT = "<|im_start|>user\n"
AFTER_PROMPT = "<|im_end|>\n<|im_start|>assistant\n"
CONTROLS = ("<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", PLACEHOLDER)
FOLDER = "processor"
TOKENIZER_FILE = f"{FOLDER}/tokenizer.json"
SETTINGS_FILE = f"{FOLDER}/tokenizer_config.json"
# diffusers' table of rotary positions ends here.
MOST_TEXT_TOKENS = 8191


class TemplatedPrompt(NamedTuple):
    ids: list[int]  # of the text alone, without the references' placeholders
    encoded: TokenSequence  # as the text encoder reads it
    prefix: TokenSequence  # as the transformer reads it: no system turn, and each image token widened to four latents


class PromptTokenizer:
    def __init__(self, source: Source, encoder: Decoder) -> None:
        """Load the tokenizer. Without its files, count words instead, which is enough to size a request."""
        is_whole = source.find(TOKENIZER_FILE) or (has_tokenizer(source, FOLDER) and source.find(SETTINGS_FILE))
        self.missing_files = [] if is_whole else [TOKENIZER_FILE]
        self.tokenizer = load_tokenizer(source, FOLDER) if is_whole else word_counter(CONTROLS, source.name)
        self.system_tokens = len(self.tokenizer.encode_pieces([SYSTEM_TURN]))
        self._name = source.name
        self._vocabulary = encoder.vocabulary
        self._most_tokens = min(encoder.context, MOST_TEXT_TOKENS)

    def prompt(self, text: str, grids: Sequence[Grid]) -> TemplatedPrompt:
        """Set the text in the template, after references whose sizes in latents are `grids`."""
        ids = self._templated(text, len(grids))
        placeholder = self.tokenizer.token_id(PLACEHOLDER)
        places = [index for index, token in enumerate(ids) if token == placeholder][: len(grids)]
        if max(ids) >= self._vocabulary or len(places) < len(grids):
            raise ModelError(f"{self._name}: the tokenizer does not fit the text encoder.")
        merged_grids = tuple((height // MERGE, width // MERGE) for height, width in grids)
        encoded = TokenSequence.around(places, len(ids), merged_grids)
        runs = encoded.runs
        return TemplatedPrompt(
            ids=[token for index, token in enumerate(ids) if index not in places],
            encoded=encoded,
            prefix=TokenSequence((runs[0] - self.system_tokens, *runs[1:]), tuple(grids)),
        )

    def keys(self, prompt: TemplatedPrompt) -> PromptKeys:
        """Find the user's own tokens. They end the last run of text, but for what the template puts after them."""
        opening = len(self.tokenizer.encode_pieces([_opening(len(prompt.prefix.grids))])) - len(prompt.prefix.grids)
        closing = len(self.tokenizer.encode_pieces([AFTER_PROMPT]))
        own_ids = prompt.ids[opening:-closing]
        return PromptKeys(self.tokenizer, dict(enumerate(own_ids, len(prompt.prefix) - closing - len(own_ids))))

    def _templated(self, text: str, references: int) -> list[int]:
        """Tokenise the text in its template.

        A control token that is spelled in the text stays text. An empty text becomes a space, as in diffusers.
        """
        ids = self.tokenizer.encode_pieces([_opening(references), Plain(text or " "), AFTER_PROMPT], self._most_tokens)
        check_prompt_length(len(ids), self._most_tokens)
        return ids


def _opening(references: int) -> str:
    """Write the part of the template that comes before the user's text."""
    places = [f"<image{number}><|vision_start|>{PLACEHOLDER}<|vision_end|>" for number in range(1, references + 1)]
    return SYSTEM_TURN + BEFORE_PROMPT + " ".join(places)


def text_features(
    runner: Runner, plan: Plan, prompt: TemplatedPrompt, vision_features: Sequence[Buffer], system_tokens: int
) -> Buffer:
    """Encode a prompt, and return the features of its text after the system turn.

    The references' features are left out, since their latents replace them.
    """
    sequence = prompt.encoded
    inputs: dict[str, Array] = {"ids": np.array([prompt.ids], np.int64), "positions": sequence.positions(centred=False)}
    if vision_features:
        inputs["images"] = vision_features[0]
    for layer, early_features in enumerate(vision_features[1:]):
        if f"deepstack.{layer}" in plan.pond:  # an encoder may have fewer layers than the tower has outputs
            inputs[f"deepstack.{layer}"] = _at_image_places(runner, early_features, sequence)
    features = runner.run(plan, **inputs)["features"]
    check_finite(features, "text encoder")
    pieces = [token_rows(features, max(start, system_tokens), end) for start, end in sequence.text_spans]
    return runner.joined(pieces, (1, prompt.prefix.text_tokens, features.shape[-1]))


def _at_image_places(runner: Runner, features: Buffer, sequence: TokenSequence) -> Buffer:
    """Spread the pictures' features over the whole sequence, with zeros where it has text."""
    spread = runner.zeros((1, len(sequence), features.shape[-1]))
    start = 0
    for image in sequence.images:
        end = start + image.end - image.start
        token_rows(spread, image.start, image.end).write(token_rows(features, start, end))
        start = end
    return spread


@dataclass(frozen=True)
class TextEncoder:
    decoder: Decoder
    axes: tuple[int, ...]  # for each RoPE frequency, the position axis that turns it

    # The features are the last layer's output, before the final norm.
    unread = ("lm_head.weight", "model.language_model.norm.weight")

    @classmethod
    def read(cls, config: Config) -> "TextEncoder":
        config.insist(model_type="qwen3_vl")
        model = Qwen3Vl.read(config)
        return cls(model.decoder, model.axes)

    def plan(self, sequence: TokenSequence, deepstack: int) -> Plan:
        """Plan the encoding of a sequence, in which the vision tower's final features stand in for each picture.

        The tower's `deepstack` earlier features, which are zero at the text, are added after as many of the first
        layers. A plan for text alone also runs any shorter text.
        """
        c = self.decoder
        plan = Builder("text_encoder", "text_encoder", c.dtype, text=sequence.text_tokens, tokens=len(sequence))
        w = plan.root.model.language_model
        ids = plan.input("ids", 1, "text", dtype="int64")
        x = embedding(w.embed_tokens, ids, c.vocabulary, c.width)
        if sequence.grids:
            x = sequence.interleaved(w.sequence, x, plan.input("images", 1, sequence.image_tokens, c.width))
        positions = plan.input("positions", 1, "tokens", POSITION_AXES, dtype="int64")
        angles = rotary(w, positions, c, self.axes)
        for layer in range(c.layers):
            x = block(w.layers[layer], x, angles, Segmented(), c, layer)
            if layer < deepstack:
                x = x + plan.input(f"deepstack.{layer}", 1, len(sequence), c.width)
        return plan.finish(features=x)
