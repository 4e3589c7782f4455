"""Pictures as files: their names and formats."""

import io
import re
from pathlib import Path
from unicodedata import normalize

from PIL import Image, PngImagePlugin

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.multimodal.pixels import on_white
from jiuzhang_cli.multimodal.reading import with_comment

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
LONGEST_STEM = 40
MOST_JPEG_EXIF_BYTES = 65533


def format_of(path: Path) -> str:
    if path.suffix.lower() not in FORMATS:
        raise UsageError(f"Cannot tell a picture format from {path}. End the name in {', '.join(FORMATS)}.")
    return FORMATS[path.suffix.lower()]


def free_name(prompt: str, seed: int) -> Path:
    """Find an unused name in the current folder. It has only the prompt's letters and digits, so it stays there."""
    words = re.findall(r"[^\W_]+", normalize("NFC", prompt).lower())
    stem = "-".join(words)[:LONGEST_STEM].strip("-") or "image"
    path = Path(f"{stem}-{seed}.png")
    attempt = 1
    while path.exists() or path.is_symlink():
        attempt += 1
        path = Path(f"{stem}-{seed}-{attempt}.png")
    return path


def encoded(picture: Image.Image, format: str, quality: int = 100) -> bytes:
    """Make the bytes of the picture's file, recording any `parameters`. A JPEG has no room for very long ones.

    A `quality` below 100 gives up detail for size in a JPEG or a WebP.
    """
    file = io.BytesIO()
    parameters = picture.info.get("parameters")
    exif = with_comment(parameters) if parameters else b""
    if format == "JPEG":
        fits = len(exif) <= MOST_JPEG_EXIF_BYTES
        on_white(picture).save(file, format, quality=min(quality, 95), subsampling=0, exif=exif if fits else b"")
    elif format == "WEBP":
        loss = {"lossless": True} if quality == 100 else {"quality": quality}
        picture.save(file, format, exact=True, exif=exif, **loss)
    else:
        chunks = PngImagePlugin.PngInfo()
        if parameters:
            chunks.add_text("parameters", parameters)
        picture.save(file, format, pnginfo=chunks)
    return file.getvalue()
