"""diffusers, on the same folder and in the same arithmetic. The parity tests use these pipelines too."""

import json
from pathlib import Path
from time import perf_counter
from typing import Any

import diffusers
import numpy as np
import torch
import transformers

from jiuzhang_cli.errors import Note, UsageError
from jiuzhang_cli.inspection.benchmarks.contenders.contender import Contender
from jiuzhang_cli.inspection.benchmarks.pictures import keep_picture
from jiuzhang_cli.inspection.benchmarks.results import Figures
from jiuzhang_cli.inspection.benchmarks.workload import IMAGE_PROMPT, WARM_UP_STEPS, Workload
from jiuzhang_cli.multimodal.pixels import on_white
from jiuzhang_cli.multimodal.reading import load_picture
from jiuzhang_cli.runtime.devices import find_device

DEFAULT_IMAGE_SIZE = 1024


class StillsProcessor(transformers.Qwen3VLProcessor):  # type: ignore[misc]
    """The stock processor without its video half, which would need torchvision."""

    def check_argument_for_proper_class(self, argument_name: str, argument: Any) -> None:
        pass


def qwen_image_pipeline(
    folder: Path, dtype: torch.dtype = torch.float32, variant: str | None = None, **parts: Any
) -> Any:
    """The `parts` are loaded already, and take the place of the folder's."""
    weights = {"dtype": dtype, "variant": variant}
    processor = StillsProcessor(
        image_processor=transformers.Qwen2VLImageProcessorPil.from_pretrained(folder / "processor"),
        tokenizer=transformers.AutoTokenizer.from_pretrained(folder / "processor", trust_remote_code=False),
        chat_template=(folder / "processor/chat_template.jinja").read_text(encoding="utf-8"),
    )
    # A config can name an attention kernel on the hub, so the library's own is asked for.
    encoder = parts.get("text_encoder") or transformers.Qwen3VLForConditionalGeneration.from_pretrained(
        folder / "text_encoder", attn_implementation="sdpa", **weights
    )
    for name, kind in (
        ("vae", diffusers.AutoencoderKLQwenImage21),
        ("transformer", diffusers.QwenImage21Transformer2DModel),
    ):
        if name not in parts:
            parts[name] = kind.from_pretrained(folder / name, **weights)
    pipeline = diffusers.QwenImage21Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler.from_pretrained(folder / "scheduler"),
        vae=parts["vae"],
        transformer=parts["transformer"],
        text_encoder=encoder,
        processor=processor,
        sample_sigmas=json.loads((folder / "model_index.json").read_bytes()).get("sample_sigmas"),
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def klein_pipeline(folder: Path, dtype: torch.dtype = torch.float32, variant: str | None = None, **parts: Any) -> Any:
    weights = {"dtype": dtype, "variant": variant}
    encoder = parts.pop("text_encoder", None) or transformers.Qwen3ForCausalLM.from_pretrained(
        folder / "text_encoder", attn_implementation="sdpa", **weights
    )
    pipeline = diffusers.Flux2KleinPipeline.from_pretrained(
        folder, text_encoder=encoder, trust_remote_code=False, **weights, **parts
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def stable_diffusion_pipeline(folder: Path, dtype: torch.dtype = torch.float32) -> Any:
    if (folder / "text_encoder_2").exists():
        pipeline = diffusers.StableDiffusionXLPipeline.from_pretrained(folder, dtype=dtype, add_watermarker=False)
    else:
        unchecked = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
        pipeline = diffusers.StableDiffusionPipeline.from_pretrained(folder, dtype=dtype, **unchecked)
        pipeline.scheduler = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


class Diffusers(Contender):
    label = "diffusers"

    def __init__(self, workload: Workload, note: Note) -> None:
        super().__init__(workload, note)
        self.device = find_device(workload.options.device, workload.threads)
        self.device.use_threads()
        assert workload.size
        width, height = workload.size
        self.settings: dict[str, Any] = {"width": width, "height": height}
        folder = Path(workload.folder)
        dtype = getattr(torch, workload.arithmetic)
        if (folder / "unet").exists():
            self.pipeline = stable_diffusion_pipeline(folder, dtype)
            denoiser = self.pipeline.unet
        elif json.loads((folder / "model_index.json").read_bytes())["_class_name"] == "Flux2KleinPipeline":
            if workload.image_size:
                raise UsageError("diffusers cannot take `image_size` for this model. Drop it.")
            self.pipeline = klein_pipeline(folder, dtype)
            denoiser = self.pipeline.transformer
            self.settings["image"] = [on_white(load_picture(Path(file))) for file in workload.images] or None
        else:
            self.pipeline = qwen_image_pipeline(folder, dtype)
            denoiser = self.pipeline.transformer
            self.settings["image"] = [load_picture(Path(file)) for file in workload.images] or None
            self.settings["output_resolution"] = workload.image_size or DEFAULT_IMAGE_SIZE
            if workload.steps:  # which replace a stored schedule, as they do in jz
                self.pipeline.register_to_config(sample_sigmas=None)
        self.pipeline.to(self.device.name)

        self.denoiser_times: list[float] = []  # when each call started and ended
        denoiser.register_forward_pre_hook(self._note_time)
        denoiser.register_forward_hook(self._note_time)

    def warm_up(self) -> None:
        self._draw(WARM_UP_STEPS)

    def measure(self) -> Figures:
        self.denoiser_times.clear()
        start = perf_counter()
        picture = self._draw(self.workload.peer_steps)
        end = perf_counter()
        keep_picture(self.workload, self.label, np.array(picture))
        first_step_start, *_, last_step_end = self.denoiser_times
        seconds = {
            "picture": end - start,
            "prefix and denoise": last_step_end - first_step_start,
            "vae": end - last_step_end,
        }
        return {name: [1000 * taken] for name, taken in seconds.items()}

    def whole_command(self) -> None:
        self._draw(self.workload.peer_steps).save(Path(self.workload.scratch, "diffusers.png"))

    def _note_time(self, *hook_arguments: object) -> None:
        self.device.synchronize()
        self.denoiser_times.append(perf_counter())

    def _draw(self, steps: int) -> Any:
        generator = torch.Generator().manual_seed(0)
        return self.pipeline(
            prompt=IMAGE_PROMPT, generator=generator, num_inference_steps=steps, **self.settings
        ).images[0]
