"""A picture's prompt as a user's turn in its text encoder's chat template."""

from collections.abc import Sequence
from os.path import commonprefix

from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.tokenizers.chat import load_chat_template
from jiuzhang_cli.checkpoints.tokenizers.loader import has_tokenizer, load_tokenizer
from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.images.family import PromptKeys
from jiuzhang_cli.images.settings import check_prompt_length

FOLDER = "tokenizer"
USUAL_TEMPLATE_TOKENS = 8


def prompt_tokenizer(
    source: Source, vocabulary: int, most_tokens: int, thinks: bool
) -> "PromptTokenizer | PromptEstimator":
    """Load the checkpoint's tokenizer, if it has one. `thinks` is the template's `enable_thinking`."""
    if has_tokenizer(source, FOLDER):
        return PromptTokenizer(source, vocabulary, most_tokens, thinks)
    return PromptEstimator(most_tokens)


class PromptEstimator:
    """Counts a token for each word, so that a dry run needs no vocabulary."""

    missing_files: Sequence[str] = (f"{FOLDER}/tokenizer.json",)
    padding = 0

    def __init__(self, most_tokens: int) -> None:
        self._most_tokens = most_tokens

    def ids(self, text: str) -> list[int]:
        return [0] * min(len(text.split()) + USUAL_TEMPLATE_TOKENS, self._most_tokens)

    def keys(self, ids: list[int], start: int = 0) -> None:
        return None


class PromptTokenizer:
    missing_files: Sequence[str] = ()

    def __init__(self, source: Source, vocabulary: int, most_tokens: int, thinks: bool) -> None:
        self.tokenizer = load_tokenizer(source, FOLDER)
        settings = source.config(f"{FOLDER}/tokenizer_config.json", optional=True)
        settings.insist(padding_side="right")
        template = load_chat_template(source, FOLDER)
        if template is None:
            raise source.lacks(f"{FOLDER}/chat_template.jinja")
        padding = self.tokenizer.token_id(self.tokenizer.special_tokens.get("pad_token", ""))
        if padding is None:
            raise settings.fault("pad_token is missing")
        self.padding = padding
        self._template = template
        self._variables = {"enable_thinking": thinks} if template.uses("enable_thinking") else {}
        self._name = source.name
        self._vocabulary = vocabulary
        self._most_tokens = most_tokens

    def ids(self, text: str) -> list[int]:
        """Tokenise a prompt in its template. Refuse a long one, which diffusers cuts with the template's ending."""
        messages = [{"role": "user", "content": text}]
        ids = self._template.encode(self.tokenizer, messages, self._variables, most_tokens=self._most_tokens)
        check_prompt_length(len(ids), self._most_tokens)
        if max(self.padding, *ids) >= self._vocabulary:
            raise ModelError(f"{self._name}: the tokenizer does not fit the text encoder.")
        return ids

    def keys(self, ids: list[int], start: int = 0) -> PromptKeys:
        """Find the user's own tokens among the denoiser's keys, in which the prompt has this `start`.

        They lie between the opening and the closing that an empty prompt has too.
        """
        empty = self.ids("")
        opening = len(commonprefix([ids, empty]))
        closing = len(commonprefix([ids[opening:][::-1], empty[opening:][::-1]]))
        return PromptKeys(self.tokenizer, {start + index: ids[index] for index in range(opening, len(ids) - closing)})
