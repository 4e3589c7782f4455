"""The files that a request may bring to a transformer's pipeline: LoRAs, a text encoder and a VAE."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from jiuzhang_cli.checkpoints.comfy.layouts import lora_parts
from jiuzhang_cli.checkpoints.comfy.source import TransformerFiles
from jiuzhang_cli.checkpoints.lora.merging import LoraCache
from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.checkpoints.sources.single_file import PartFiles
from jiuzhang_cli.checkpoints.weight_files import TEXT_ENCODER, VAE
from jiuzhang_cli.engine.plan import Shape
from jiuzhang_cli.images.request import ImageRequest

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
