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


@dataclass(frozen=True)
class Subject:
    emoji: str
    names: dict[str, str]
    keywords: dict[str, list[str]]


def annotations(language: str) -> dict[tuple[str, str | None], str]:
    entries = ElementTree.parse(ANNOTATIONS / f"{language}.xml").iter("annotation")
    return {(entry.attrib["cp"], entry.get("type")): entry.text or "" for entry in entries}


@cache
def subjects() -> list[Subject]:
    """Every single-character emoji that has a name in every language, in Unicode's order."""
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
def sprites(size: int) -> torch.Tensor:
    """[subjects, 4, size, size]: each subject's artwork as RGBA in [0, 1], white under transparent pixels."""
    font = ImageFont.truetype(FONT, 109)  # the only size that the bitmap font holds
    drawn = []
    for subject in subjects():
        # Drawing on transparent black leaves the colour multiplied by alpha, which is Pillow's mode RGBa.
        canvas = Image.new("RGBA", (136, 136))
        ImageDraw.Draw(canvas).text((0, 4), subject.emoji, font=font, embedded_color=True)
        premultiplied = Image.frombytes("RGBa", canvas.size, canvas.tobytes())
        pixels = np.array(premultiplied.resize((size, size), Image.Resampling.HAMMING).convert("RGBA"))
        pixels[pixels[..., 3] < 4] = (255, 255, 255, 0)
        drawn.append(pixels)
    return torch.from_numpy(np.stack(drawn)).permute(0, 3, 1, 2).contiguous() / 255


@cache
def subject_numbers() -> dict[str, int]:
    """Each emoji's place in `subjects()`. The other files refer to a subject by this number."""
    return {subject.emoji: number for number, subject in enumerate(subjects())}
