"""A tokenizer for sizing a run of a model whose vocabulary is not at hand."""

from collections.abc import Sequence

import tokenizers

from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer


def word_counter(controls: Sequence[str], origin: str) -> Tokenizer:
    """Make a tokenizer for sizing a run of a model whose vocabulary is not at hand.

    Each word, run of punctuation and control token is one token. The ids mean nothing.
    """
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"word": 0}, unk_token="word"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.add_special_tokens(list(controls))
    return Tokenizer(backend, {}, (), origin)
