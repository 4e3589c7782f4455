"""Cutting a picture into the patches that Qwen's vision tower takes, as the checkpoint's image processor does."""

from math import ceil, floor, sqrt

import numpy as np
from PIL import Image

from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.families.qwen.vision import FRAMES, MERGE, PATCH
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.picture_layers import RGB
from jiuzhang_cli.multimodal.pixels import check_elongation, fractions, on_white

# transformers 5 saves the image processor's settings inside the first file, and prefers them to the second.
PROCESSOR_FILE = "processor_config.json"
IMAGE_PROCESSOR_FILE = "preprocessor_config.json"
CLASSES = ("Qwen2VLImageProcessor", "Qwen2VLImageProcessorFast", "Qwen2VLImageProcessorPil")
TOKEN_SIDE = MERGE * PATCH  # in pixels
MOST_ELONGATION = 200
PLACEHOLDER = "<|image_pad|>"  # the token that stands for a picture in a prompt


class Preprocessor:
    """How a picture is resized and cut into patches for the vision tower.

    Only `fitted` reads its limits on a picture's size. References for an edit are resized by another rule.
    """

    def __init__(self, source: Source, folder: str = "processor/") -> None:
        processor = source.config(folder + PROCESSOR_FILE, optional=True)
        if "image_processor" in processor:
            config = processor.section("image_processor")
        else:
            config = source.config(folder + IMAGE_PROCESSOR_FILE)
        if config.get("image_processor_type", str, CLASSES[0]) not in CLASSES:
            raise config.unsupported("image_processor_type")
        config.insist(do_normalize=True, do_rescale=True, rescale_factor=1 / 255)
        config.insist(patch_size=PATCH, merge_size=MERGE, temporal_patch_size=FRAMES)
        self.config = config
        self.mean = _by_colour(config, "image_mean")
        self.std = _by_colour(config, "image_std")
        if not self.std.all():
            raise config.unsupported("image_std")

    def fitted(self, picture: Image.Image) -> Image.Image:
        """Put a picture on white and resize it to whole tokens, within the limits on its pixels."""
        config = self.config
        config.insist(do_resize=True, resample=Image.Resampling.BICUBIC)
        check_elongation(picture, MOST_ELONGATION)
        limits = config.section("size")
        fewest = config.positive("min_pixels", limits.positive("shortest_edge", 56 * 56))
        most = config.positive("max_pixels", limits.positive("longest_edge", 28 * 28 * 1280))
        pixels = picture.width * picture.height
        across, down = (round(side / TOKEN_SIDE) for side in picture.size)
        if across * down * TOKEN_SIDE**2 > most:
            across, down = (max(floor(side / sqrt(pixels / most) / TOKEN_SIDE), 1) for side in picture.size)
        elif across * down * TOKEN_SIDE**2 < fewest:
            across, down = (ceil(side * sqrt(fewest / pixels) / TOKEN_SIDE) for side in picture.size)
        return on_white(picture).resize((across * TOKEN_SIDE, down * TOKEN_SIDE), Image.Resampling.BICUBIC)

    def tower_inputs(self, picture: Image.Image, table_side: int) -> dict[str, np.ndarray]:
        """Make the tower's inputs: each patch's pixels, its row and column, and its place in the table of positions."""
        rows = picture.height // PATCH
        columns = picture.width // PATCH
        pixels = (fractions(on_white(picture)) - self.mean) / self.std
        # A patch's values are ordered by colour, frame, row and column.
        patches = pixels.reshape(rows, PATCH, columns, PATCH, RGB, 1).transpose(0, 2, 4, 5, 1, 3)
        patches = patches.repeat(FRAMES, axis=3)
        positions = _in_groups(np.indices((rows, columns), np.int64).transpose(1, 2, 0))
        places = positions * (table_side - 1) / [rows - 1, columns - 1]
        return {"patches": _in_groups(patches), "positions": positions, "places": places.astype(np.float32)}


def _by_colour(config: Config, key: str) -> np.ndarray:
    values = config.items(key, float)
    if len(values) not in (1, RGB):
        raise config.fault(f"{key} must hold three numbers")
    return np.array(values, np.float32)


def _in_groups(grid: np.ndarray) -> np.ndarray:
    """Reshape [rows, columns, ...] to [1, patches, values], with the patches that will be merged next to each other."""
    rows, columns = grid.shape[:2]
    groups = grid.reshape(rows // MERGE, MERGE, columns // MERGE, MERGE, -1)
    return groups.swapaxes(1, 2).reshape(1, rows * columns, -1)
