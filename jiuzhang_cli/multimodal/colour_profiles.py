"""Applying a picture's ICC profile. Models were trained on sRGB, and phones and print shops save other colours."""

import io

from PIL import Image, ImageChops, ImageCms

DAMAGED = "its colour profile is damaged. Save it again in sRGB, or with no profile"


def in_srgb(picture: Image.Image, profile_bytes: bytes) -> Image.Image:
    """Convert a picture from its ICC profile to sRGB with alpha. Raise ValueError if the profile cannot be applied."""
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(profile_bytes))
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
