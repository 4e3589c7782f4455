"""The layout of a real request, from a model's config and tokenizer alone."""

from dataclasses import replace

from jiuzhang_cli.attention.layout import Layout
from jiuzhang_cli.engine.memory import shared_bytes
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.images.model import writes_and_draws
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.inspection.masks.report import ModelFacts
from jiuzhang_cli.model import Model
from jiuzhang_cli.models.text import Sizes
from jiuzhang_cli.text.request import TextRequest
from jiuzhang_cli.text.sizing import CHUNK_TOKENS


def request_layout(model: Model, request: ImageRequest, layer: int | None) -> tuple[Layout, ModelFacts]:
    """Lay out a request as the model would. The model should be opened for a dry run.

    A text model takes the request's prompt and pictures.
    """
    if model.source.is_encoder():
        return _encoder_layout(model, request, layer), ModelFacts(0)
    if model.source.is_text_model() and not writes_and_draws(model.source):
        if request.size or request.image_size:
            raise UsageError(f"`size` and `image_size` cannot take effect: {model.name} is a text model.")
        is_raw = model.text.chat_template is None and not request.image
        return _text_layout(model, TextRequest(prompt=request.prompt, image=request.image, raw=is_raw), layer)
    if layer is not None:
        raise UsageError(f"`layer` cannot take effect: all the layers of {model.name} have one mask.")
    if "reason" in model.pictures.family.accepts:  # with no weights, there is none to lay out
        request = replace(request, reason="none")
    layout, cache_bytes = model.pictures.prepare(request).attention_layout()
    return layout, ModelFacts(cache_bytes)


def _encoder_layout(model: Model, request: ImageRequest, layer: int | None) -> Layout:
    """Lay out one text. Those that share its run are other sequences, which it does not see."""
    if request.size or request.image_size or request.image:
        raise UsageError(f"`image`, `size` and `image_size` cannot take effect: {model.name} reads only text.")
    if layer is not None:
        raise UsageError(f"`layer` cannot take effect: all the layers of {model.name} have one mask.")
    encoder = model.encoder
    (body,) = encoder.reader.bodies([encoder.recipe.default_prompt + (request.prompt or "")])
    if len(body) > encoder.recipe.limit - len(encoder.tokenizer.encode("")):
        raise UsageError(f"The text is longer than the {encoder.recipe.limit:,} tokens that {model.name} reads.")
    length = len(encoder.reader.single(body, truncate=False, what="The text").ids)
    if encoder.architecture.is_causal:
        return Layout.causal(length)
    return replace(Layout.causal(length), is_joint=True)


def _text_layout(model: Model, request: TextRequest, layer: int | None) -> tuple[Layout, ModelFacts]:
    """Lay out a text prompt. The windows come from the plan's own steps, so they are those that the engine applies."""
    length = len(model.text.prompt_ids(request))
    plan = model.text.architecture.plan(Sizes(tokens=min(length, CHUNK_TOKENS), positions=length))
    windows = [step.options.get("window") for step in plan.steps if step.machine == "cached_attention"]
    if layer is not None and any(pond.state_kind == "recurrent" for pond in plan.ponds):
        raise UsageError(f"`layer` cannot take effect: the layers of {model.name} that attend all have one mask.")
    if layer is None:
        layer = next((index for index, window in enumerate(windows) if window), 0)
    if layer >= len(windows):
        raise UsageError(f"`layer={layer}` is past the model's last layer, {len(windows) - 1}.")
    return Layout.causal(length, windows[layer]), ModelFacts(shared_bytes([plan], "cache"), windows, layer)
