"""The one way that a user's picture is read: upright, in sRGB, 8 bits a channel, with alpha.

Models were trained on sRGB, and phones and print shops save other colours, so a picture's ICC profile is applied.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from threading import Lock

import numpy as np
from PIL import ExifTags, Image, ImageChops, ImageCms, ImageOps, UnidentifiedImageError

from jiuzhang_cli.errors import Shortfall, UsageError
from jiuzhang_cli.system import available_bytes, resident_bytes
from jiuzhang_cli.units import format_bytes

# Pillow knows more, but opens some of them by running other programs.
READABLE = ("PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
# By the name of a PNG's text chunk, the program that records its settings there in a form of its own.
OTHER_RECORDS = {"prompt": "ComfyUI", "workflow": "ComfyUI", "invokeai_metadata": "InvokeAI"}
# What a picture keeps of its `info`. The rest describes pixels as they were stored, and no longer holds.
KEPT_INFO = ("parameters", "name", *OTHER_RECORDS)
# Turning, converting and scaling a picture hold four copies of it at most.
PEAK_PIXEL_BYTES = 16
# The process is at least this large by the time that a picture is scaled.
LEAST_PROCESS_BYTES = 350_000_000
NEGLIGIBLE_BYTES = 100_000_000
# Python's warning filters belong to the process, and two threads that swap them at once would leave ours in place.
_WARNING_FILTERS = Lock()

DAMAGED = "its colour profile is damaged. Save it again in sRGB, or with no profile"

# JPEG and WebP files keep a picture's settings in EXIF's UserComment, as the AUTOMATIC1111 web UI does.
# A comment starts with the name of its encoding, in eight bytes.
UNICODE = b"UNICODE\0"
ASCII = b"ASCII\0\0\0"


def load_picture(path: Path, budget: int | None = None) -> Image.Image:
    """Read a file's picture, and put its name in `info["name"]`."""
    with _faults_explained(str(path)), Image.open(path, formats=READABLE) as stored:
        if stored.info.get("icc_profile", b"") is None:  # Pillow's mark for a profile that it could not put together
            raise ValueError(DAMAGED)
        picture = _normalised(stored, str(path), budget)
    picture.info["name"] = str(path)
    return picture


def open_picture(content: bytes, name: str) -> Image.Image:
    """Read the header of a file that is held in memory. `copy_picture` then reads its pixels."""
    with _faults_explained(name):
        return Image.open(BytesIO(content), formats=READABLE)


def copy_picture(given: Image.Image, budget: int | None = None) -> Image.Image:
    """Copy a caller's picture, and treat it as its file would be. Later changes to theirs cannot reach the copy."""
    name = getattr(given, "filename", "") or "that was given"
    with _faults_explained(name):
        if getattr(given, "tile", None) and getattr(given, "fp", None) is None:  # its pixels are still unread
            raise ValueError("its file has been closed")
        return _normalised(given, name, budget)


def _normalised(stored: Image.Image, name: str, budget: int | None) -> Image.Image:
    if 0 in stored.size:
        raise ValueError("it has no pixels")
    _check_room(name, stored.width * stored.height, budget)
    picture = ImageOps.exif_transpose(stored)
    info = picture.info
    if "parameters" not in info and (comment := comment_of(stored)):
        info["parameters"] = comment
    if picture.mode[0] in "IF":
        picture = _from_deep_grey(picture)
    profile = info.get("icc_profile")
    picture = in_srgb(picture, profile) if profile else picture.convert("RGBA")
    picture.info = {key: info[key] for key in KEPT_INFO if key in info}
    return picture


@contextmanager
def _faults_explained(name: str) -> Iterator[None]:
    try:
        with _WARNING_FILTERS, warnings.catch_warnings(action="ignore"):
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            yield
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise UsageError(f"{name} has more than {Image.MAX_IMAGE_PIXELS:,} pixels. Scale it down first.") from error
    except UnidentifiedImageError as error:
        raise UsageError(f"{name} is not a picture in a format that can be read: {', '.join(READABLE)}.") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot read the picture {name}: {cause}.") from error


def _check_room(name: str, pixels: int, budget: int | None) -> None:
    """Refuse a picture that is too large to decode. That comes before any plan is sized, so the budget cannot."""
    needed = PEAK_PIXEL_BYTES * pixels
    if needed <= NEGLIGIBLE_BYTES:
        return
    room = available_bytes()
    if budget:
        room = min(room, budget - max(resident_bytes(), LEAST_PROCESS_BYTES))
    if needed > room:
        raise Shortfall(
            f"Reading the picture {name} needs {format_bytes(needed)} of memory, "
            f"and {format_bytes(max(room, 0))} is left. Scale it down first."
        )


def _from_deep_grey(picture: Image.Image) -> Image.Image:
    """Scale 16 bits to 8. Pillow's own conversion clips at 255, which turns nearly all of such a picture white."""
    if not picture.mode.startswith("I;16"):
        raise ValueError("its 32-bit or signed pixels have no fixed range; save it with 8 or 16 bits")
    values = np.asarray(picture)
    grey = np.rint(values / 257).astype(np.uint8)
    is_opaque = values != picture.info.get("transparency", -1)
    alpha = 255 * is_opaque.astype(np.uint8)
    return Image.fromarray(np.stack([grey, alpha], axis=-1))


def in_srgb(picture: Image.Image, profile_bytes: bytes) -> Image.Image:
    """Convert a picture from its ICC profile to sRGB with alpha. Raise ValueError if the profile cannot be applied."""
    try:
        profile = ImageCms.ImageCmsProfile(BytesIO(profile_bytes))
        space = profile.profile.xcolor_space.strip()
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(DAMAGED) from error
    if space not in ("RGB", "GRAY", "CMYK"):
        raise ValueError("its colour profile is not one for RGB, grey or CMYK. Save it again in sRGB")
    if space == "CMYK" and picture.mode == "CMYK":
        return _transformed(picture, profile, "RGB").convert("RGBA")
    if space == "RGB" and picture.mode != "CMYK":
        return _transformed(picture.convert("RGBA"), profile, "RGBA")
    if space == "GRAY" and _is_grey(picture):
        grey, alpha = picture.convert("RGBA").convert("LA").split()
        converted = _transformed(grey, profile, "RGB")
        converted.putalpha(alpha)
        return converted
    raise ValueError(
        f"its colour profile is for {space} pixels, and they are {picture.mode}. Save it again with no profile"
    )


def _transformed(picture: Image.Image, profile: ImageCms.ImageCmsProfile, mode: str) -> Image.Image:
    try:
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), picture.mode, mode)
    except ImageCms.PyCMSError as error:
        raise ValueError(DAMAGED) from error
    return transform.apply_in_place(picture) if picture.mode == mode else transform.apply(picture)


def _is_grey(picture: Image.Image) -> bool:
    """Say whether every pixel is grey. Such a picture keeps its grey profile when it is saved as RGB or a palette."""
    red, green, blue = picture.convert("RGB").split()
    return not (ImageChops.difference(red, green).getbbox() or ImageChops.difference(red, blue).getbbox())


def with_comment(text: str) -> bytes:
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment] = UNICODE + text.encode("utf-16-be")
    return exif.tobytes()


def comment_of(picture: Image.Image) -> str | None:
    comment = picture.getexif().get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.UserComment)
    if not isinstance(comment, bytes) or not comment.startswith((UNICODE, ASCII)):
        return None
    return comment[len(UNICODE) :].decode("utf-16-be" if comment.startswith(UNICODE) else "ascii", "replace")
