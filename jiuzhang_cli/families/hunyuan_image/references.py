"""Reference pictures, for an edit or for a question. The decoder sees each as its latents and as its features.

So a picture is resized twice: to its bucket for the VAE, and to whole patches for the vision tower.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from math import ceil

import numpy as np
from PIL import Image

from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.checkpoints.weight_files import TEXT
from jiuzhang_cli.engine.buffers import Array, Buffer
from jiuzhang_cli.families.hunyuan_image.backbone import LATENTS_IN, TOWER, VAE_ENCODER, all_but
from jiuzhang_cli.families.hunyuan_image.sequence import TokenSequence, nearest_bucket
from jiuzhang_cli.families.hunyuan_image.template import ReferenceShape, Template, latent_grid
from jiuzhang_cli.families.hunyuan_image.vae import Vae
from jiuzhang_cli.families.hunyuan_image.vision import PATCH, PATCH_VALUES, VisionTower
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.picture_layers import Grid
from jiuzhang_cli.multimodal.noise import Noise
from jiuzhang_cli.multimodal.pixels import check_elongation, digest, on_white, vae_input
from jiuzhang_cli.multimodal.prompts import PicturePlans, Pictures, Splice, SpliceInputs
from jiuzhang_cli.multimodal.runner import PlanCache, Runner, check_finite
from jiuzhang_cli.units import Size

# The narrowest bucket is 4 to 1. A picture is scaled before it is cropped, so a far narrower one would grow huge.
MOST_ELONGATION = 32

# SigLIP2's processor searches between these scales, and stops at this precision.
SMALLEST_SCALE = 1e-6
LARGEST_SCALE = 100.0
PRECISION = 1e-5


class References:
    def __init__(self, pictures: Sequence[Image.Image], config: Config, template: Template, plans: PlanCache) -> None:
        self.pictures = pictures
        self.template = template
        self.vae = Vae.read(config)
        self.tower = VisionTower.read(config)
        self.shapes = tuple(map(self._shape, pictures))
        self.latent_shapes = [(*latent_grid(shape.size), self.vae.channels) for shape in self.shapes]
        self._plans = plans

    @cached_property
    def vae_part(self) -> Part:
        sizes = [shape.size for shape in self.shapes]
        plans = [self._plans.get(self.vae.encode_plan, height, width) for width, height in sizes]
        return Part(TEXT, plans, all_but(VAE_ENCODER))

    @cached_property
    def vision_part(self) -> Part:
        """Group the vision plans: for each picture in turn, the tower's and the one that embeds its latents."""
        plans = []
        for shape, latent_shape in zip(self.shapes, self.latent_shapes, strict=True):
            plans.append(self._plans.get(self.tower.plan, *shape.patches))
            plans.append(self._plans.get(self.template.backbone.reference_plan, latent_shape))
        return Part(TEXT, plans, all_but(TOWER, LATENTS_IN))

    def in_sequence(self, sequence: TokenSequence, seed: int) -> Pictures:
        """Place each picture in the sequence as two splices: its timestep token, which is causal, and its block."""
        positions = sequence.positions()
        splices = []
        for content, block in zip(self._digests, sequence.blocks, strict=False):  # a target's block may follow
            timestep = block.start - 1
            splices.append(Splice(timestep, positions[timestep : block.start], block.start, "timestep"))
            splices.append(Splice(block.start, positions[block.start : block.end], block.end, (content, seed)))
        lengths = frozenset(splice.end - splice.start for splice in splices)
        plans = PicturePlans(self.shapes, lengths, [self.vae_part, self.vision_part])
        return Pictures(splices, plans, partial(self._encoded, seed=seed))

    @cached_property
    def _digests(self) -> list[bytes]:
        return [digest(picture) for picture in self.pictures]

    def _shape(self, picture: Image.Image) -> ReferenceShape:
        check_elongation(picture, MOST_ELONGATION)
        down, across = patch_grid(picture.size, self.tower.tokens)
        bucket = nearest_bucket(picture.size, self.template.buckets)
        return ReferenceShape(bucket, (down, across), padding=self.tower.tokens - down * across)

    def _encoded(self, runner: Runner, seed: int) -> list[SpliceInputs]:
        with runner.phase("vae_encode"):
            all_latents = self._latents(runner, seed)
        splices = []
        with runner.phase("vision"):
            for index, latents in enumerate(all_latents):
                splices += self._embedded(runner, index, latents)
        return splices

    def _latents(self, runner: Runner, seed: int) -> list[Buffer]:
        """Draw each picture's latents from its posterior, with the seed's first random numbers."""
        noise = Noise(seed, self.latent_shapes[0], runner.session.dry)
        all_latents = []
        for index, plan in enumerate(self.vae_part.plans):
            image = vae_input(covering(on_white(self.pictures[index]), self.shapes[index].size))
            latents = runner.results(plan, image=image, draw=noise.draw(self.latent_shapes[index]))["latents"]
            check_finite(latents, "VAE encoder")
            all_latents.append(latents)
        return all_latents

    def _embedded(self, runner: Runner, index: int, latents: Buffer) -> list[SpliceInputs]:
        """Compute the inputs of one picture's two splices."""
        tower_plan, latents_plan = self.vision_part.plans[2 * index : 2 * index + 2]
        features = runner.results(tower_plan, patches=self._patches(runner, index))["features"]
        embedded = runner.results(latents_plan, latents=latents, timestep=np.zeros((1, 1, 1), np.float32))
        _, latent_tokens, width = embedded["tokens"].shape
        tokens = latent_tokens + 1 + self.tower.tokens
        separator = runner.zeros((1, 1, width))
        block = runner.joined([embedded["tokens"], separator, features], (1, tokens, width))
        check_finite(block, "vision")
        is_text = np.zeros((1, tokens, 1), np.float32)
        is_text[0, latent_tokens] = 1  # the separator keeps its own embedding
        return [
            {"spliced": embedded["time_token"], "is_text": np.zeros((1, 1, 1), np.float32)},
            {"spliced": block, "is_text": is_text},
        ]

    def _patches(self, runner: Runner, index: int) -> Array:
        if runner.session.dry:  # which does not import Torch
            return runner.zeros((1, self.tower.tokens, PATCH_VALUES))
        return patches(on_white(self.pictures[index]), self.shapes[index].patches, self.tower.tokens)


def covering(picture: Image.Image, size: Size) -> Image.Image:
    """Scale a picture until it just covers the size, and crop it to that about the centre."""
    width, height = size
    if picture.height / picture.width < height / width:
        scaled = (round(height / picture.height * picture.width), height)
    else:
        scaled = (width, round(width / picture.width * picture.height))
    left = round((scaled[0] - width) / 2)
    top = round((scaled[1] - height) / 2)
    return picture.resize(scaled, Image.Resampling.LANCZOS).crop((left, top, left + width, top + height))


def patch_grid(size: Size, most_patches: int) -> Grid:
    """Find the grid at the largest scale whose sides, rounded up to whole patches, need at most `most_patches`."""
    width, height = size

    def grid_at(scale: float) -> Grid:
        return ceil(height * scale / PATCH), ceil(width * scale / PATCH)

    fitting = SMALLEST_SCALE
    too_large = LARGEST_SCALE
    while too_large - fitting >= PRECISION:
        middle = (fitting + too_large) / 2
        down, across = grid_at(middle)
        if down * across <= most_patches:
            fitting = middle
        else:
            too_large = middle
    return grid_at(fitting)


def patches(picture: Image.Image, grid: Grid, tokens: int) -> np.ndarray:
    """Make the tower's input, from -1 to 1 and padded with zeros. Torch resizes it, as Pillow rounds differently."""
    import torch
    import torch.nn.functional as F

    down, across = grid
    planes = torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None]
    resized = F.interpolate(planes, (down * PATCH, across * PATCH), mode="bilinear", antialias=True)
    squares = resized[0].numpy().reshape(3, down, PATCH, across, PATCH).transpose(1, 3, 2, 4, 0)
    padded = np.zeros((1, tokens, PATCH_VALUES), np.float32)
    padded[0, : down * across] = squares.reshape(-1, PATCH_VALUES) / 127.5 - 1
    return padded
