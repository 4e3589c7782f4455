"""Where a picture's denoising starts: noise, an `init` picture, or the part of one that a mask leaves."""

from collections.abc import Mapping
from math import hypot

import numpy as np
from PIL import Image

from jiuzhang_cli.engine.buffers import Array, Buffer
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.images.inpainting import Mask, redrawn_cells
from jiuzhang_cli.images.schedules.diffusion_samplers import DiffusionSampler
from jiuzhang_cli.multimodal.noise import Noise
from jiuzhang_cli.multimodal.pixels import on_white, vae_input
from jiuzhang_cli.multimodal.runner import Runner, check_finite


class Canvas:
    """Random numbers are drawn in the order of diffusers' pipelines.

    An inpainting UNet is shown the mask and what lies outside it, and with no mask is told to redraw everything.
    For any other, the sampler puts back what lies outside the mask after each step.
    """

    def __init__(
        self, plan: Plan, init: Image.Image | None, mask: Mask | None, strength: float, unet_inpaints: bool
    ) -> None:
        """`plan` is the VAE's encoder, which has the output `clean` only if it was built for inpainting."""
        _, height, width, _ = plan.pond["image"].shape
        scale = height // plan.pond["latents"].shape[1]
        self.plan = plan
        self.unet_inputs: Mapping[str, Array] = {}  # those of the picture that was last begun
        self._unet_inpaints = unet_inpaints
        self._is_inpainting = "clean" in plan.pond
        self._starts_from_noise = self._is_inpainting and strength == 1
        self._pixels = np.zeros((1, height, width, 3), np.float32)
        if init is not None:
            self._pixels = vae_input(on_white(init).resize((width, height), Image.Resampling.LANCZOS))
        redrawn = mask.redrawn((width, height)) if mask else np.ones((height, width), bool)
        self._redrawn = redrawn[None, :, :, None]
        self._latent_mask = redrawn_cells(redrawn, scale)[None, :, :, None].astype(np.float32)
        if not self._latent_mask.any():
            raise UsageError("The `mask` has no white area and no hole, so nothing would be redrawn.")

    def begin(self, runner: Runner, sampler: DiffusionSampler, noise: Noise) -> Array:
        """The first latents of one picture."""
        sigma = sampler.first_sigma
        weights = [1 / hypot(1, sigma), sigma / hypot(1, sigma)]
        if self._starts_from_noise:
            weights = [0, sampler.first_noise_scale]
        latents: Array
        if self._unet_inpaints and self._starts_from_noise:
            latents = noise.draw() * sampler.first_noise_scale
        else:
            draw = noise.draw()
            first_noise = noise.draw()
            encoded = self._encoded(runner, self._pixels, draw, first_noise, weights)
            latents = encoded["latents"]
        if not self._is_inpainting:
            return latents
        draw = noise.draw()  # diffusers draws this even for a UNet that does not use it
        if self._unet_inpaints:
            outside = self._encoded(runner, self._pixels * ~self._redrawn, draw, draw, [1, 0])["clean"]
            self.unet_inputs = {"mask": self._latent_mask, "masked_latents": outside}
        else:
            mask = np.repeat(self._latent_mask, first_noise.shape[-1], axis=-1)
            sampler.keep(mask=mask, original=encoded["clean"], original_noise=first_noise)
        return latents

    def _encoded(
        self, runner: Runner, pixels: np.ndarray, draw: np.ndarray, noise: np.ndarray, weights: list[float]
    ) -> dict[str, Buffer]:
        outputs = runner.results(self.plan, image=pixels, draw=draw, noise=noise, weights=np.array(weights, np.float32))
        check_finite(outputs["latents"], "VAE encoder")
        return outputs
