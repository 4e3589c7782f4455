"""Between pictures and the numbers that networks take and give."""

from hashlib import sha256

import numpy as np
from PIL import Image

from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.units import Size


def check_elongation(picture: Image.Image, most: int) -> None:
    if max(picture.size) > most * min(picture.size):
        size = f"{picture.width}x{picture.height}"
        raise UsageError(f"A {size} `image` is more than {most} times as long as it is wide. Crop it.")


def on_white(picture: Image.Image) -> Image.Image:
    """Convert a picture to RGB, with white showing through where it is transparent."""
    white = Image.new("RGB", picture.size, "white")
    white.paste(picture, mask=picture.convert("RGBA").getchannel("A"))
    return white


def control_picture(picture: Image.Image, size: Size) -> Image.Image:
    """Scale a ControlNet's picture, in RGB. What is transparent becomes black, which such maps use for nothing."""
    black = Image.new("RGB", picture.size)
    black.paste(picture, mask=picture.convert("RGBA").getchannel("A"))
    return black.resize(size, Image.Resampling.LANCZOS)


def digest(picture: Image.Image) -> bytes:
    return sha256(repr(picture.size).encode() + picture.tobytes()).digest()


def fractions(picture: Image.Image) -> np.ndarray:
    """Return a picture's values from 0 to 1, shaped [height, width, channels]."""
    values = np.array(picture, dtype=np.float32)
    values /= 255
    return values


def vae_input(picture: Image.Image) -> np.ndarray:
    """Return a picture's values from -1 to 1, shaped [1, height, width, channels]."""
    values = fractions(picture)
    values *= 2
    values -= 1
    return values[None]


def to_bytes(image: Buffer) -> np.ndarray:
    """Turn a VAE's output into bytes shaped [height, width, channels]."""
    if image.owner is None:  # a dry run
        return np.zeros(image.shape[1:], np.uint8)
    values: np.ndarray = image.numpy()[0] / 2
    values += 0.5
    values.clip(0, 1, out=values)
    values *= 255
    return values.round(out=values).astype(np.uint8)
