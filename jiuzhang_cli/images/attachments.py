"""What a request may bring to a transformer's pipeline: reference pictures, LoRAs, a text encoder and a VAE."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from PIL import Image

from jiuzhang_cli.checkpoints.comfy.layouts import lora_parts
from jiuzhang_cli.checkpoints.comfy.source import TransformerFiles
from jiuzhang_cli.checkpoints.lora.merging import LoraCache
from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.checkpoints.sources.single_file import PartFiles
from jiuzhang_cli.checkpoints.weight_files import TEXT_ENCODER, VAE
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.plan import Plan, Shape
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.multimodal.pixels import vae_input
from jiuzhang_cli.multimodal.runner import Runner, check_finite


def check_count(pictures: Sequence[Image.Image], most: int) -> None:
    if len(pictures) > most:
        raise UsageError(f"This model takes up to {most} of `image`, not {len(pictures)}.")


def reference_latents(runner: Runner, pictures: Sequence[Image.Image], vae_plans: Sequence[Plan]) -> Buffer:
    """Encode the pictures as a token for each latent pixel, end to end."""
    by_picture = []
    for picture, plan in zip(pictures, vae_plans, strict=True):
        by_picture.append(runner.results(plan, image=vae_input(picture))["latents"])
    latents = as_one_sequence(runner, by_picture)
    check_finite(latents, "VAE encoder")
    return latents


def as_one_sequence(runner: Runner, pieces: Sequence[Buffer]) -> Buffer:
    """Join the pieces into one buffer shaped [1, tokens, width]."""
    width = pieces[0].shape[-1]
    tokens = sum(piece.level for piece in pieces) // width
    return runner.joined(pieces, (1, tokens, width))


FILE_OPTIONS = frozenset({"lora", "text_encoder", "vae"})


class OwnFiles:
    def __init__(self, files: TransformerFiles) -> None:
        self.loras = LoraCache(partial(lora_parts, files.transformer))
        self._text_encoders = PartFiles(files.text_encoder)
        self._vaes = PartFiles(files.vae)

    def vae_shapes(self, request: ImageRequest) -> dict[str, Shape]:
        """List the shapes of the tensors in the request's own VAE file, if it has one."""
        file = self._vaes.get(request.vae)
        return {name: tensor.spec.shape for name, tensor in file.embedded_part(VAE).tensors.items()} if file else {}

    def placed(self, request: ImageRequest, parts: Sequence[Part]) -> list[Part]:
        """Return the parts, each with any file that the request has in its place."""
        sources = {TEXT_ENCODER: self._text_encoders.get(request.text_encoder), VAE: self._vaes.get(request.vae)}
        return [replace(part, source=sources.get(part.stem)) for part in parts]
