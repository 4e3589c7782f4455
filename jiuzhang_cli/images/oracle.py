"""How diffusers runs a picture model, for `against`, benchmarks and tests. Generation never imports this file."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any, ClassVar

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image

from jiuzhang_cli.checkpoints.comfy.layouts import with_tokens_as_rows
from jiuzhang_cli.checkpoints.comfy.quantisation import restored_tensors
from jiuzhang_cli.checkpoints.comfy.source import TransformerFiles
from jiuzhang_cli.checkpoints.formats.spellings import COMFY_PREFIX
from jiuzhang_cli.checkpoints.formats.stored import Tensors
from jiuzhang_cli.checkpoints.formats.tensor_files import open_tensors
from jiuzhang_cli.checkpoints.sources.single_file import Layout
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.images.inpainting import Mask, redrawn_cells
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.images.settings import Settings
from jiuzhang_cli.machines.packing import widened
from jiuzhang_cli.multimodal.pixels import on_white, vae_input

# Our names for the arguments that only some pipelines take.
OUR_OPTIONS = {"negative_prompt": "negative", "output_resolution": "image_size", "use_kv_cache": "no_prefix_cache"}


class Oracle:
    """One family's pipeline in diffusers. A family overrides `load`, `for_request`, and any argument that differs."""

    def load(self, folder: Path, dtype: torch.dtype = torch.float32) -> Any:
        """Load a folder's pipeline, to draw from a prompt at the model's defaults."""
        raise NotImplementedError

    def for_request(
        self, folder: Path, variant: str | None, file: Path | None, request: ImageRequest, settings: Settings
    ) -> Any:
        """Load the pipeline that repeats a request, in float32. `file` is the model, if it is a single file."""
        raise NotImplementedError

    def guidance(self, settings: Settings) -> dict[str, Any]:
        """Give the pipeline's arguments for our `guidance`, of which 1 means none."""
        return {"guidance_scale": settings.guidance}

    def reference(self, picture: Image.Image) -> Image.Image:
        """Prepare a reference picture as the pipeline takes it."""
        return on_white(picture)

    def init(self, request: ImageRequest, settings: Settings) -> Image.Image:
        """Prepare the `init` picture as the model sees it."""
        assert request.init_picture
        return self.reference(request.init_picture).resize(settings.size, Image.Resampling.LANCZOS)

    def pictures(self, pipeline: Any, request: ImageRequest, settings: Settings) -> dict[str, Any]:
        """Give the pipeline's arguments for `init`, `strength` and `mask`."""
        arguments: dict[str, Any] = {}
        if request.init is not None:
            arguments = {"image": self.init(request, settings), "strength": _strength(settings)}
        if mask := Mask.of(request):
            arguments["mask_image"] = Image.fromarray(mask.redrawn(settings.size)).convert("L")
        return arguments

    def arguments(self, pipeline: Any, request: ImageRequest, settings: Settings) -> dict[str, Any]:
        """Spell a request as the pipeline's arguments, and refuse one that its signature lacks."""
        takes = inspect.signature(pipeline.__call__).parameters
        width, height = settings.size
        arguments = {"prompt": settings.prompt, "num_inference_steps": settings.steps, **self.guidance(settings)}
        if request.negative is not None:
            arguments["negative_prompt"] = settings.negative
        if "width" in takes:
            arguments |= {"width": width, "height": height}
        arguments |= self.pictures(pipeline, request, settings)
        if request.image_size:
            arguments["output_resolution"] = request.image_size
        if request.no_prefix_cache:
            arguments["use_kv_cache"] = False
        if lacking := [name for name in arguments if name not in takes]:
            option = f"`{OUR_OPTIONS[lacking[0]]}`" if lacking[0] in OUR_OPTIONS else lacking[0]
            raise UsageError(f"`against` cannot repeat this request: {type(pipeline).__name__} takes no {option}.")
        return arguments


class TransformerOracle(Oracle):
    """A pipeline of a text encoder, a transformer and a VAE, each of which may come from a single file.

    diffusers reads no fp8 or int8 file, and no text encoder by itself. So jz reads the values, and diffusers gets them
    in float32. A transformer's tensors keep the file's names, which diffusers maps by its own table.
    """

    files: ClassVar[TransformerFiles]
    # The classes are given by name, since an older library may have one family and lack another.
    text_encoder: ClassVar[str]
    transformer: ClassVar[str]
    vae: ClassVar[str]
    # diffusers' pipelines for `init` without a mask and with one. Where it has none, `start_from` makes one.
    variation: ClassVar[str | None] = None
    inpainting: ClassVar[str | None] = None
    cell: ClassVar[int] = 16  # the pixels along one side of a latent pixel

    def load(self, folder: Path, dtype: torch.dtype = torch.float32, variant: str | None = None, **parts: Any) -> Any:
        """Load a folder's pipeline. Any `parts` are loaded already, and take the place of the folder's."""
        weights = {"dtype": dtype, "variant": variant}
        if "text_encoder" not in parts:
            # A config can name an attention kernel on the hub, so the library's own is asked for.
            parts["text_encoder"] = getattr(transformers, self.text_encoder).from_pretrained(
                folder / "text_encoder", attn_implementation="sdpa", **weights
            )
        pipeline = self.assembled(folder, weights, parts)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def assembled(self, folder: Path, weights: dict[str, Any], parts: dict[str, Any]) -> Any:
        """Make the pipeline of these parts, and load its others with the keywords in `weights`."""
        kind = getattr(diffusers, self.files.pipeline)
        return kind.from_pretrained(folder, trust_remote_code=False, **weights, **parts)

    def for_request(
        self, folder: Path, variant: str | None, file: Path | None, request: ImageRequest, settings: Settings
    ) -> Any:
        parts = {}
        if file:
            stored = values_in(file, partial(with_tokens_as_rows, self.files.transformer))
            tensors = {name.removeprefix(COMFY_PREFIX): values for name, values in stored.items()}
            parts["transformer"] = getattr(diffusers, self.transformer).from_single_file(
                tensors, config=str(folder), subfolder="transformer", dtype=torch.float32
            )
        if request.text_encoder:
            kind = getattr(transformers, self.text_encoder)
            parts["text_encoder"] = kind.from_pretrained(
                None,
                config=kind.config_class.from_pretrained(folder / "text_encoder"),
                state_dict=values_in(request.text_encoder, self.files.text_encoder),
                dtype=torch.float32,
                attn_implementation="sdpa",
            )
        if request.vae:
            kind = getattr(diffusers, self.vae)
            values = values_in(request.vae, self.files.vae)
            parts["vae"] = kind.from_config(self.vae_config(kind.load_config(folder / "vae"), values)).eval()
            # A file may lack what this request never runs, such as the encoder. jz has checked that it has the rest.
            parts["vae"].load_state_dict(values, strict=False)
        pipeline = self.load(folder, variant=variant, **parts)
        if task := self._task(request):
            return getattr(diffusers, task).from_pipe(pipeline)
        if request.init is not None:
            pixels = torch.from_numpy(vae_input(self.init(request, settings))).permute(0, 3, 1, 2)
            mask = self._cells(request, settings)
            start_from(pipeline, partial(self.encoded, pipeline, folder, pixels), _strength(settings), mask)
        return pipeline

    def encoded(self, pipeline: Any, folder: Path, pixels: torch.Tensor) -> torch.Tensor:
        """Encode a picture with the pipeline's own code. The result has its channels first."""
        latents: torch.Tensor = pipeline._encode_vae_image(pixels, None)
        return latents

    def pictures(self, pipeline: Any, request: ImageRequest, settings: Settings) -> dict[str, Any]:
        references = [self.reference(picture) for picture in request.references]
        if not self._task(request):
            return {"image": references} if references else {}
        arguments = super().pictures(pipeline, request, settings)
        if (cells := self._cells(request, settings)) is not None:
            arguments["mask_image"] = Image.fromarray(cells.repeat(self.cell, 0).repeat(self.cell, 1)).convert("L")
        if len(references) > 1:
            raise UsageError(f"`against` cannot repeat this request: {type(pipeline).__name__} takes one `image`.")
        return arguments | ({"image_reference": references[0]} if references else {})

    def _task(self, request: ImageRequest) -> str | None:
        if request.init is None:
            return None
        return self.variation if request.mask is None else self.inpainting

    def _cells(self, request: ImageRequest, settings: Settings) -> np.ndarray | None:
        """Mark the latent pixels that jz redraws: each that the mask touches, where diffusers looks at one place."""
        mask = Mask.of(request)
        return redrawn_cells(mask.redrawn(settings.size), self.cell) if mask else None

    def vae_config(self, config: dict[str, Any], values: dict[str, torch.Tensor]) -> dict[str, Any]:
        """Fit the folder's config to the values of a VAE's own file."""
        return config


def start_from(pipeline: Any, encode: Callable[[], torch.Tensor], strength: float, mask: np.ndarray | None) -> None:
    """Make a flow pipeline start from a picture, in the way of diffusers' img2img and inpaint pipelines for others."""
    scheduler = pipeline.scheduler
    prepare_latents, set_timesteps, step = pipeline.prepare_latents, scheduler.set_timesteps, scheduler.step
    drawn: dict[str, torch.Tensor] = {}

    def noised(sigma: torch.Tensor) -> torch.Tensor:
        return sigma * drawn["noise"] + (1 - sigma) * drawn["original"]

    def prepare_noise(*arguments: Any, **keywords: Any) -> Any:
        drawn["original"] = encode().flatten(2).transpose(1, 2)
        drawn["noise"], *others = prepare_latents(*arguments, **keywords)
        drawn["latents"] = drawn["noise"].clone()
        return drawn["latents"], *others

    @wraps(set_timesteps)
    def skip_steps(*arguments: Any, **keywords: Any) -> None:
        """Drop the first steps. The first noise level is known only now, so the latents are changed in place."""
        set_timesteps(*arguments, **keywords)
        steps = len(scheduler.timesteps)
        skipped = int(steps - steps * strength)
        scheduler.timesteps = scheduler.timesteps[skipped:]
        scheduler.sigmas = scheduler.sigmas[skipped:]
        if mask is None or strength < 1:
            drawn["latents"].copy_(noised(scheduler.sigmas[0]))

    def masked_step(*arguments: Any, **keywords: Any) -> tuple[torch.Tensor]:
        (latents,) = step(*arguments, **keywords)
        is_redrawn = torch.as_tensor(mask).reshape(1, -1, 1)
        return (torch.where(is_redrawn, latents, noised(scheduler.sigmas[scheduler.step_index])),)

    pipeline.prepare_latents = prepare_noise
    scheduler.set_timesteps = skip_steps
    scheduler.step = step if mask is None else masked_step


def _strength(settings: Settings) -> float:
    return float(settings.extras["Denoising strength"])


def drop_stored_schedule(pipeline: Any) -> None:
    """Let a count of steps replace the sigmas that a checkpoint stores, as it does in jz."""
    if pipeline.config.get("sample_sigmas"):
        pipeline.register_to_config(sample_sigmas=None)


def values_in(file: Path, layout: Layout = dict) -> dict[str, torch.Tensor]:
    """Read a file's tensors with jz's own readers, and unpack any that are quantised."""
    tensors: Tensors = layout(restored_tensors(open_tensors(file)))
    buffers = ((name, tensor.in_working_type().buffer()) for name, tensor in tensors.items())
    return {name: widened(buffer) if buffer.spec.is_packed else buffer.torch() for name, buffer in buffers}
