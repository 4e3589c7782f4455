"""How tokenizers cut text into words and join tokens, where a checkpoint's files only name their rules.

A folder names one of transformers' classes. Every class but the generic one takes only the vocabulary and the merges
from the files, so it can change the ids even when there is a tokenizer.json. A GGUF file names its `WordRules`.
Families declare both in their descriptors. Here are the parts that they share.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tokenizers import decoders, normalizers, pre_tokenizers

from jiuzhang_cli.families.registry import TOKENIZERS, WORD_RULES, model_type, resolve
from jiuzhang_cli.models.config import Config

GENERIC = "TokenizersBackend"
GENERIC_NAMES = (GENERIC, "PreTrainedTokenizer", "PythonBackend", "BloomTokenizer")

END_OF_TEXT = "<|endoftext|>"
SPACE_MARK = "▁"
SENTENCEPIECE_BPE = {"fuse_unk": True, "byte_fallback": True}
SENTENCEPIECE_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}

DIGIT = r"\p{N}"
THREE_DIGITS = r"\p{N}{1,3}"
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED_WORD = rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*"
SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"

PLAIN_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
CL100K_WORDS = rf"{CONTRACTION}|{LEAD}\p{{L}}+|{THREE_DIGITS}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
O200K_WORDS = rf"(?:{CASED_WORD}){CONTRACTION}?|{THREE_DIGITS}|{SIGNS_AND_SLASHES}|{SPACES}"
DEEPSEEK3_WORDS = (
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}"
)
HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
HAN_AND_HANGUL = "[\u0800-\u9fa5\uac00-\ud7ff]+"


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
    is_wrong_for_bytes: bool = False  # whether byte-level files that name it get the generic class instead


class WordRules(NamedTuple):
    """How a byte-level tokenizer cuts text into words."""

    patterns: tuple[str, ...]  # each cuts up the pieces that the one before has left
    takes_whole_words: bool = False  # whether a word that is in the vocabulary skips the merges
    adds_bos: bool = False  # where the file does not say


# By `tokenizer.ggml.pre`, for the names that belong to no family here.
OTHER_WORD_RULES = {
    "default": WordRules((r"[\p{P}$+<=>^~|]+", PLAIN_WORDS, r"\p{N}+", "[0-9]{3}")),
    **dict.fromkeys(("starcoder", "refact", "command-r", "minerva-7b"), WordRules((DIGIT, PLAIN_WORDS))),
    **dict.fromkeys(("dbrx", "smaug-bpe"), WordRules((CL100K_WORDS,))),
    "gpt-4o": WordRules((O200K_WORDS,)),
    "deepseek-v3": WordRules((THREE_DIGITS, HAN_AND_KANA, DEEPSEEK3_WORDS)),
    "deepseek-coder": WordRules((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", HAN_AND_HANGUL, DIGIT)),
}


def word_rules_named(name: str) -> WordRules | None:
    return resolve(WORD_RULES[name]) if name in WORD_RULES else OTHER_WORD_RULES.get(name)


def class_named(name: str) -> TokenizerClass:
    return TokenizerClass() if name == GENERIC else resolve(TOKENIZERS[name])


def word_piece_rules(backend: Any, options: Config) -> None:
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=options.get("tokenize_chinese_chars", bool, True),
        strip_accents=options.get("strip_accents", bool) if "strip_accents" in options else None,
        lowercase=options.get("do_lower_case", bool, True),
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()


def unigram_rules(backend: Any, options: Config) -> None:
    """Apply a Unigram encoder's rules, which keep no normaliser of the file but SentencePiece's table of characters."""
    stored = backend.normalizer
    rules: Any = stored if isinstance(stored, normalizers.Sequence) else [stored]
    backend.normalizer = next((rule for rule in rules if isinstance(rule, normalizers.Precompiled)), None)
    prepend_scheme = "always" if options.get("add_prefix_space", bool, True) else "never"
    marking = pre_tokenizers.Metaspace(SPACE_MARK, prepend_scheme=prepend_scheme)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), marking])
    backend.decoder = decoders.Metaspace(SPACE_MARK, prepend_scheme=prepend_scheme)


def sentencepiece_decoder(stripped_spaces: int) -> Any:
    joining = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*joining, decoders.Strip(" ", left=stripped_spaces)])


def choose_class(options: Config, model: Config, is_byte_level: bool) -> str:
    """Name the class that AutoTokenizer would choose, from tokenizer_config.json and the model's config.json."""
    kind = model_type(model.get("model_type", str, ""))
    usual = kind.tokenizer or GENERIC
    naming = options if "tokenizer_class" in options else model
    declared = naming.get("tokenizer_class", str, usual).removesuffix("Fast")
    has_own_code = "auto_map" in options

    if kind.overrules_tokenizer and not has_own_code:
        return usual
    if declared in GENERIC_NAMES:
        return GENERIC
    if declared in TOKENIZERS:
        is_wrong = class_named(declared).is_wrong_for_bytes and is_byte_level and not has_own_code
        return GENERIC if is_wrong else declared
    if has_own_code:
        return GENERIC  # the checkpoint's code is never run, so its tokenizer.json has to stand for it
    raise naming.fault(
        f"tokenizer_class {declared} is not supported. "
        "To use tokenizer.json exactly as it is, change that to PreTrainedTokenizerFast"
    )
