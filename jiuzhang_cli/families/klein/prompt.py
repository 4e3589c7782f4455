"""The prompt as a user's turn in the text encoder's chat template."""

from collections.abc import Sequence
from os.path import commonprefix

import numpy as np

from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.tokenizers.chat import load_chat_template
from jiuzhang_cli.checkpoints.tokenizers.loader import has_tokenizer, load_tokenizer
from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.families.klein.text_encoder import TOKENS
from jiuzhang_cli.images.family import PromptKeys
from jiuzhang_cli.images.settings import check_prompt_length

FOLDER = "tokenizer"


def prompt_tokenizer(source: Source, vocabulary: int) -> "PromptTokenizer | PromptEstimator":
    return PromptTokenizer(source, vocabulary) if has_tokenizer(source, FOLDER) else PromptEstimator()


class PromptEstimator:
    """For a dry run with no vocabulary. Every prompt is padded to one length, so its words change no size."""

    missing_files: Sequence[str] = (f"{FOLDER}/tokenizer.json",)

    def ids(self, text: str) -> list[int]:
        return [0] * min(len(text.split()) + 1, TOKENS)

    def padded(self, ids: list[int]) -> np.ndarray:
        return np.zeros((1, TOKENS), np.int64)

    def keys(self, ids: list[int]) -> None:
        return None


class PromptTokenizer:
    missing_files: Sequence[str] = ()

    def __init__(self, source: Source, vocabulary: int) -> None:
        self.tokenizer = load_tokenizer(source, FOLDER)
        settings = source.config(f"{FOLDER}/tokenizer_config.json", optional=True)
        settings.insist(padding_side="right")
        template = load_chat_template(source, FOLDER)
        if template is None:
            raise source.lacks(f"{FOLDER}/chat_template.jinja")
        padding = self.tokenizer.token_id(self.tokenizer.special_tokens.get("pad_token", ""))
        if padding is None:
            raise settings.fault("pad_token is missing")
        self._template = template
        self._variables = {"enable_thinking": False} if template.uses("enable_thinking") else {}
        self._padding = padding
        self._name = source.name
        self._vocabulary = vocabulary

    def ids(self, text: str) -> list[int]:
        """Where diffusers would cut the prompt, and the template's ending with it, this refuses."""
        messages = [{"role": "user", "content": text}]
        ids = self._template.encode(self.tokenizer, messages, self._variables, most_tokens=TOKENS)
        check_prompt_length(len(ids), TOKENS)
        if max(self._padding, *ids) >= self._vocabulary:
            raise ModelError(f"{self._name}: the tokenizer does not fit the text encoder.")
        return ids

    def padded(self, ids: list[int]) -> np.ndarray:
        return np.array([ids + [self._padding] * (TOKENS - len(ids))], np.int64)

    def keys(self, ids: list[int]) -> PromptKeys:
        """The user's own tokens lie between the opening and the closing that an empty prompt has too."""
        empty = self.ids("")
        opening = len(commonprefix([ids, empty]))
        closing = len(commonprefix([ids[opening:][::-1], empty[opening:][::-1]]))
        return PromptKeys(self.tokenizer, {key: ids[key] for key in range(opening, len(ids) - closing)})
