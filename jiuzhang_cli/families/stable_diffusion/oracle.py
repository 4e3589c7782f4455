"""Stable Diffusion in diffusers."""

import inspect
import json
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.loaders.single_file_utils import convert_controlnet_checkpoint

from jiuzhang_cli.checkpoints.formats.spellings import current_vae_name, vae_tensors
from jiuzhang_cli.checkpoints.weight_files import DIFFUSERS_NAME, weight_files
from jiuzhang_cli.errors import UsageError, ignore_note
from jiuzhang_cli.families.stable_diffusion.control_files import find_controlnet
from jiuzhang_cli.families.stable_diffusion.unet import Unet
from jiuzhang_cli.images.oracle import Oracle, values_in
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.images.schedules.diffusion_samplers import KARRAS
from jiuzhang_cli.images.settings import Settings
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.multimodal.pixels import control_picture

SCHEDULERS: dict[str, tuple[str, dict[str, Any]]] = {
    "ddim": ("DDIMScheduler", {}),
    "euler": ("EulerDiscreteScheduler", {}),
    "euler-a": ("EulerAncestralDiscreteScheduler", {}),
    "dpmpp-2m": ("DPMSolverMultistepScheduler", {"algorithm_type": "dpmsolver++"}),
    "dpmpp-2m-sde": ("DPMSolverMultistepScheduler", {"algorithm_type": "sde-dpmsolver++"}),
    "dpmpp-2s": ("DPMSolverSinglestepScheduler", {"algorithm_type": "dpmsolver++"}),
    "dpmpp-sde": ("DPMSolverSinglestepScheduler", {"algorithm_type": "sde-dpmsolver++"}),
    "unipc": ("UniPCMultistepScheduler", {}),
    "lcm": ("LCMScheduler", {}),
}
# A pipeline's parts that jz never runs or fetches.
UNUSED_PARTS = ("safety_checker", "feature_extractor", "image_encoder")
CLIP_TOKENS = 77


class StableDiffusionOracle(Oracle):
    def load(self, folder: Path, dtype: torch.dtype = torch.float32) -> Any:
        if (folder / "text_encoder_2").exists():
            pipeline = diffusers.StableDiffusionXLPipeline.from_pretrained(folder, dtype=dtype, add_watermarker=False)
        else:
            unchecked = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
            pipeline = diffusers.StableDiffusionPipeline.from_pretrained(folder, dtype=dtype, **unchecked)
            pipeline.scheduler = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def for_request(
        self, folder: Path, variant: str | None, file: Path | None, request: ImageRequest, settings: Settings
    ) -> Any:
        pipeline = _for_task(_loaded(folder, variant, file), request, variant)
        _replace_vae(pipeline, request)
        _skip_clip_layers(pipeline, request)
        _refuse_long_prompts(pipeline, settings)
        _set_scheduler(pipeline, request, settings)
        return pipeline

    def pictures(self, pipeline: Any, request: ImageRequest, settings: Settings) -> dict[str, Any]:
        arguments = super().pictures(pipeline, request, settings)
        if request.control_picture:
            name = "image" if request.init is None else "control_image"
            arguments[name] = control_picture(request.control_picture, settings.size)
            arguments["controlnet_conditioning_scale"] = request.control_scale
        return arguments


def _loaded(folder: Path, variant: str | None, file: Path | None) -> Any:
    kind = getattr(diffusers, json.loads((folder / "model_index.json").read_bytes())["_class_name"])
    unused = {name: None for name in UNUSED_PARTS if name in inspect.signature(kind).parameters}
    if file:
        return kind.from_single_file(str(file), config=str(folder), dtype=torch.float32, **unused)
    return kind.from_pretrained(folder, variant=variant, dtype=torch.float32, trust_remote_code=False, **unused)


def _refuse_long_prompts(pipeline: Any, settings: Settings) -> None:
    longest = max(map(len, pipeline.tokenizer(settings.branch_prompts).input_ids))
    if longest > CLIP_TOKENS:
        raise UsageError(f"diffusers cuts a prompt at {CLIP_TOKENS} tokens, and this one has {longest}. Shorten it.")


def _set_scheduler(pipeline: Any, request: ImageRequest, settings: Settings) -> None:
    asked = {"prediction_type": request.prediction_type, "timestep_spacing": request.spacing}
    changes = {key: value for key, value in asked.items() if value}
    pipeline.scheduler = scheduler_for(settings.sampler, pipeline.scheduler.config, **changes)


def scheduler_for(sampler: str, config: Any, **changes: Any) -> Any:
    """Make the scheduler of diffusers that does what one of our samplers does."""
    name, variant = SCHEDULERS[sampler.removesuffix(KARRAS)]
    kind = getattr(diffusers, name)
    if "use_karras_sigmas" in inspect.signature(kind.__init__).parameters:
        changes["use_karras_sigmas"] = sampler.endswith(KARRAS)
    elif sampler.endswith(KARRAS):
        raise UsageError(f"`against` cannot give `sampler={sampler}` to diffusers, whose {name} has no Karras sigmas.")
    return kind.from_config(config, **variant, **changes)


def _for_task(pipeline: Any, request: ImageRequest, variant: str | None) -> Any:
    """Switch to the pipeline for the way that the request starts: from noise, from `init`, or under a mask."""
    control = {"controlnet": _controlnet(request.control, pipeline.unet, variant)} if request.control else {}
    if request.mask is not None:
        inpainter = diffusers.AutoPipelineForInpainting.from_pipe(pipeline, **control)
        # jz redraws a latent cell if any of its pixels is marked, where diffusers would look at only one.
        prepare, side = inpainter.prepare_mask_latents, inpainter.vae_scale_factor
        inpainter.prepare_mask_latents = lambda mask, *rest: prepare(torch.max_pool2d(mask, side), *rest)
        return inpainter
    if pipeline.unet.config.in_channels != pipeline.unet.config.out_channels:
        raise UsageError("`against` needs `init` and `mask` for an inpainting model, since diffusers does.")
    task = diffusers.AutoPipelineForText2Image if request.init is None else diffusers.AutoPipelineForImage2Image
    return task.from_pipe(pipeline, **control)


def _controlnet(name: str, unet: Any, variant: str | None) -> Any:
    """Load a ControlNet with the config that jz has for it. diffusers maps a file's names by its own table."""
    found = find_controlnet(name, Unet.read(Config(json.loads(unet.to_json_string()), "unet")), variant, ignore_note)
    files = [found.source.need(file) for file in weight_files(found.source, DIFFUSERS_NAME)]
    values = {tensor: values for file in files for tensor, values in values_in(file).items()}
    network = diffusers.ControlNetModel.from_config(dict(found.config.values)).eval()
    network.load_state_dict(convert_controlnet_checkpoint(values, network.config))
    return network


def _replace_vae(pipeline: Any, request: ImageRequest) -> None:
    """Load the request's VAE. jz reads the file, since diffusers would want a config for it from the hub."""
    if request.vae:
        weights = values_in(request.vae, vae_tensors)
        pipeline.vae.load_state_dict({current_vae_name(name): values for name, values in weights.items()})


def _skip_clip_layers(pipeline: Any, request: ImageRequest) -> None:
    """Apply `clip_skip` to the encoders themselves, since diffusers' own leaves the negative prompt as it is."""
    skip = request.clip_skip
    if skip is None:
        return
    if not hasattr(pipeline, "text_encoder_2"):
        layers = pipeline.text_encoder.encoder.layers
        del layers[len(layers) - skip + 1 :]
        return

    def put_last_but_one(module: Any, inputs: Any, output: Any) -> None:
        output.hidden_states = (output.hidden_states[-skip], output.hidden_states[-1])

    for encoder in (pipeline.text_encoder, pipeline.text_encoder_2):
        encoder.register_forward_hook(put_last_but_one)
