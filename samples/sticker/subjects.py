"""The training set: Noto Color Emoji pictures with their CLDR names and keywords."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

FONT = Path("/usr/share/fonts/truetype/noto/NotoColorEmoji.ttf")
EMOJI_LIST = Path("/usr/share/unicode/emoji/emoji-test.txt")
ANNOTATIONS = Path("/usr/share/unicode/cldr/common/annotations")
LANGUAGES = ("en", "zh", "vi")
SIZE = 128
HALF_SIZE = 64

SKIPPED_GROUPS = {"Component", "Symbols", "Flags"}
EVERYDAY_SYMBOLS = set("⚠⛔🚫☢☯☮❓❗♻✅❌🔱🏁🚩🔴🔵⭕")
# Twenty-four clock faces differ by a few pixels; one stands for them all.
SPARE_CLOCKS = {chr(point) for point in range(0x1F550, 0x1F568)} - {"🕒"}
# The fifty that a newcomer is likeliest to ask for, by a model's guess. Training shows them more often.
COMMON = "🐈🐱🐕🐶🐼🦊🐇🐻🦁🐅🐘🐒🐖🐎🐄🐸🐧🐦🦉🐟🐢🦋🐉🦄🍎🍌🍓🍕🍔🎂☕🌹🌻🌳🌵☀🌙⭐🌈🔥❤🙂🤖👻🚗🚀🏠👑🎩🎈"


@dataclass(frozen=True)
class Subject:
    emoji: str
    names: dict[str, str]
    keywords: dict[str, list[str]]


POND = Subject(
    "pond",
    {"en": "pond", "zh": "池塘", "vi": "cái ao"},
    {"en": ["lily pond", "fish pond"], "zh": ["荷花池塘", "水塘", "水池"], "vi": ["ao"]},
)


def annotations(language: str) -> dict[tuple[str, str | None], str]:
    entries = ElementTree.parse(ANNOTATIONS / f"{language}.xml").iter("annotation")
    return {(entry.attrib["cp"], entry.get("type")): entry.text or "" for entry in entries}


@cache
def emoji_subjects() -> list[Subject]:
    """List every single-character emoji that has a name in every language, in Unicode's order."""
    notes = {language: annotations(language) for language in LANGUAGES}
    found = []
    group = ""
    for line in EMOJI_LIST.read_text(encoding="utf-8").splitlines():
        if line.startswith("# group: "):
            group = line.removeprefix("# group: ")
        if "; fully-qualified" not in line:
            continue
        emoji = "".join(chr(int(point, 16)) for point in line.split(";")[0].split() if point != "FE0F")
        wanted = emoji in EVERYDAY_SYMBOLS or (group not in SKIPPED_GROUPS and emoji not in SPARE_CLOCKS)
        if wanted and len(emoji) == 1 and all((emoji, "tts") in note for note in notes.values()):
            names = {language: note[emoji, "tts"] for language, note in notes.items()}
            keywords = {language: note[emoji, None].split(" | ") for language, note in notes.items()}
            found.append(Subject(emoji, names, keywords))
    return found


@cache
def subjects() -> list[Subject]:
    return [*emoji_subjects(), POND]


def as_sprite(image: Image.Image) -> torch.Tensor:
    """Turn an RGBA picture into [4, height, width] in [0, 1]."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous() / 255


def as_image(sprite: torch.Tensor) -> Image.Image:
    return Image.fromarray((255 * sprite).round().byte().permute(1, 2, 0).numpy())


def pond() -> Image.Image:
    """Draw the one subject that is no emoji, in the emoji's flat style, large enough to be scaled down smoothly."""
    canvas = Image.new("RGBA", (512, 512))
    pen = ImageDraw.Draw(canvas)
    pen.ellipse((16, 196, 496, 476), "#7cb342")
    pen.ellipse((48, 220, 464, 446), "#0288d1")
    pen.ellipse((56, 240, 456, 446), "#4fc3f7")
    for ripple in [(110, 320, 230, 372), (170, 364, 270, 410)]:
        pen.arc(ripple, 20, 160, "#e1f5fe", 11)
    for foot, tip, top in [(112, 84, 84), (140, 146, 36), (166, 206, 104)]:
        pen.line((foot, 290, tip, top), "#33691e", 12)
        pen.line((tip + (foot - tip) * 0.08, top + 18, tip + (foot - tip) * 0.4, top + 96), "#795548", 30)
    pen.polygon([(92, 296), (36, 168), (122, 286)], "#558b2f")
    pen.polygon([(160, 288), (244, 178), (188, 294)], "#558b2f")
    pen.pieslice((276, 300, 420, 380), 75, 40, "#2e7d32")
    for petal in [(304, 284, 350, 334), (346, 284, 392, 334)]:
        pen.ellipse(petal, "#f06292")
    pen.ellipse((328, 262, 368, 334), "#f8bbd0")
    pen.ellipse((352, 408, 446, 468), "#90a4ae")
    pen.ellipse((304, 436, 368, 480), "#b0bec5")
    return canvas


@cache
def original(emoji: str) -> Image.Image:
    """Draw a subject's artwork, with its colour multiplied by alpha, which is Pillow's mode RGBa."""
    if emoji == POND.emoji:
        return pond().convert("RGBa")
    canvas = Image.new("RGBA", (136, 136))
    ImageDraw.Draw(canvas).text((0, 4), emoji, font=emoji_font(), embedded_color=True)
    return Image.frombytes("RGBa", canvas.size, canvas.tobytes())


@cache
def emoji_font() -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(FONT, 109)  # the only size that the bitmap font holds


@cache
def sprites(size: int) -> torch.Tensor:
    """Draw every subject: [subjects, 4, size, size] in [0, 1], white under transparent pixels."""
    drawn = []
    for subject in subjects():
        pixels = np.array(original(subject.emoji).resize((size, size), Image.Resampling.HAMMING).convert("RGBA"))
        pixels[pixels[..., 3] < 4] = (255, 255, 255, 0)
        drawn.append(as_sprite(Image.fromarray(pixels)))
    return torch.stack(drawn)


@cache
def subject_numbers() -> dict[str, int]:
    """Map each emoji to its place in `subjects()`. The other files refer to a subject by this number."""
    return {subject.emoji: number for number, subject in enumerate(subjects())}


@cache
def common_subjects() -> list[int]:
    return [subject_numbers()[emoji] for emoji in [*COMMON, POND.emoji]]
