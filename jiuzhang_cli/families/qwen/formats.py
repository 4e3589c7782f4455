"""How Qwen's models cut text into tokens, and how they write a call."""

from functools import partial
from typing import Any

from tokenizers import Regex, decoders, normalizers, pre_tokenizers

from jiuzhang_cli.checkpoints.tokenizers.rules import (
    END_OF_TEXT,
    TokenizerClass,
    WordRules,
)
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.text.tools.formats import CallFormat

QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Combining marks count as letters.
QWEN35_PATTERN = QWEN2_PATTERN.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
QWEN2_WORDS = WordRules((QWEN2_PATTERN,))
QWEN35_WORDS = WordRules((QWEN35_PATTERN,))
TOKENS = {"eos_token": END_OF_TEXT, "unk_token": END_OF_TEXT, "pad_token": END_OF_TEXT}


def _text_rules(backend: Any, options: Config, pattern: str = QWEN2_PATTERN) -> None:
    words = pre_tokenizers.Split(Regex(pattern), behavior="isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=options.get("add_prefix_space", bool, False), use_regex=False)
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    backend.decoder = decoders.ByteLevel()


QWEN2_TOKENIZER = TokenizerClass(_text_rules, default_tokens=TOKENS, reads_vocab_json=True, resets_special_tokens=True)
QWEN35_TOKENIZER = TokenizerClass(
    partial(_text_rules, pattern=QWEN35_PATTERN), default_tokens=TOKENS, reads_vocab_json=True
)

JSON_CALLS = CallFormat(
    opening="<tool_call>",
    before_name=('\n{"name": "', '{"name": "'),
    before_arguments=('", "arguments": ',),
    spelling="json",
    closing=("}\n</tool_call>", "}</tool_call>"),
    next_opening="<tool_call>",
    result_marks=("<tool_response>", "</tool_response>"),
)
TAGGED_CALLS = JSON_CALLS._replace(
    before_name=("\n<function=",), before_arguments=(">\n",), spelling="tags", closing=("</function>\n</tool_call>",)
)
