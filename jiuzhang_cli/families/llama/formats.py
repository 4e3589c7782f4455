"""How Llama, Mistral and SmolLM are spelled: in GGUF files, as tokens, and when they call a tool."""

from typing import Any

from tokenizers import pre_tokenizers

from jiuzhang_cli.checkpoints.gguf.conversion import (
    BIASES,
    DECODER_KEYS,
    DECODER_NAMES,
    Conversion,
    halves_apart,
)
from jiuzhang_cli.checkpoints.tokenizers.rules import (
    CASED_WORD,
    CL100K_WORDS,
    DIGIT,
    PLAIN_WORDS,
    SENTENCEPIECE_BPE,
    SENTENCEPIECE_TOKENS,
    SIGNS_AND_SLASHES,
    SPACE_MARK,
    SPACES,
    TokenizerClass,
    WordRules,
    sentencepiece_decoder,
)
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.text.tools.formats import ID, CallFormat

# Mistral's files say "llama" too.
GGUF = Conversion(
    {"model_type": "llama"},
    DECODER_KEYS,
    DECODER_NAMES,
    restore={"blk.{}.attn_q": halves_apart, "blk.{}.attn_k": halves_apart},
    switches=BIASES,
    also_made_from=("mistral",),
)

LLAMA3_WORDS = WordRules((CL100K_WORDS,), takes_whole_words=True, adds_bos=True)
SMOLLM_WORDS = WordRules((DIGIT, PLAIN_WORDS))
TEKKEN_WORDS = WordRules(
    (rf"{CASED_WORD}|{DIGIT}|{SIGNS_AND_SLASHES}|{SPACES}",), takes_whole_words=True, adds_bos=True
)
# transformers mends the word pattern of Mistral's tokenizers above this size, if `fix_mistral_regex` asks it to.
LARGE_VOCABULARY = 100_000
INFILLING_TOKENS = {
    "prefix_token": "▁<PRE>",
    "middle_token": "▁<MID>",
    "suffix_token": "▁<SUF>",
    "eot_token": "▁<EOT>",
    "fill_token": "<FILL_ME>",
}


def refuse_mended_words(options: Config, vocabulary: int) -> None:
    if vocabulary > LARGE_VOCABULARY:
        options.insist(fix_mistral_regex=False)


def _llama_rules(backend: Any, options: Config) -> None:
    """Put a space before the text, and with `legacy` also after every special token."""
    if not options.get("add_prefix_space", bool, True):
        _sentencepiece_rules(backend, "never", stripped_spaces=0)
    elif options.get("legacy", bool, False):
        _sentencepiece_rules(backend, "always", stripped_spaces=1)
    else:
        _sentencepiece_rules(backend, "first", stripped_spaces=1)


def _code_llama_rules(backend: Any, options: Config) -> None:
    prepend_scheme = "first" if options.get("add_prefix_space", bool, True) else "never"
    _sentencepiece_rules(backend, prepend_scheme, stripped_spaces=1)


def _sentencepiece_rules(backend: Any, prepend_scheme: str, stripped_spaces: int) -> None:
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE_MARK, prepend_scheme=prepend_scheme, split=False)
    backend.decoder = sentencepiece_decoder(stripped_spaces)


# DeepSeek's byte-level models name this class, whose rules would destroy their spaces.
TOKENIZER = TokenizerClass(_llama_rules, SENTENCEPIECE_BPE, SENTENCEPIECE_TOKENS, is_wrong_for_bytes=True)
CODE_TOKENIZER = TokenizerClass(
    _code_llama_rules,
    SENTENCEPIECE_BPE,
    SENTENCEPIECE_TOKENS | INFILLING_TOKENS,
    has_unknown_token=True,
    always_adds=("bos_token",),
)

LLAMA_CALLS = CallFormat(
    opening="<|python_tag|>",
    before_name=('{"name": "', '{"type": "function", "name": "'),
    before_arguments=('", "parameters": ',),
    spelling="json",
    closing=("}",),
    next_opening=None,
    may_skip_opening=True,
    sign="<|start_header_id|>",
    has_text_beside_calls=False,
)
MISTRAL_CALLS = CallFormat(
    opening="[TOOL_CALLS]",
    before_name=("",),
    before_arguments=("[ARGS]", f"[CALL_ID]{ID}[ARGS]"),
    spelling="json",
    closing=("",),
    next_opening="[TOOL_CALLS]",
    has_short_ids=True,
)
MISTRAL_LISTED_CALLS = MISTRAL_CALLS._replace(
    before_name=('[{"name": "', ' [{"name": "', ' {"name": "'),
    before_arguments=('", "arguments": ',),
    closing=("}", f', "id": "{ID}"}}'),
    next_opening=",",
    ending="]",
    system_mark="[SYSTEM_PROMPT]",
)
