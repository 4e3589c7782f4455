"""Repeating a picture in diffusers, from the same prompt, settings and seed."""

from typing import Any

import diffusers
import torch

from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.families.registry import PIPELINES, resolve
from jiuzhang_cli.images.oracle import Oracle, drop_stored_schedule
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.inspection.divergence.recording import replaying
from jiuzhang_cli.inspection.divergence.replays import Files, ImageReplay, Logs


def check(model: str, pipeline_class: str) -> None:
    if not hasattr(diffusers, pipeline_class):
        raise ModelError(f"{model} has no reference: diffusers {diffusers.__version__} lacks {pipeline_class}.")


def replay(files: Files, pipeline_class: str, work: ImageReplay, logs: Logs, threads: int) -> None:
    torch.set_num_threads(threads)
    oracle: Oracle = resolve(PIPELINES[pipeline_class].oracle)()
    request = work.request
    file = files.weights[0] if files.weights else None
    pipeline = oracle.for_request(files.folder, files.variant, file, request, work.settings)
    pipeline.set_progress_bar_config(disable=True)
    if request.steps:
        drop_stored_schedule(pipeline)
    _add_loras(pipeline, request)
    arguments = oracle.arguments(pipeline, request, work.settings)
    with replaying(pipeline, logs):
        for seed in work.seeds:
            pipeline(**arguments, generator=torch.Generator().manual_seed(seed))


def _add_loras(pipeline: Any, request: ImageRequest) -> None:
    names = [f"lora{index}" for index in range(len(request.lora))]
    for name, (file, _) in zip(names, request.lora, strict=True):
        pipeline.load_lora_weights(str(file.absolute().parent), weight_name=file.name, adapter_name=name)
    if names:
        pipeline.set_adapters(names, [weight for _, weight in request.lora])
