"""How diffusers runs a picture model, for `against`, benchmarks and tests. Generation never imports this file."""

import inspect
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import diffusers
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
from jiuzhang_cli.images.inpainting import Mask
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.images.settings import Settings
from jiuzhang_cli.machines.packing import widened
from jiuzhang_cli.multimodal.pixels import on_white

GRID = 8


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

    def arguments(self, pipeline: Any, request: ImageRequest, settings: Settings) -> dict[str, Any]:
        """Spell a request as the pipeline's arguments, and refuse one that its signature lacks."""
        takes = inspect.signature(pipeline.__call__).parameters
        width, height = (side - side % GRID for side in settings.size)  # an inpainted picture may be off the grid
        arguments = {"prompt": settings.prompt, "num_inference_steps": settings.steps, **self.guidance(settings)}
        if request.negative is not None:
            arguments["negative_prompt"] = settings.negative
        if "width" in takes:
            arguments |= {"width": width, "height": height}
        if request.init_picture is not None:
            arguments["image"] = on_white(request.init_picture).resize((width, height), Image.Resampling.LANCZOS)
            arguments["strength"] = float(settings.extras["Denoising strength"])
        if mask := Mask.of(request):
            arguments["mask_image"] = Image.fromarray(mask.redrawn((width, height))).convert("L")
        if request.references:
            arguments["image"] = [self.reference(picture) for picture in request.references]
        if request.image_size:
            arguments["output_resolution"] = request.image_size
        if request.no_prefix_cache:
            arguments["use_kv_cache"] = False
        if lacking := [name for name in arguments if name not in takes]:
            raise UsageError(f"`against` cannot repeat this request: {type(pipeline).__name__} takes no {lacking[0]}.")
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
        return self.load(folder, variant=variant, **parts)

    def vae_config(self, config: dict[str, Any], values: dict[str, torch.Tensor]) -> dict[str, Any]:
        """Fit the folder's config to the values of a VAE's own file."""
        return config


def drop_stored_schedule(pipeline: Any) -> None:
    """Let a count of steps replace the sigmas that a checkpoint stores, as it does in jz."""
    if pipeline.config.get("sample_sigmas"):
        pipeline.register_to_config(sample_sigmas=None)


def values_in(file: Path, layout: Layout = dict) -> dict[str, torch.Tensor]:
    """Read a file's tensors with jz's own readers, and unpack any that are quantised."""
    tensors: Tensors = layout(restored_tensors(open_tensors(file)))
    buffers = ((name, tensor.in_working_type().buffer()) for name, tensor in tensors.items())
    return {name: widened(buffer) if buffer.spec.is_packed else buffer.torch() for name, buffer in buffers}
