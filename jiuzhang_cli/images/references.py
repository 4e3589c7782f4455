"""What the families that take reference pictures share: their count, and the pictures' latents as tokens."""

from collections.abc import Sequence

from PIL import Image

from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.errors import UsageError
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
