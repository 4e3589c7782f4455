"""Prompts as Stable Diffusion's text encoder takes them: in padded chunks of 77 tokens."""

from itertools import count, takewhile
from typing import Any

from tokenizers import Regex, decoders, normalizers, pre_tokenizers

from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.tokenizers.loader import load_tokenizer
from jiuzhang_cli.checkpoints.tokenizers.rules import (
    END_OF_TEXT,
    TokenizerClass,
)
from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.families.stable_diffusion.clip import CONTEXT
from jiuzhang_cli.models.config import Config

CLIP_WORDS = r"<\|(?:start|end)oftext\|>|'(?:[stmd]|re|ve|ll)|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"


def _clip_rules(backend: Any, options: Config) -> None:
    single_spaces = normalizers.Replace(Regex(r"\s+"), " ")
    words = pre_tokenizers.Split(Regex(CLIP_WORDS), behavior="removed", invert=True)
    backend.normalizer = normalizers.Sequence([normalizers.NFC(), single_spaces, normalizers.Lowercase()])
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    backend.decoder = decoders.ByteLevel()


TOKENIZER = TokenizerClass(
    _clip_rules,
    {"end_of_word_suffix": "</w>"},
    {"eos_token": END_OF_TEXT, "unk_token": END_OF_TEXT, "pad_token": END_OF_TEXT, "bos_token": "<|startoftext|>"},
    reads_vocab_json=True,
    has_unknown_token=True,
    always_adds=("bos_token", "eos_token"),
)


class ClipTokenizer:
    def __init__(self, source: Source, vocabulary: int, folder: str = "tokenizer") -> None:
        """Load the tokenizer for a text encoder whose table of embeddings has `vocabulary` rows."""
        # diffusers pads a prompt to `model_max_length`, on the `padding_side`.
        options = source.config(f"{folder}/tokenizer_config.json", optional=True)
        options.insist(padding_side="right")
        if options.get("model_max_length", float, float(CONTEXT)) < CONTEXT:
            raise options.unsupported("model_max_length")
        self._origin = source.name
        self._vocabulary = vocabulary
        self.tokenizer = load_tokenizer(source, folder, "CLIPTokenizer")
        # The ids in CLIP's own config.json are wrong, so these come from the tokenizer.
        self._start = self._special_id("bos_token")
        self._end = self._special_id("eos_token")
        self._pad = self._special_id("pad_token")

    def encode(self, text: str, most_tokens: int) -> list[int]:
        """Encode a text with no start or end token. Refuse one that is far past `most_tokens`."""
        ids = set(self.tokenizer.encode(text, add_special_tokens=False, most_tokens=most_tokens))
        for spelling, index in self.tokenizer.added_tokens.items():
            if index in ids:
                text = text.replace(spelling, self._all_vectors(spelling))
        expanded = self.tokenizer.encode(text, add_special_tokens=False, most_tokens=most_tokens)
        if max(expanded, default=0) >= self._vocabulary:
            raise ModelError(f"{self._origin}: the tokenizer does not fit the text encoder, which has fewer tokens.")
        return expanded

    def padded(self, ids: list[int]) -> list[int]:
        """Make one chunk of 77 tokens."""
        enclosed = [self._start, *ids, self._end]
        return enclosed + [self._pad] * (CONTEXT - len(enclosed))

    def _special_id(self, name: str) -> int:
        index = self.tokenizer.added_tokens.get(self.tokenizer.special_tokens.get(name, ""))
        if index is None or index >= self._vocabulary:
            raise ModelError(f"{self._origin}: the tokenizer does not fit the text encoder, which lacks its {name}.")
        return index

    def _all_vectors(self, spelling: str) -> str:
        """Expand a textual inversion's first token into all of its tokens, as diffusers does.

        One of several vectors is stored as the tokens `<cat>`, `<cat>_1`, `<cat>_2` and so on.
        """
        numbered = (f"{spelling}_{number}" for number in count(1))
        further = takewhile(lambda token: token in self.tokenizer.added_tokens, numbered)
        return " ".join([spelling, *further])
