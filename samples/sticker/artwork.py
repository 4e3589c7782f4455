"""Made-up reference pictures for training: altered emoji, shapes, lettering, doodles, and stand-ins for photographs."""

import math
import random
from functools import cache

import numpy as np
import torch
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps
from scenes import is_held_out_reference
from subjects import SIZE, as_image, as_sprite, sprites, subjects
from torch import Tensor

FONTS = [
    f"/usr/share/fonts/opentype/noto/Noto{face}.ttc" for face in ("SansCJK-Bold", "SansCJK-Regular", "SerifCJK-Bold")
]
LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijkmnpqrstuvwxyz0123456789&@#?!%"
# Shapes are drawn twice as large as they are used, which smooths their edges.
SIDE = 2 * SIZE

Rgb = tuple[int, ...]


def random_rgb(rng: random.Random) -> Rgb:
    if rng.random() < 0.3:
        return (rng.choice([0, 0, 255, 255, rng.randrange(256)]),) * 3
    return tuple(round(255 * rng.betavariate(0.7, 0.7)) for _ in range(3))


def blank(side: int = SIDE) -> Image.Image:
    return Image.new("RGBA", (side, side))


@cache
def trained_subjects() -> list[int]:
    return [number for number in range(len(subjects())) if not is_held_out_reference(number)]


def emoji(rng: random.Random) -> Image.Image:
    """Take an emoji, and perhaps flip, turn, crop or recolour it."""
    image = as_image(sprites(SIZE)[rng.choice(trained_subjects())])
    if rng.random() < 0.7:
        image = image.transpose(rng.choice(list(Image.Transpose)))
    if rng.random() < 0.5:
        *colours, alpha = image.split()
        colours = [ImageOps.invert(band) if rng.random() < 0.2 else band for band in rng.sample(colours, 3)]
        image = Image.merge("RGBA", [*colours, alpha])
    if rng.random() < 0.6:
        left, top = rng.randint(-14, 20), rng.randint(-14, 20)
        side = SIZE - max(left, top) + rng.randint(-14, 14)
        image = image.crop((left, top, left + side, top + side))
    return image


def add_shape(rng: random.Random, canvas: Image.Image, radius: float) -> None:
    """Add an ellipse, a rounded box or a star, which is flat, shaded or only an outline."""
    x, y = (rng.uniform(radius, SIDE - radius) for _ in range(2))
    height = radius * rng.choice([1, 1, rng.uniform(0.2, 1)])
    box = (x - radius, y - height, x + radius, y + height)
    mask = Image.new("L", canvas.size)
    pen = ImageDraw.Draw(mask)
    style = {"fill": 255} if rng.random() < 0.7 else {"outline": 255, "width": rng.randint(4, 24)}
    kind = rng.randrange(3)
    if kind == 0:
        pen.ellipse(box, **style)
    elif kind == 1:
        pen.rounded_rectangle([round(edge) for edge in box], int(height * rng.uniform(0, 0.6)), **style)
    else:
        corners, inner, turn = rng.choice([3, 4, 6, 10, 16]), rng.choice([1, 0.5, 0.8]), rng.uniform(0, math.tau)
        reaches = [(radius * (inner if n % 2 else 1), turn + math.tau * n / corners) for n in range(corners)]
        pen.polygon([(x + reach * math.cos(angle), y + reach * math.sin(angle)) for reach, angle in reaches], **style)
    if rng.random() < 0.25:
        ends = Image.fromarray(np.array([[random_rgb(rng)], [random_rgb(rng)]], np.uint8))
        canvas.paste(ends.resize(canvas.size, Image.Resampling.BILINEAR), mask=mask)
    else:
        canvas.paste((*random_rgb(rng), 255), mask=mask)
    if rng.random() < 0.25:
        rim = ImageChops.difference(mask, ImageChops.offset(mask, *rng.choices([-4, -3, -2, 2, 3, 4], k=2)))
        canvas.paste((*random_rgb(rng), 255), mask=rim)


@cache
def font(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)


def add_lettering(rng: random.Random, canvas: Image.Image) -> None:
    length = rng.choice([1, 1, 1, 2, 3, 5])
    is_han = length < 3 and rng.random() < 0.4
    text = "".join(chr(rng.randrange(0x4E00, 0x7000)) if is_han else rng.choice(LETTERS) for _ in range(length))
    size = rng.choice([140, 180, 230]) // (length if is_han else math.ceil(length / 2))
    middle = (SIDE / 2 + rng.uniform(-16, 16), SIDE / 2 + rng.uniform(-24, 8))
    ImageDraw.Draw(canvas).text(middle, text, random_rgb(rng), font(rng.choice(FONTS), size), "mm")


def add_fine_detail(rng: random.Random, canvas: Image.Image) -> None:
    """Add a few rows of thin lines, small lettering or little boxes."""
    pen = ImageDraw.Draw(canvas)
    ink, kind, pitch = random_rgb(rng), rng.randrange(3), rng.choice([16, 24, 32, 48, 64])
    left, top, slope = rng.randint(16, 120), rng.randint(16, 150), rng.choice([0, rng.uniform(-1, 1)])
    width = rng.randint(pitch, SIDE - 16 - left)
    for y in range(top, SIDE - pitch, pitch)[: rng.randint(1, 5)]:
        if kind == 0:
            pen.line((left, y, left + width, y + slope * width), ink, rng.randint(2, 6))
        elif kind == 1:
            pen.text((left, y), "".join(rng.choices(LETTERS, k=3 * width // (2 * pitch))), ink, font(FONTS[0], pitch))
        else:
            for x in range(left, left + width, pitch):
                pen.rounded_rectangle((x, y, x + 2 * pitch // 3, y + 2 * pitch // 3), pitch // 6, ink)


def logo(rng: random.Random) -> Image.Image:
    canvas = blank()
    count = rng.choice([0, 1, 1, 2, 3, 5, 8])
    for number in range(count):
        add_shape(rng, canvas, rng.uniform(90, 127) if number == 0 else rng.uniform(12, 90))
    if count == 0 or rng.random() < 0.4:
        add_lettering(rng, canvas)
    if rng.random() < 0.45:
        add_fine_detail(rng, canvas)
    return canvas.rotate(rng.choice([0, 0, 0, 90, 270]))


def doodle(rng: random.Random) -> Image.Image:
    canvas = blank()
    ink, width = random_rgb(rng), rng.randint(3, 16)
    for _ in range(rng.randint(2, 6)):
        x, y = rng.uniform(40, SIDE - 40), rng.uniform(40, SIDE - 40)
        heading, bend = rng.uniform(0, math.tau), 0.0
        points = []
        for _ in range(rng.randint(8, 40)):
            bend = 0.85 * bend + rng.gauss(0, 0.15)
            heading += bend
            x, y = x + 10 * math.cos(heading), y + 10 * math.sin(heading)
            points.append((x, y))
        ImageDraw.Draw(canvas).line(points, ink if rng.random() < 0.7 else random_rgb(rng), width, "curve")
    return canvas


def photograph(rng: random.Random) -> Image.Image:
    """Imitate a photograph with overlapping things in muted colours, under uneven light and grain."""
    noise = np.random.default_rng(rng.getrandbits(32))
    canvas = Image.new("RGBA", (SIZE, SIZE), random_rgb(rng))
    for _ in range(rng.randint(2, 6)):
        thing = emoji(rng).resize((rng.randint(40, 190), rng.randint(40, 190)))
        canvas.paste(thing, (rng.randint(-50, 90), rng.randint(-50, 90)), thing)
    pixels = np.array(canvas.convert("RGB").filter(ImageFilter.GaussianBlur(rng.uniform(0, 1.5))), np.float32)
    pixels += rng.uniform(0, 0.7) * (pixels.mean(2, keepdims=True) - pixels)
    for cells in (3, 10, 36):
        light = Image.fromarray(noise.normal(0.95, rng.uniform(0, 0.5) / cells**0.5, (cells, cells)).astype(np.float32))
        pixels *= np.array(light.resize((SIZE, SIZE), Image.Resampling.BICUBIC))[..., None]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).convert("RGBA")


def shaded(rng: random.Random, image: Image.Image) -> Image.Image:
    """Mute the colours, light them from one side or add a soft shadow, each by chance, as in many icons."""
    if rng.random() < 0.35:
        image = ImageEnhance.Color(image).enhance(rng.choice([0, rng.uniform(0, 0.6)]))
    if rng.random() < 0.2:
        light = Image.linear_gradient("L").resize(image.size).rotate(rng.choice([0, 90, 180, 270]))
        image = Image.blend(image, Image.merge("RGBA", [light] * 3 + [image.getchannel("A")]), rng.uniform(0.1, 0.5))
    if rng.random() < 0.15:
        darkness = rng.uniform(0.3, 0.9)
        outline = image.getchannel("A").rotate(0, translate=(rng.randint(-2, 3), rng.randint(0, 5)))
        shadow = blank(SIZE)
        shadow.putalpha(outline.filter(ImageFilter.GaussianBlur(rng.uniform(1, 4))).point(lambda a: darkness * a))
        image = Image.alpha_composite(shadow, image)
    return image


def random_reference(rng: random.Random) -> Tensor:
    """Make up a reference, [4, 128, 128] in [0, 1]. Some are opaque, and some were padded to a square."""
    (draw,) = rng.choices([emoji, logo, doodle, photograph], [0.46, 0.37, 0.07, 0.1])
    image = shaded(rng, draw(rng).resize((SIZE, SIZE), Image.Resampling.LANCZOS))
    if draw is not photograph and rng.random() < 0.2:
        paper = rng.choice([(255, 255, 255), random_rgb(rng)])
        image = Image.alpha_composite(Image.new("RGBA", image.size, paper), image)
    sprite = as_sprite(image)
    if sprite[3].min() == 1 and rng.random() < 0.5:
        margin = rng.randint(4, 32)
        alpha = sprite[3] if rng.random() < 0.6 else sprite[3].T
        alpha[:margin] = 0
        alpha[-margin:] = 0
    # Files hold any colour under their transparent pixels, and scaling leaves black there.
    hidden = torch.tensor(rng.choice([(0, 0, 0), (0, 0, 0), (255, 255, 255), random_rgb(rng)])) / 255
    sprite[:3] = torch.where(sprite[3] > 0, sprite[:3], hidden[:, None, None])
    return sprite
