"""ComfyUI's single files as the parts of a pipeline in diffusers.

diffusers reads no fp8 or int8 file, and no text encoder by itself. So jz reads the values, and diffusers gets them in
float32. A transformer's tensors keep the file's names, which diffusers maps by its own table.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
import transformers

from jiuzhang_cli.checkpoints.comfy import companions
from jiuzhang_cli.checkpoints.comfy.layouts import KLEIN, PREFIX, QWEN_IMAGE
from jiuzhang_cli.checkpoints.comfy.quantisation import restored_tensors
from jiuzhang_cli.checkpoints.formats.stored import Tensors
from jiuzhang_cli.checkpoints.formats.tensor_files import open_tensors
from jiuzhang_cli.checkpoints.sources.part_file import Layout
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.inspection.benchmarks.contenders.diffusers_image import klein_pipeline, qwen_image_pipeline
from jiuzhang_cli.inspection.divergence.replays import Files
from jiuzhang_cli.machines.packing import widened


class Family(NamedTuple):
    """The classes are given by name, since an older library may lack one family and have the other."""

    pipeline: Callable[..., Any]
    transformer: str
    text_encoder: str
    vae: str
    text_encoder_layout: Layout
    vae_layout: Layout


FAMILIES = {
    KLEIN.pipeline: Family(
        pipeline=klein_pipeline,
        transformer="Flux2Transformer2DModel",
        text_encoder="Qwen3ForCausalLM",
        vae="AutoencoderKLFlux2",
        text_encoder_layout=companions.qwen3_tensors,
        vae_layout=companions.klein_vae_tensors,
    ),
    QWEN_IMAGE.pipeline: Family(
        pipeline=qwen_image_pipeline,
        transformer="QwenImage21Transformer2DModel",
        text_encoder="Qwen3VLForConditionalGeneration",
        vae="AutoencoderKLQwenImage21",
        text_encoder_layout=companions.qwen3_vl_tensors,
        vae_layout=companions.qwen_image_vae_tensors,
    ),
}


def pipeline_with_files(family: Family, files: Files, request: ImageRequest) -> Any:
    """Any part that has no file of its own comes from the folder."""
    parts = {}
    if files.weights:
        tensors = {name.removeprefix(PREFIX): values for name, values in values_in(files.weights[0]).items()}
        parts["transformer"] = getattr(diffusers, family.transformer).from_single_file(
            tensors, config=str(files.folder), subfolder="transformer", dtype=torch.float32
        )
    if request.text_encoder:
        kind = getattr(transformers, family.text_encoder)
        parts["text_encoder"] = kind.from_pretrained(
            None,
            config=kind.config_class.from_pretrained(files.folder / "text_encoder"),
            state_dict=values_in(request.text_encoder, family.text_encoder_layout),
            dtype=torch.float32,
            attn_implementation="sdpa",
        )
    if request.vae:
        kind = getattr(diffusers, family.vae)
        config = kind.load_config(files.folder / "vae")
        values = values_in(request.vae, family.vae_layout)
        if family is FAMILIES[KLEIN.pipeline]:  # whose decoder may be narrower in a file
            depths = reversed(range(len(config["block_out_channels"])))
            widths = [len(values[f"decoder.up_blocks.{depth}.resnets.0.conv1.weight"]) for depth in depths]
            config["decoder_block_out_channels"] = widths
        parts["vae"] = kind.from_config(config).eval()
        # A file may lack what this request never runs, such as the encoder. jz has checked that it has the rest.
        parts["vae"].load_state_dict(values, strict=False)
    return family.pipeline(files.folder, variant=files.variant, **parts)


def values_in(file: Path, layout: Layout = dict) -> dict[str, torch.Tensor]:
    tensors: Tensors = layout(restored_tensors(open_tensors(file)))
    buffers = ((name, tensor.in_working_type().buffer()) for name, tensor in tensors.items())
    return {name: widened(buffer) if buffer.spec.is_packed else buffer.torch() for name, buffer in buffers}
