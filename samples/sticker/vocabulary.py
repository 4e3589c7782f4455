"""The tokenizer: one token for each word of the lexicon, whatever its case, and one token for any other word."""

import re
from functools import cache, lru_cache

from features import SCENE_TOKENS, SYSTEM_TURN
from lexicon import HAN, SPELLING, lexicon, spelled
from tokenizers import Encoding, Regex, Tokenizer, models, normalizers, pre_tokenizers

SPECIAL_NAMES = ("endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")
SPECIALS = [f"<|{name}|>" for name in SPECIAL_NAMES]
UNKNOWN = "<unk>"
# The template ends on two special tokens and the word "assistant", which is too few to describe a scene. So that word
# is spelled as six private-use characters, which no prompt can hold once it is normalised.
SLOTS = [chr(0xE000 + slot) for slot in range(SCENE_TOKENS - 2)]
LETTER = r"[\p{L}\p{N}&&\P{Han}]"


@cache
def template_words() -> list[str]:
    """List the words that only the template uses. In a prompt they mean no more than an unknown word does."""
    system_words = spelled(SYSTEM_TURN.replace(SPECIALS[1], "").replace(SPECIALS[2], "")).split("_")
    return [word for word in ["user", *system_words] if word not in lexicon()]


@cache
def vocabulary() -> dict[str, int]:
    tokens = [*SPECIALS, UNKNOWN, *SLOTS, *template_words(), *sorted(lexicon())]
    return {token: number for number, token in enumerate(tokens)}


def longest_match(words: list[str], last: str = "") -> str:
    """Build a pattern for the longest of the words. Sharing their openings makes it far faster than a list."""
    endings: dict[str, list[str]] = {}
    for word in words:
        if word:
            endings.setdefault(word[0], []).append(word[1:])
    branches = [re.escape(first) + longest_match(rest, first) for first, rest in endings.items()]
    if "" in words:
        branches.append("" if HAN.match(last) else f"(?!{LETTER})")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


@cache
def tokenizer() -> Tokenizer:
    result = Tokenizer(models.WordLevel(vocabulary(), unk_token=UNKNOWN))
    ending = normalizers.Replace(Regex(r"\Aassistant_\z"), "".join(SLOTS))
    result.normalizer = normalizers.Sequence([*SPELLING, ending])
    # Chinese has no spaces, and many names have several words, so the text is cut at the longest known word.
    long_words = [word for word in vocabulary() if word in lexicon() and ("_" in word or HAN.search(word))]
    pattern = "|".join([longest_match(long_words), LETTER + "+", "[^_]"])
    result.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), behavior="removed", invert=True)
    result.add_special_tokens([*SPECIALS, UNKNOWN])
    return result


@lru_cache(maxsize=1)
def encoded(prompt: str) -> Encoding:
    """Tokenise a prompt. The last is cached, as training tokenises each to check it and again to read it."""
    return tokenizer().encode(prompt)
