"""Reference pictures, each resized once. The vision tower sees them on white, and the VAE sees their alpha."""

from collections.abc import Sequence
from math import sqrt

from PIL import Image

from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.families.qwen.preprocessor import Preprocessor
from jiuzhang_cli.families.qwen.vision import MERGE, VisionTower
from jiuzhang_cli.families.qwen_image.vae import SCALE, Vae
from jiuzhang_cli.images.attachments import as_one_sequence, reference_latents
from jiuzhang_cli.multimodal.runner import PlanCache, Runner, check_finite
from jiuzhang_cli.units import LARGEST_SIDE, Size

# Every picture's sides are multiples of this: the pixels of one of the text encoder's image tokens.
GRID = MERGE * SCALE


class References:
    def __init__(
        self,
        pictures: Sequence[Image.Image],
        side: int,
        tower: VisionTower,
        vae: Vae,
        preprocessor: Preprocessor,
        plans: PlanCache,
    ) -> None:
        """Scale each picture to about `side` squared pixels, and build its plans."""
        self.tower = tower
        self.preprocessor = preprocessor
        self.pictures = [picture.resize(_scaled(picture.size, side), Image.Resampling.LANCZOS) for picture in pictures]
        self.grids = [(picture.height // SCALE, picture.width // SCALE) for picture in self.pictures]
        self.vision_plan = plans.get(tower.plan, max(height * width for height, width in self.grids))
        self.vae_plans = [plans.get(vae.encode_plan, picture.height, picture.width) for picture in self.pictures]

    def features(self, runner: Runner) -> list[Buffer]:
        """Run the tower, and return each of its outputs for all the pictures end to end. The final one comes first."""
        by_picture = []
        for picture in self.pictures:
            inputs = self.preprocessor.tower_inputs(picture, self.tower.table_side)
            by_picture.append(runner.results(self.vision_plan, **inputs))
        features = []
        for index in range(1 + len(self.tower.deepstack)):
            features.append(as_one_sequence(runner, [outputs[f"level.{index}"] for outputs in by_picture]))
        check_finite(features[0], "vision")
        return features

    def latents(self, runner: Runner) -> Buffer:
        return reference_latents(runner, self.pictures, self.vae_plans)


def _scaled(size: Size, side: int) -> Size:
    """Find the size on the grid that has the same shape, and about `side` squared pixels."""
    ratio = size[0] / size[1]
    exact_width = sqrt(side * side * ratio)
    width = round(exact_width / GRID) * GRID
    height = round(exact_width / ratio / GRID) * GRID
    if min(width, height) < GRID or max(width, height) > LARGEST_SIDE:
        raise UsageError(
            f"At `image_size={side}`, a {size[0]}x{size[1]} reference would be {width}x{height}, "
            f"and its sides must be {GRID} to {LARGEST_SIDE}. Crop it, or change `image_size`."
        )
    return width, height
