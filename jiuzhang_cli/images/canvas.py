"""Starting from an `init` picture: its size, its latents, and the part of them that a mask keeps.

A family supplies only the plan that encodes a picture.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

import numpy as np
from PIL import Image

from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.images.denoising import Sampler, Start
from jiuzhang_cli.images.inpainting import Mask, redrawn_cells
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.images.settings import Settings, check_grid, exact_text
from jiuzhang_cli.multimodal.noise import Noise
from jiuzhang_cli.multimodal.pixels import on_white, vae_input
from jiuzhang_cli.multimodal.runner import Runner, check_finite
from jiuzhang_cli.units import LARGEST_SIDE, Size

INIT_OPTIONS = frozenset({"init", "strength", "mask"})
# As in diffusers' pipelines for flow models. At 0.8, a model of four steps would skip none, and ignore the picture.
DEFAULT_STRENGTH = 0.6
RGBA = 4


class Canvas:
    """The `init` picture and any mask, at the size that is drawn."""

    default_strength = DEFAULT_STRENGTH  # with no mask
    original: np.ndarray  # the picture's latents, once a drawing with a mask has begun

    def __init__(self, request: ImageRequest, plan: Plan) -> None:
        """Scale the pictures for `plan`, which turns an `image` into `latents`, and may take a random `draw`.

        A plan that takes `noise` and two `weights` mixes that in itself. With a mask it must then give `clean` too.
        """
        _, height, width, channels = plan.pond["image"].shape
        self.plan = plan
        self.mask = Mask.of(request)
        is_variation = request.init is not None and self.mask is None
        self.strength = request.strength or (self.default_strength if is_variation else 1.0)
        self._request = request
        self._pixels = np.zeros((1, height, width, channels), np.float32)
        if init := request.init_picture:
            picture = init if channels == RGBA else on_white(init)
            self._pixels = vae_input(picture.resize((width, height), Image.Resampling.LANCZOS))
        self._redrawn = self.mask.redrawn((width, height)) if self.mask else np.ones((height, width), bool)
        if not self._redrawn.any():
            raise UsageError("The `mask` has no white area and no hole, so nothing would be redrawn.")

    @classmethod
    def of(cls, request: ImageRequest, size: Size, encode_plan: Callable[[int, int], Plan]) -> Self | None:
        """Return the request's canvas, if it has an `init` picture. `encode_plan` takes a height and a width."""
        width, height = size
        return None if request.init is None else cls(request, encode_plan(height, width))

    def begin(self, runner: Runner, sampler: Sampler, noise: Noise, draw_noise: Callable[[], np.ndarray]) -> Start:
        """Mix the picture's latents with as much noise as the first step expects.

        Random numbers are drawn in the order of diffusers' pipelines.
        """
        draws = {"draw": noise.draw()} if "draw" in self.plan.pond else {}
        first_noise = draw_noise()
        weights = (0.0, sampler.first_noise_scale) if self.mask and self.strength == 1 else sampler.mixture(0)
        encoded = self._encoded(runner, self._pixels, first_noise, weights, **draws)
        latents = encoded["latents"].reshape(first_noise.shape)
        if not self.mask:
            return Start(latents)
        self.original = encoded["clean"]
        original = self.original.reshape(first_noise.shape)
        if draws:
            noise.draw()  # diffusers also encodes the masked picture, even for a model that does not read it
        mask = np.repeat(self._redrawn_cells(), first_noise.shape[-1], axis=-1).reshape(first_noise.shape)
        return Start(latents, {"mask": mask, "original": original, "original_noise": first_noise})

    def finished(self, drawn: Image.Image) -> Image.Image:
        """Put back every pixel that lies outside the mask."""
        return self.mask.applied(drawn, kept_size(self._request) or drawn.size) if self.mask else drawn

    def recorded(self, settings: Settings) -> Settings:
        """Return the settings with the strength, and with the size of the finished picture."""
        if self._request.init is None:
            return settings
        extras = {"Denoising strength": exact_text(self.strength), **settings.extras}
        return replace(settings, size=kept_size(self._request) or settings.size, extras=extras)

    def _encoded(
        self, runner: Runner, pixels: np.ndarray, noise: np.ndarray, weights: tuple[float, float], **draws: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Encode pixels as `clean` latents, and give as `latents` their sum with `noise` by the two `weights`."""
        noise = noise.reshape(self.plan.pond["latents"].shape)
        if "noise" in self.plan.pond:
            return self._run(runner, image=pixels, noise=noise, weights=np.array(weights, np.float32), **draws)
        clean = self._run(runner, image=pixels, **draws)["latents"]
        return {"clean": clean, "latents": weights[0] * clean + weights[1] * noise}

    def _run(self, runner: Runner, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        outputs = runner.results(self.plan, **inputs)
        check_finite(outputs["latents"], "VAE encoder")
        if runner.session.dry:
            return {name: np.zeros(output.shape, np.float32) for name, output in outputs.items()}
        return {name: np.array(output.numpy()) for name, output in outputs.items()}

    def _redrawn_cells(self) -> np.ndarray:
        """Return 1 for each latent pixel that is redrawn and 0 for the others, shaped [1, height, width, 1]."""
        side = len(self._redrawn) // self.plan.pond["latents"].shape[1]
        return redrawn_cells(self._redrawn, side)[None, :, :, None].astype(np.float32)


def kept_size(request: ImageRequest) -> Size | None:
    """Return the size that a masked picture keeps, even if the model must draw at another."""
    init = request.init_picture
    keeps_size = init is not None and request.mask is not None and request.given_size in (None, init.size)
    return init.size if init and keeps_size else None


def leading_size(request: ImageRequest) -> Size | None:
    """Return the size of the `init` picture, if the size to draw at is to follow it."""
    init = request.init_picture
    return init.size if init and (request.given_size is None or kept_size(request)) else None


def chosen_size(request: ImageRequest, grid: int, default: Size) -> Size:
    """Return the size to draw at: the request's, or else the `init` picture's on the grid, or else the default."""
    if leading := leading_size(request):
        return size_on_grid(leading, grid)
    size = request.given_size or default
    check_grid(size, grid)
    return size


def size_on_grid(size: Size, grid: int, option: str = "init") -> Size:
    """Round down each side of the picture that is given as `option`, to a multiple of `grid`."""
    width, height = size
    if min(width, height) < grid or max(width, height) > LARGEST_SIDE:
        raise UsageError(
            f"The `{option}` picture is {width}x{height}. Give a `size` with sides from {grid} to {LARGEST_SIDE}."
        )
    return width // grid * grid, height // grid * grid
