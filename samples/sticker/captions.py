"""What each picture may be called, and random prompts that ask for it."""

import random
import re
import unicodedata
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from subjects import LANGUAGES, subjects

UNKNOWN = "<unk>"
FALLBACK_EMOJI = "🙂"
WORD = r"[a-zà-ÿ]+|[0-9]+"


@dataclass(frozen=True)
class Phrasing:
    """The words around a subject. None of them names one."""

    joint: str
    openings: list[str]
    articles: list[str]
    adjectives: list[str]
    closings: list[str]
    companions: list[str]  # patterns in which {0} is the subject and {1} another that it outranks


def items(text: str) -> list[str]:
    return [item.strip() for item in text.split("|")]


PHRASINGS = {
    "en": Phrasing(
        " ",
        items("""draw | draw me | please draw | please draw me | can you draw | could you please draw me | make
            | make me | generate | create | show me | give me | paint | sketch | i want | i would like
            | i'd like to see | i need | a picture of | an image of | a photo of | a drawing of | a sticker of
            | an icon of | an emoji of | this is | a cartoon of | an illustration of | a painting of
            | draw a picture of | generate an image of | just | make a sticker of | create a cute picture of
            | hey, draw | a photograph of | it's | let's have"""),
        items("""a | a | a | an | the | one | some | my | two | three | a pair of | a bunch of | a piece of
            | a slice of"""),
        items("""cute | little | small | big | tiny | huge | large | nice | beautiful | pretty | lovely | adorable
            | simple | cartoon | colorful | colourful | shiny | fresh | tasty | delicious | juicy | fluffy
            | friendly | very cute | realistic | fast | ripe | fat | tall | giant | wild | wooden | golden
            | really big | kawaii | fancy | good"""),
        items("""please | , please | for me | sticker | emoji | icon | picture | drawing | image | thanks | thank you
            | now | on a white background | in cartoon style | , high quality | , highly detailed | at dusk
            | in the sky | sitting | standing | flying | on a table | outside | looking at me | , digital art
            | for my friend"""),
        items("""{0} and a {1} | {0} with a {1} | {0} on the {1} | {0} in a {1} | {0} wearing a {1} | {0} eating {1}
            | {0} holding a {1} | {0} next to the {1} | {0} under a {1} | {0} sitting on a {1} | {0} at {1}
            | {0} playing with a {1} | {0} riding a {1} | {0} over the {1} | {0} is in the {1}
            | {0} for my {1} | {0}, {1}"""),
    ),
    "zh": Phrasing(
        "",
        items("""画 | 请画 | 帮我画 | 请帮我画 | 给我画 | 请给我画 | 生成 | 请生成 | 我想要 | 我要 | 来 | 给我 | 绘制
            | 你能画 | 做 | 这是 | 我想看 | 麻烦画 | 可以画"""),
        items("""一个 | 一只 | 一个 | 一只 | 一张 | 一条 | 一朵 | 一辆 | 一颗 | 一棵 | 一杯 | 一把 | 一座 | 一本
            | 一头 | 一匹 | 一架 | 一碗 | 一块 | 一件 | 一双 | 一台 | 一艘 | 一片 | 一根 | 一顶 | 一些 | 一幅
            | 一位 | 两只 | 个 | 只"""),
        items("""可爱的 | 漂亮的 | 小 | 大 | 小小的 | 大大的 | 美丽的 | 好看的 | 卡通 | 简单的 | 新鲜的 | 好吃的
            | 很可爱的 | 萌萌的 | 彩色的 | 胖胖的 | 非常漂亮的 | 红色的 | 蓝色的 | 绿色的 | 黄色的 | 白色的
            | 黑色的"""),
        items("""吧 | 吗 | 好吗 | 的图片 | 的贴纸 | 贴纸 | 图片 | 表情包 | 图标 | 的照片 | ，谢谢 | 给我 | 呀
            | ，卡通风格 | ，白色背景"""),
        items("""{0}和{1} | {0}在{1}上 | {0}在{1}里 | 戴着{1}的{0} | 拿着{1}的{0} | {1}上的{0} | {0}在吃{1}
            | {0}，{1}"""),
    ),
}
# These name a picture when alone, and give way to any other subject beside them.
MODIFIERS = {
    "en": items("""red | green | blue | yellow | orange | purple | pink | black | white | brown | grey | gray | happy
        | sad | angry | cool | funny | old | new | young | baby | hot | cold | sweet | smiling | sleeping | sleepy
        | running | dancing | bright | dark | magic | electric | open | scared | strong | sunny | crying
        | laughing | toy"""),
    "zh": items("红 | 绿 | 蓝 | 黄 | 白 | 黑 | 开心的 | 快乐的 | 生气的 | 伤心的 | 睡觉的 | 微笑的 | 跳舞的"),
}
# So do these, after it: a lion face is a lion, and 玫瑰花 a rose.
PARTS = {"en": ["face", "head", "animal", "fruit", "flower"], "zh": ["花", "脸", "头", "鸟", "鱼"]}
PUNCTUATION = ".!?,。！？，~"


def normalised(text: str) -> str:
    return unicodedata.normalize("NFKC", text).lower()


def key(phrase: str) -> str:
    """One spelling for phrases that the tokenizer cannot tell apart."""
    return " ".join(re.findall(rf"{WORD}|[\u4e00-\u9fff]+", normalised(phrase)))


def plural(word: str) -> str:
    if re.search(r"(s|x|ch|sh|to)$", word):
        return word + "es"
    return word[:-1] + "ies" if re.search(r"[^aeiou]y$", word) else word + "s"


@cache
def filler_words() -> set[str]:
    texts = [text for p in PHRASINGS.values() for text in (*p.openings, *p.articles, *p.adjectives, *p.closings)]
    texts += [re.sub(r"\{\d\}", " ", text) for phrasing in PHRASINGS.values() for text in phrasing.companions]
    return {word for text in texts for word in key(text).split()} | {"的"}


@cache
def meanings() -> dict[str, int]:
    """The one subject that each phrase stands for: a blend of two would be no clean sticker."""
    index = {subject.emoji: number for number, subject in enumerate(subjects())}
    chosen = {}
    for line in Path(__file__).with_name("synonyms.txt").read_text(encoding="utf-8").splitlines()[1:]:
        chosen |= {key(phrase): index[line[0]] for phrase in line[2:].split(", ")}
    for language in LANGUAGES:
        chosen |= {key(subject.names[language]): number for number, subject in enumerate(subjects())}
    for language in LANGUAGES:
        offers = []
        for number, subject in enumerate(subjects()):
            name = key(subject.names[language])
            words = [word for word in name.split() if len(word) > 2]
            for phrase in {*map(key, subject.keywords[language]), *words}:
                offers.append((not name.endswith(phrase), phrase not in name, len(name), number, phrase))
        for *_, number, phrase in sorted(offers):
            if phrase and not set(phrase.split()) <= filler_words() | {"without", "from", "not", "but", "off", "out"}:
                chosen.setdefault(phrase, number)
    return chosen | index


@cache
def phrases_by_subject() -> list[list[str]]:
    """Names and synonyms are listed more than once, as prompts use them more than the stray keywords."""
    common = key(Path(__file__).with_name("synonyms.txt").read_text(encoding="utf-8")).split()
    phrases: list[list[str]] = [[] for _ in subjects()]
    for phrase, number in meanings().items():
        is_name = phrase in map(key, subjects()[number].names.values())
        phrases[number] += [phrase] * (4 if is_name else 3 if phrase in common else 1)
    return phrases


@cache
def weighted_phrases() -> dict[str, list[str]]:
    every = [phrase for phrases in phrases_by_subject() for phrase in phrases]
    chinese = re.compile(r"[\u4e00-\u9fff]")
    return {"en": [p for p in every if not chinese.search(p)], "zh": [p for p in every if chinese.search(p)]}


def elaborated(rng: random.Random, language: str, core: str) -> tuple[str, int]:
    """The phrase, often among other words that could name a picture, and the one subject that wins."""
    phrasing, modifiers, subject = PHRASINGS[language], MODIFIERS[language], meanings()[core]
    if core in modifiers:
        return core, subject
    other, chance = rng.choice(weighted_phrases()[language]), rng.random()
    if chance < 0.12:
        core = rng.choice(modifiers) + phrasing.joint + core
    elif chance < 0.17 and core not in PARTS[language]:
        core += phrasing.joint + rng.choice(PARTS[language] * 4 + (modifiers if language == "en" else []))
    elif (
        chance < 0.29 and " " not in other and core not in PARTS[language]
    ):  # in "sailing boat" and "pile of books", the last noun is the thing
        core = other + rng.choice([" ", " ", " of "] if language == "en" else ["", "的"]) + core
    subject = meanings().get(core, subject)
    if rng.random() < 0.55:
        core = rng.choice(phrasing.companions).format(core, rng.choice(weighted_phrases()[language]))
    return core, subject


def random_prompt(rng: random.Random, rambling: bool = False) -> tuple[str, int]:
    """A prompt and the subject that it asks for."""
    language = "en" if rng.random() < 0.58 else "zh"
    phrasing, phrases = PHRASINGS[language], weighted_phrases()[language]

    def maybe(chance: float, choices: list[str] | str) -> list[str]:
        return [rng.choice(choices)] if rng.random() < chance else []

    core = rng.choice(phrases)
    subject = meanings()[core]
    if rng.random() < 0.02:
        core, subject = UNKNOWN * rng.randrange(4), meanings()[FALLBACK_EMOJI]
    elif rng.random() < 0.2:
        return core, subject
    else:
        core, subject = elaborated(rng, language, core)
    before = maybe(0.4, phrasing.openings) + maybe(0.6, phrasing.articles) + maybe(0.35, phrasing.adjectives)
    after = maybe(0.25, phrasing.closings)
    for side in (before, after):
        noise = [UNKNOWN] * 30 + sorted(filler_words()) if rambling else [UNKNOWN]
        for _ in range(rng.randrange(22) if rambling else rng.choice([0, 0, 0, 0, 0, 0, 1, 1, 2])):
            side.insert(rng.randint(0, len(side)), f" {rng.choice(noise)} ")
    return phrasing.joint.join([*before, core, *after, *maybe(0.3, PUNCTUATION)]), subject
