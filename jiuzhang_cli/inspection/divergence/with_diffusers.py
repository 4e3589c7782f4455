"""Repeating a picture in diffusers, from the same prompt, settings and seed."""

import inspect
from typing import Any

import diffusers
import torch
from PIL import Image

from jiuzhang_cli.checkpoints.formats.spellings import current_vae_name, vae_tensors
from jiuzhang_cli.errors import ModelError, UsageError
from jiuzhang_cli.images.inpainting import Mask
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.images.schedules.diffusion_samplers import KARRAS
from jiuzhang_cli.images.settings import Settings
from jiuzhang_cli.inspection.divergence.recording import replaying
from jiuzhang_cli.inspection.divergence.replays import Files, ImageReplay, Logs
from jiuzhang_cli.inspection.divergence.single_files import FAMILIES, pipeline_with_files, values_in
from jiuzhang_cli.multimodal.pixels import on_white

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
GRID = 8


def check(model: str, pipeline_class: str) -> None:
    if not hasattr(diffusers, pipeline_class):
        raise ModelError(f"{model} has no reference: diffusers {diffusers.__version__} lacks {pipeline_class}.")


def replay(files: Files, pipeline_class: str, work: ImageReplay, logs: Logs, threads: int) -> None:
    torch.set_num_threads(threads)
    request = work.request
    pipeline = _loaded(files, pipeline_class, request)
    if hasattr(pipeline, "unet"):
        pipeline = _for_task(pipeline, request)
        _replace_vae(pipeline, request)
        _skip_clip_layers(pipeline, request)
    pipeline.set_progress_bar_config(disable=True)
    _refuse_long_prompts(pipeline, work.settings)
    _set_schedule(pipeline, request, work.settings)
    _add_loras(pipeline, request)
    arguments = _arguments(pipeline, request, work.settings)
    with replaying(pipeline, logs):
        for seed in work.seeds:
            pipeline(**arguments, generator=torch.Generator().manual_seed(seed))


def _loaded(files: Files, pipeline_class: str, request: ImageRequest) -> Any:
    if pipeline_class in FAMILIES:
        return pipeline_with_files(FAMILIES[pipeline_class], files, request)
    kind = getattr(diffusers, pipeline_class)
    unused = {name: None for name in UNUSED_PARTS if name in inspect.signature(kind).parameters}
    if files.weights:
        single = str(files.weights[0])
        return kind.from_single_file(single, config=str(files.folder), dtype=torch.float32, **unused)
    return kind.from_pretrained(
        files.folder, variant=files.variant, dtype=torch.float32, trust_remote_code=False, **unused
    )


def _refuse_long_prompts(pipeline: Any, settings: Settings) -> None:
    tokenizer = getattr(pipeline, "tokenizer", None)
    if type(tokenizer).__name__.startswith("CLIP"):
        longest = max(map(len, pipeline.tokenizer(settings.branch_prompts).input_ids))
        if longest > CLIP_TOKENS:
            raise UsageError(
                f"diffusers cuts a prompt at {CLIP_TOKENS} tokens, and this one has {longest}. Shorten it."
            )


def _set_schedule(pipeline: Any, request: ImageRequest, settings: Settings) -> None:
    if request.steps and pipeline.config.get("sample_sigmas"):  # steps replace a stored schedule, as in jz
        pipeline.register_to_config(sample_sigmas=None)
    if type(pipeline.scheduler).__name__.startswith("FlowMatch"):
        return
    changes = {"prediction_type": request.prediction_type, "timestep_spacing": request.spacing}
    config = pipeline.scheduler.config
    pipeline.scheduler = scheduler_for(
        settings.sampler, config, **{key: value for key, value in changes.items() if value}
    )


def scheduler_for(sampler: str, config: Any, **changes: Any) -> Any:
    """diffusers' scheduler that does what one of our samplers does."""
    name, variant = SCHEDULERS[sampler.removesuffix(KARRAS)]
    kind = getattr(diffusers, name)
    if "use_karras_sigmas" in inspect.signature(kind.__init__).parameters:
        changes["use_karras_sigmas"] = sampler.endswith(KARRAS)
    elif sampler.endswith(KARRAS):
        raise UsageError(f"`against` cannot give `sampler={sampler}` to diffusers, whose {name} has no Karras sigmas.")
    return kind.from_config(config, **variant, **changes)


def _for_task(pipeline: Any, request: ImageRequest) -> Any:
    """Stable Diffusion has a pipeline for each way to start."""
    if request.mask is not None:
        inpainter = diffusers.AutoPipelineForInpainting.from_pipe(pipeline)
        # jz redraws a latent cell if any of its pixels is marked, where diffusers would look at only one.
        prepare, side = inpainter.prepare_mask_latents, inpainter.vae_scale_factor
        inpainter.prepare_mask_latents = lambda mask, *rest: prepare(torch.max_pool2d(mask, side), *rest)
        return inpainter
    if pipeline.unet.config.in_channels != pipeline.unet.config.out_channels:
        raise UsageError("`against` needs `init` and `mask` for an inpainting model, since diffusers does.")
    task = diffusers.AutoPipelineForText2Image if request.init is None else diffusers.AutoPipelineForImage2Image
    return task.from_pipe(pipeline)


def _replace_vae(pipeline: Any, request: ImageRequest) -> None:
    """diffusers' loader for single files takes a config only from a folder or the hub, so jz reads the file."""
    if request.vae:
        weights = values_in(request.vae, vae_tensors)
        pipeline.vae.load_state_dict({current_vae_name(name): values for name, values in weights.items()})


def _skip_clip_layers(pipeline: Any, request: ImageRequest) -> None:
    """diffusers' own `clip_skip` leaves the negative prompt as it is, so the encoders themselves are changed."""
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


def _add_loras(pipeline: Any, request: ImageRequest) -> None:
    names = [f"lora{index}" for index in range(len(request.lora))]
    for name, (file, _) in zip(names, request.lora, strict=True):
        pipeline.load_lora_weights(str(file.absolute().parent), weight_name=file.name, adapter_name=name)
    if names:
        pipeline.set_adapters(names, [weight for _, weight in request.lora])


def _arguments(pipeline: Any, request: ImageRequest, settings: Settings) -> dict[str, Any]:
    """The request in the pipeline's own words, which its signature shows."""
    takes = inspect.signature(pipeline.__call__).parameters
    width, height = (side - side % GRID for side in settings.size)  # an inpainted picture may be off the grid
    arguments: dict[str, Any] = {"prompt": settings.prompt, "num_inference_steps": settings.steps}
    arguments["true_cfg_scale" if "true_cfg_scale" in takes else "guidance_scale"] = settings.guidance
    if request.negative is not None or (settings.negative is not None and "true_cfg_scale" in takes):
        arguments["negative_prompt"] = settings.negative
    if "width" in takes:
        arguments |= {"width": width, "height": height}
    if request.init_picture is not None:
        arguments["image"] = on_white(request.init_picture).resize((width, height), Image.Resampling.LANCZOS)
        arguments["strength"] = float(settings.extras["Denoising strength"])
    if mask := Mask.of(request):
        arguments["mask_image"] = Image.fromarray(mask.redrawn((width, height))).convert("L")
    if request.references:
        sees_alpha = isinstance(pipeline, diffusers.QwenImage21Pipeline)
        arguments["image"] = [picture if sees_alpha else on_white(picture) for picture in request.references]
    if request.image_size:
        arguments["output_resolution"] = request.image_size
    if request.no_prefix_cache:
        arguments["use_kv_cache"] = False
    if lacking := [name for name in arguments if name not in takes]:
        raise UsageError(f"`against` cannot repeat this request: {type(pipeline).__name__} takes no {lacking[0]}.")
    return arguments
