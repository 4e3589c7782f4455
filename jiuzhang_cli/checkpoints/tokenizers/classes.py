"""transformers' tokenizer classes: which one a checkpoint gets, and what each does to the files.

Every class but the generic one takes only the vocabulary and the merges from the files, and has its own rules for
cutting text into words and for joining tokens. So the class can change the ids even when there is a tokenizer.json.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from tokenizers import Regex, decoders, normalizers, pre_tokenizers

from jiuzhang_cli.families.registry import model_type
from jiuzhang_cli.models.config import Config

GENERIC = "TokenizersBackend"
GENERIC_NAMES = (GENERIC, "PreTrainedTokenizer", "PythonBackend", "BloomTokenizer")

END_OF_TEXT = "<|endoftext|>"
SPACE_MARK = "▁"
QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Combining marks count as letters.
QWEN35_WORDS = QWEN2_WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
CLIP_WORDS = r"<\|(?:start|end)oftext\|>|'(?:[stmd]|re|ve|ll)|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"


class TokenizerClass(NamedTuple):
    # Sets the normaliser, pre-tokenizer and decoder of a `tokenizers.Tokenizer`. The generic class keeps the file's.
    set_text_rules: Callable[[Any, Config], None] | None = None
    model_options: Mapping[str, Any] = {}
    default_tokens: Mapping[str, str | None] = {}
    reads_vocab_json: bool = False  # with merges.txt, where there is no tokenizer.json
    has_unknown_token: bool = False  # whether a character outside the vocabulary becomes `unk_token`
    resets_special_tokens: bool = False  # whether special tokens lose flags such as `lstrip`
    always_adds: tuple[str, ...] = ()  # of `bos_token` and `eos_token`, whatever the files say
    model: str = "BPE"  # the kind of vocabulary that it needs
    pair_frame: str = ""  # of an encoder: what goes around a pair of texts, whatever the files say


def bert_rules(backend: Any, options: Config) -> None:
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=options.get("tokenize_chinese_chars", bool, True),
        strip_accents=options.get("strip_accents", bool) if "strip_accents" in options else None,
        lowercase=options.get("do_lower_case", bool, True),
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()


def xlm_roberta_rules(backend: Any, options: Config) -> None:
    """Apply XLM-RoBERTa's rules, which keep no normaliser of the file but SentencePiece's table of characters."""
    stored = backend.normalizer
    rules: Any = stored if isinstance(stored, normalizers.Sequence) else [stored]
    backend.normalizer = next((rule for rule in rules if isinstance(rule, normalizers.Precompiled)), None)
    prepend_scheme = "always" if options.get("add_prefix_space", bool, True) else "never"
    marking = pre_tokenizers.Metaspace(SPACE_MARK, prepend_scheme=prepend_scheme)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), marking])
    backend.decoder = decoders.Metaspace(SPACE_MARK, prepend_scheme=prepend_scheme)


def _gpt2_rules(backend: Any, options: Config) -> None:
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=options.get("add_prefix_space", bool, False))
    backend.decoder = decoders.ByteLevel()


def _qwen2_rules(backend: Any, options: Config, pattern: str = QWEN2_WORDS) -> None:
    words = pre_tokenizers.Split(Regex(pattern), behavior="isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=options.get("add_prefix_space", bool, False), use_regex=False)
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    backend.decoder = decoders.ByteLevel()


def _clip_rules(backend: Any, options: Config) -> None:
    single_spaces = normalizers.Replace(Regex(r"\s+"), " ")
    words = pre_tokenizers.Split(Regex(CLIP_WORDS), behavior="removed", invert=True)
    backend.normalizer = normalizers.Sequence([normalizers.NFC(), single_spaces, normalizers.Lowercase()])
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    backend.decoder = decoders.ByteLevel()


def _llama_rules(backend: Any, options: Config) -> None:
    """A space goes before the text, and with `legacy` also after every special token."""
    if not options.get("add_prefix_space", bool, True):
        _sentencepiece_rules(backend, "never", stripped_spaces=0)
    elif options.get("legacy", bool, False):
        _sentencepiece_rules(backend, "always", stripped_spaces=1)
    else:
        _sentencepiece_rules(backend, "first", stripped_spaces=1)


def _code_llama_rules(backend: Any, options: Config) -> None:
    prepend_scheme = "first" if options.get("add_prefix_space", bool, True) else "never"
    _sentencepiece_rules(backend, prepend_scheme, stripped_spaces=1)


def _gemma_rules(backend: Any, options: Config) -> None:
    """No space is added, and a text is not cut into words."""
    backend.normalizer = normalizers.Replace(" ", SPACE_MARK)
    backend.decoder = sentencepiece_decoder(stripped_spaces=0)


def _sentencepiece_rules(backend: Any, prepend_scheme: str, stripped_spaces: int) -> None:
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE_MARK, prepend_scheme=prepend_scheme, split=False)
    backend.decoder = sentencepiece_decoder(stripped_spaces)


def sentencepiece_decoder(stripped_spaces: int) -> Any:
    joining = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*joining, decoders.Strip(" ", left=stripped_spaces)])


SENTENCEPIECE_BPE = {"fuse_unk": True, "byte_fallback": True}
LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
GEMMA_TOKENS = {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")}
INFILLING_TOKENS = {
    "prefix_token": "▁<PRE>",
    "middle_token": "▁<MID>",
    "suffix_token": "▁<SUF>",
    "eot_token": "▁<EOT>",
    "fill_token": "<FILL_ME>",
}
GPT2_TOKENS = {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT, "unk_token": END_OF_TEXT, "pad_token": None}
QWEN2_TOKENS = {"eos_token": END_OF_TEXT, "unk_token": END_OF_TEXT, "pad_token": END_OF_TEXT}
BERT_TOKENS = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}
ROBERTA_TOKENS = LLAMA_TOKENS | {"sep_token": "</s>", "cls_token": "<s>", "pad_token": "<pad>", "mask_token": "<mask>"}

CLASSES = {
    GENERIC: TokenizerClass(),
    "BertTokenizer": TokenizerClass(
        bert_rules,
        {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
        BERT_TOKENS,
        has_unknown_token=True,
        model="WordPiece",
        pair_frame="cls_token $A sep_token $B:1 sep_token:1",
    ),
    "XLMRobertaTokenizer": TokenizerClass(
        xlm_roberta_rules,
        default_tokens=ROBERTA_TOKENS,
        model="Unigram",
        pair_frame="bos_token $A eos_token eos_token $B eos_token",
    ),
    "GPT2Tokenizer": TokenizerClass(_gpt2_rules, default_tokens=GPT2_TOKENS, reads_vocab_json=True),
    "Qwen2Tokenizer": TokenizerClass(
        _qwen2_rules, default_tokens=QWEN2_TOKENS, reads_vocab_json=True, resets_special_tokens=True
    ),
    "Qwen3_5Tokenizer": TokenizerClass(
        partial(_qwen2_rules, pattern=QWEN35_WORDS), default_tokens=QWEN2_TOKENS, reads_vocab_json=True
    ),
    "LlamaTokenizer": TokenizerClass(_llama_rules, SENTENCEPIECE_BPE, LLAMA_TOKENS),
    "CodeLlamaTokenizer": TokenizerClass(
        _code_llama_rules,
        SENTENCEPIECE_BPE,
        LLAMA_TOKENS | INFILLING_TOKENS,
        has_unknown_token=True,
        always_adds=("bos_token",),
    ),
    "GemmaTokenizer": TokenizerClass(_gemma_rules, SENTENCEPIECE_BPE, GEMMA_TOKENS, has_unknown_token=True),
    "CLIPTokenizer": TokenizerClass(
        _clip_rules,
        {"end_of_word_suffix": "</w>"},
        QWEN2_TOKENS | {"bos_token": "<|startoftext|>"},
        reads_vocab_json=True,
        has_unknown_token=True,
        always_adds=("bos_token", "eos_token"),
    ),
}


def choose_class(options: Config, model: Config, is_byte_level: bool) -> str:
    """The class that AutoTokenizer would choose, from tokenizer_config.json and the model's config.json."""
    kind = model_type(model.get("model_type", str, ""))
    usual = kind.tokenizer or GENERIC
    naming = options if "tokenizer_class" in options else model
    declared = naming.get("tokenizer_class", str, usual).removesuffix("Fast")
    has_own_code = "auto_map" in options

    if kind.overrules_tokenizer and not has_own_code:
        return usual
    if declared in GENERIC_NAMES:
        return GENERIC
    if declared == "LlamaTokenizer" and is_byte_level and not has_own_code:
        return GENERIC  # DeepSeek's models name this class, whose rules would destroy their spaces
    if declared in CLASSES:
        return declared
    if has_own_code:
        return GENERIC  # the checkpoint's code is never run, so its tokenizer.json has to stand for it
    raise naming.fault(
        f"tokenizer_class {declared} is not supported. "
        "To use tokenizer.json exactly as it is, change that to PreTrainedTokenizerFast"
    )
