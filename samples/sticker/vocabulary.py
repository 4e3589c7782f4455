"""The tokenizer: one token per known word, whatever its case, and one token for any other word."""

import re
from functools import cache

from captions import MODIFIERS, PHRASINGS, UNKNOWN, WORD, filler_words, key, meanings, plural
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

SPECIAL_NAMES = ("endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")
SPECIALS = [f"<|{name}|>" for name in SPECIAL_NAMES]
SYSTEM_TURN = "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n"
USER_TURN = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


@cache
def stems() -> dict[str, str]:
    """Every word of the vocabulary, with the word whose embedding it shares: "cats" is trained as "cat"."""
    texts = [*meanings(), *MODIFIERS["en"], *(word.removesuffix("的") for word in MODIFIERS["zh"])]
    words = {word for text in texts for word in text.split()} | filler_words()
    words |= set(key("system user assistant comprehend and analyze the provided prompt").split())
    known = {word: word for word in [*SPECIALS, UNKNOWN, *sorted(words)]}
    for word in sorted(words - filler_words()):
        if re.fullmatch("[a-z]{3,}", word):
            is_plural = word.endswith("s") and not word.endswith(("ss", "us"))
            known.setdefault(word[:-1] if is_plural else plural(word), word)
    return known


@cache
def tokenizer() -> Tokenizer:
    vocabulary = {word: number for number, word in enumerate(stems())}
    result = Tokenizer(models.WordLevel(vocabulary, unk_token=UNKNOWN))
    result.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    # Chinese has no spaces, so it is cut at the longest known word. Spaces and punctuation are dropped.
    chinese = sorted((word for word in vocabulary if re.fullmatch(r"[\u4e00-\u9fff]{2,}", word)), key=len, reverse=True)
    # A name that starts with a measure word would take it from the next word: 一杯奶茶 is not 一杯奶 and 茶.
    measures = tuple(article for article in PHRASINGS["zh"].articles if len(article) == 2)
    chinese = [word for word in chinese if word in measures or not word.startswith(measures)]
    pattern = "|".join([WORD, r"\p{So}", r"[\p{L}&&\P{Han}]+", *chinese, r"\p{Han}"])
    result.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), behavior="removed", invert=True)
    result.add_special_tokens([*SPECIALS, UNKNOWN])
    return result


def subject_words() -> list[str]:
    """The words that can choose a picture."""
    naming = {word for phrase in meanings() for word in phrase.split()} - filler_words() | set(meanings())
    return [word for word, stem in stems().items() if stem in naming]
