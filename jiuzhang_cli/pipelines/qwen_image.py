"""Qwen-Image-2.1: encode the prompt, cache its prefix, take Euler steps, decode."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from jiuzhang_cli.checkpoints.source import Source
from jiuzhang_cli.checkpoints.tokenizer import read_tokenizer
from jiuzhang_cli.engine.caches import Caches
from jiuzhang_cli.engine.scheduler import Stage, Weights
from jiuzhang_cli.errors import ModelError, UsageError
from jiuzhang_cli.models.qwen_image.text_encoder import TextEncoder
from jiuzhang_cli.models.qwen_image.transformer import Transformer
from jiuzhang_cli.models.qwen_image.vae import SCALE, Vae
from jiuzhang_cli.pipelines.flow_schedule import flow_sigmas
from jiuzhang_cli.pipelines.images import ImageRequest, Settings, check_grid, negative_prompt, to_bytes
from jiuzhang_cli.pipelines.runtime import Part, Runtime, Timings, check_finite

SYSTEM_TURN = "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n"
USER_TURN = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
GRID = 2 * SCALE
DEFAULT_SIDE = 1024
DEFAULT_STEPS = 40
# The reference's table of rotary positions ends here.
MOST_PROMPT_TOKENS = 8191


class QwenImage:
    def __init__(self, source: Source, runtime: Runtime) -> None:
        self.source, self.runtime = source, runtime
        self.encoder = TextEncoder.read(source.config("text_encoder/config.json"))
        self.transformer = Transformer.read(source.config("transformer/config.json"))
        self.vae = Vae.read(source.config("vae/config.json"))
        if (self.encoder.decoder.width, self.vae.channels) != (
            self.transformer.feature_width,
            self.transformer.channels,
        ):
            raise ModelError(f"{source.name}: the transformer's widths do not fit its text encoder and VAE.")
        self.scheduler_config = source.config("scheduler/scheduler_config.json")
        index = source.config("model_index.json")
        self.stored_sigmas = index.items("sample_sigmas", float, ())
        if not all(0 < sigma <= 1 for sigma in self.stored_sigmas):
            raise index.fault("sample_sigmas must lie between 0 and 1")
        self.limits = source.config("jiuzhang.json", optional=True)
        self.tokenizer = read_tokenizer(source, "processor/tokenizer.json")
        self.system_length = len(self.tokenizer.encode(SYSTEM_TURN).ids)
        self.weights: list[Weights] = []

    def painter(self, request: ImageRequest) -> "QwenPainter":
        only_size = (self.limits.size("width"), self.limits.size("height")) if "width" in self.limits else None
        size = request.size or only_size or (DEFAULT_SIDE, DEFAULT_SIDE)
        if only_size and size != only_size:
            raise UsageError(f"{self.source.name} was trained only at {only_size[0]}x{only_size[1]}. Leave --size out.")
        check_grid(size, GRID)
        if request.sampler not in (None, "euler"):
            raise UsageError(f"{self.source.name} takes only --sampler euler.")
        guidance = 1.0 if request.guidance is None else request.guidance
        steps = request.steps or len(self.stored_sigmas) or DEFAULT_STEPS
        base = (
            self.stored_sigmas
            if self.stored_sigmas and not request.steps
            else np.linspace(1, 1 / steps, steps).tolist()
        )
        sigmas = flow_sigmas(self.scheduler_config, base, size[0] * size[1] // SCALE**2)
        negative = negative_prompt(request, guidance)
        settings = Settings(
            request.prompt, negative, size, steps, guidance, "euler", self._warnings(request.prompt, guidance)
        )
        return QwenPainter(self, settings, sigmas)

    def prompt_ids(self, prompt: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(SYSTEM_TURN + USER_TURN.format(prompt or " ")).ids
        limit = min(self.encoder.decoder.context, MOST_PROMPT_TOKENS)
        if len(ids) > limit:
            raise UsageError(
                f"The prompt is {len(ids)} tokens with its template, and this model takes {limit}. Shorten it."
            )
        if max(ids) >= self.encoder.decoder.vocabulary:
            raise ModelError(f"{self.source.name}: the tokenizer gives ids outside the text encoder's vocabulary.")
        return ids

    def _warnings(self, prompt: str, guidance: float) -> list[str]:
        warnings, subjects = [], self.limits.get("subject_words", str, "").split()
        if subjects and set(subjects).isdisjoint(self.tokenizer.encode(prompt).tokens):
            warnings.append(
                "The model knew none of the prompt's words as a subject, so this picture is its own choice."
            )
        if guidance > 1 and not self.limits.get("guidance", bool, True):
            warnings.append("The model was not trained for guidance, which distorts its colours.")
        return warnings


class QwenPainter:
    def __init__(self, model: QwenImage, settings: Settings, sigmas: list[float]) -> None:
        self.model, self.settings, self.sigmas, self.timings = model, settings, sigmas, Timings()
        self.scheduler = model.runtime.scheduler
        self.prompts = [model.prompt_ids(text) for text in (settings.prompt, settings.negative) if text is not None]
        self.prefix_lengths = [len(ids) - model.system_length for ids in self.prompts]
        self.height, self.width = settings.size[1] // SCALE, settings.size[0] // SCALE

        branches, prefix = len(self.prompts), max(self.prefix_lengths)
        self.encode_plan = model.encoder.plan(prefix + model.system_length)
        self.prefix_plan = model.transformer.prefix_plan(prefix, branches)
        self.step_plan = model.transformer.step_plan(self.height * self.width, prefix, branches)
        self.decode_plan = model.vae.decode_plan(self.height, self.width)
        parts = [
            Part("text_encoder/model", [self.encode_plan], model.encoder.unread),
            Part("transformer/diffusion_pytorch_model", [self.prefix_plan, self.step_plan], model.transformer.unread),
            Part("vae/diffusion_pytorch_model", [self.decode_plan], model.vae.unread),
        ]
        model.runtime.check_memory(parts, "Choose a smaller --size or a smaller model.")
        with self.timings.of("load"):
            model.weights = model.weights or model.runtime.weights(model.source, parts)
        self.encoder_weights, self.transformer_weights, self.vae_weights = model.weights

    @cached_property
    def denoiser(self) -> Stage:
        """The step plan, with every branch's prefix already in its cache slot."""
        with self.timings.of("text_encoder"):
            encoder = self.scheduler.load(self.encode_plan, self.encoder_weights)
            features = [self._features(encoder, ids) for ids in self.prompts]
        with self.timings.of("prefix"):
            prefix = self.scheduler.load(self.prefix_plan, self.transformer_weights, Caches())
            for slot, length in enumerate(self.prefix_lengths):
                positions = torch.arange(length).view(1, -1, 1).expand(-1, -1, 3)
                rows, time = torch.tensor([[slot, length]]), torch.zeros(1, 1, 1)
                self.scheduler.run(prefix, features=features[slot], positions=positions, time=time, rows=rows)
        return self.scheduler.load(self.step_plan, self.transformer_weights, prefix.caches)

    def _features(self, encoder: Stage, ids: list[int]) -> Tensor:
        outputs = self.scheduler.run(encoder, ids=torch.tensor([ids]), positions=torch.arange(len(ids)).view(1, -1, 1))
        check_finite(outputs["features"], "text encoder")
        return outputs["features"][:, self.model.system_length :].clone()

    def paint(self, seed: int, on_step: Callable[[], None]) -> np.ndarray:
        denoiser = self.denoiser
        positions = torch.stack([grid_positions(length, self.height, self.width) for length in self.prefix_lengths])
        fixed = {"positions": positions, "rows": torch.tensor(list(enumerate(self.prefix_lengths)))}
        if self.settings.negative is not None:
            fixed["guidance"] = torch.tensor([self.settings.guidance])
        noise = torch.randn(
            1, self.model.vae.channels, self.height, self.width, generator=torch.Generator().manual_seed(seed)
        )
        latents = noise.flatten(2).mT
        with self.timings.of("denoise"):
            for sigmas in torch.tensor(self.sigmas).unfold(0, 2, 1):
                time = 1000 * sigmas[0].view(1, 1, 1)
                latents = self.scheduler.run(denoiser, latents=latents, sigmas=sigmas, time=time, **fixed)[
                    "next_latents"
                ]
                check_finite(latents, "denoise")
                on_step()
        with self.timings.of("vae"):
            decoder = self.scheduler.load(self.decode_plan, self.vae_weights)
            return to_bytes(
                self.scheduler.run(decoder, latents=latents.unflatten(1, (self.height, self.width)))["image"]
            )


def grid_positions(counter: int, height: int, width: int) -> Tensor:
    """An image holds the text counter on the first axis, and its grid is centred on zero."""
    rows, columns = (torch.arange(size) - (size - size // 2) for size in (height, width))
    return torch.cartesian_prod(torch.tensor([counter]), rows, columns)
