"""A picture in a request: the name of a file, or a PIL image."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from jiuzhang_cli.declared import as_list
from jiuzhang_cli.errors import UsageError

if TYPE_CHECKING:
    from PIL.Image import Image

Picture: TypeAlias = "Path | Image"


def read_picture(picture: Any) -> Picture:
    """Accept a file's name or a PIL image. Files are read later, once the memory budget is known."""
    from PIL.Image import Image

    if isinstance(picture, Image):
        return picture
    if not isinstance(picture, str | Path):
        raise UsageError(f"A picture is given as a file name or a PIL image, not {str(picture)[:40]!r}.")
    return Path(picture)


def read_pictures(pictures: Any) -> tuple[Picture, ...]:
    return tuple(map(read_picture, as_list(pictures)))


def decoded_picture(picture: Picture, budget: int | None) -> "Image":
    """Load a file or copy an image, so that the result can go to another machine."""
    from jiuzhang_cli.multimodal.reading import copy_picture, load_picture

    return load_picture(picture, budget) if isinstance(picture, Path) else copy_picture(picture, budget)
