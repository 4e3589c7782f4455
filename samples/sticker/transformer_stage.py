"""The transformer stage: flow matching from a scene's features and references to its latents.

Subjects are also judged in pixels, through the decoder, which trains along. Lines too fine for the starting weights'
latents are won back that way. The copying stage is the part of this one that has references.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from artwork import random_reference
from autoencoder import encode, new_vae
from decoding import decoded, full_sheet, half_sheet, reference_sheets
from latents import (
    ARTWORK_CHANNELS,
    BRIGHTNESS,
    CHANNELS,
    DENOISED_CHANNELS,
    GRID,
    HALF_ARTWORK,
    Knowledge,
    assembled,
    cells,
    knowledge,
)
from pictures import figure_brightness
from scenes import (
    COUNT_LAYOUTS,
    FIRST_REFERENCE,
    PAIR_LAYOUTS,
    SECOND_REFERENCE,
    Figure,
    Scene,
    is_held_out,
    random_colour,
    training_figure,
)
from sequences import HALF_SOURCES, PATCH_ORDER, PATCHES, Sequences, sequences
from subjects import SIZE, common_subjects, subject_numbers, subjects
from torch import Tensor, nn
from trainer import epoch_batch, latest, restored, train
from transformer import LAST_SIGMA, Output, Student

# One batch.
SINGLES = 14
COMMON_SINGLES = 2
PAIRS = 6
EDITS = 6
FULL_REFERENCES = 2  # decoded as they were encoded, so that the decoder does not forget other people's art
# References are encoded once, before the first step.
BANK = 2400
# In the last block, these heads copy a reference at full size, and these at half size.
FULL_HEADS = slice(0, 2)
HALF_HEADS = slice(2, 4)
# The subjects are memorised already, and a high rate would shake them loose. Copying needs one.
RATE = 5e-4
COPYING_SHARE = 8.0
DECODER_SHARE = 1.6


@dataclass(frozen=True)
class Reference:
    pixels: Tensor  # [4, 128, 128] in [0, 1]
    latents: Tensor  # [112, 8, 8]: the channels that only a reference fills


class Painter(nn.Module):
    """Everything that this stage trains. Of the VAE, that is only the decoder."""

    def __init__(self) -> None:
        super().__init__()
        self.student = Student()
        self.vae = new_vae()


def trained_painter(run: Path) -> Painter:
    """Put together the newest weights that the run's stages have left."""
    painter = restored(Painter(), latest(run, "transformer.pt"))
    for part, name in [(painter.vae, "vae.pt"), (painter.student.reference_in, "copying.pt")]:
        if (run / name).exists():
            restored(part, run / name)
    return painter


@torch.no_grad()
@torch.autocast("cpu", torch.bfloat16)
def reference_bank(vae: nn.Module) -> list[Reference]:
    rng = random.Random("bank")
    bank = []
    for _ in range(BANK // 24):
        pictures = torch.stack([random_reference(rng) for _ in range(24)])
        full, half = encode(vae, 2 * pictures - 1)
        bank += map(Reference, pictures, torch.cat([full, half, torch.ones_like(full[:, :1])], 1))
    return bank


def favourite(rng: random.Random) -> int:
    """Pick one of the commonest subjects. The cat, the likeliest of all, comes most often."""
    return subject_numbers()["🐈"] if rng.random() < 0.08 else rng.choice(common_subjects())


def pair_scene(rng: random.Random, first: int, second: int) -> Scene:
    figures = (training_figure(rng, first, 0.5), training_figure(rng, second, 0.5))
    while is_held_out(figures):
        figures = (figures[0], training_figure(rng, rng.randrange(len(subjects())), 0.5))
    return Scene(rng.choice(PAIR_LAYOUTS), figures, random_colour(rng, 0.25))


def lone_scene(rng: random.Random, layout: str, subject: int) -> Scene:
    return Scene(layout, (training_figure(rng, subject, 0.45),), random_colour(rng, 0.25))


def prompt_scenes(step: int) -> list[Scene]:
    """Choose the step's scenes without references: singles, pairs, and then one count."""
    rng = random.Random(step)
    singles = epoch_batch(step, SINGLES, len(subjects())).tolist() + [favourite(rng) for _ in range(COMMON_SINGLES)]
    paired = [*epoch_batch(step, 2 * PAIRS - 1, len(subjects())).tolist(), favourite(rng)]
    rng.shuffle(paired)
    scenes = [lone_scene(rng, "one", subject) for subject in singles]
    scenes += [pair_scene(rng, first, second) for first, second in zip(paired[::2], paired[1::2], strict=True)]
    scenes[-1] = replace(scenes[-1], layout="after")
    return [*scenes, lone_scene(rng, rng.choice(COUNT_LAYOUTS[1:]), rng.choice([*singles, *paired]))]


def edit_scenes(step: int) -> list[Scene]:
    """Choose the step's scenes with references. The first is a copy at full size."""
    rng = random.Random(f"edits {step}")
    both = [FIRST_REFERENCE, SECOND_REFERENCE]
    mixed = [FIRST_REFERENCE, rng.choice([favourite(rng), rng.randrange(len(subjects()))])]
    pairs = [pair_scene(rng, *two) for two in (both, mixed, rng.choice([both, mixed]))]
    layouts = rng.choices([*PAIR_LAYOUTS, "after"], [1, 1, 1, 2], k=len(pairs))
    scenes = [replace(scene, layout=layout) for scene, layout in zip(pairs, layouts, strict=True)]
    counts = ["one", rng.choice(COUNT_LAYOUTS), rng.choice(COUNT_LAYOUTS[1:])]
    return [lone_scene(rng, layout, FIRST_REFERENCE) for layout in counts] + scenes


def scene_latents(scene: Scene, known: Knowledge, references: Sequence[Reference]) -> Tensor:
    """Give the latents that a scene should have: [64 patches, 64]."""

    def artwork(figure: Figure, is_full: bool) -> Tensor:
        if figure.reference is None:
            return (known.full if is_full else known.half)[figure.subject]
        latents = references[figure.reference].latents
        return latents[:ARTWORK_CHANNELS] if is_full else latents[HALF_ARTWORK, ::2, ::2]

    places = scene.placements()
    artworks = [artwork(place.figure, place.size == SIZE) for place in places]
    usual = [figure_brightness(place.figure, [reference.pixels for reference in references]) for place in places]
    return assembled(places, artworks, usual, known.empty, scene.background).flatten(1).T


def sources(scene: Scene, first_token: int) -> Tensor:
    """Give the token that each copying head of each patch should read: [4, 64]. An idle head reads token 0."""
    tokens = torch.zeros(HALF_HEADS.stop, GRID, GRID, dtype=torch.long)
    for place in scene.placements():
        if place.figure.reference is None:
            continue
        if place.size == SIZE:
            tokens[FULL_HEADS] = first_token + PATCH_ORDER.argsort().view(GRID, GRID)
        else:
            first = first_token + place.figure.reference * PATCHES // 2
            tokens[HALF_HEADS, *cells(place)] = first + torch.arange(len(HALF_SOURCES)).view(GRID // 2, GRID // 2)
    return tokens.flatten(1)


def noise_levels(scenes: list[Scene]) -> Tensor:
    """Choose each scene's noise level. Sampling's first levels decide the layout, and its last decides the detail."""
    levels = (LAST_SIGMA - 0.15 + 0.6 * torch.rand(len(scenes))).clamp(LAST_SIGMA, 1)
    is_single = torch.tensor([scene.layout == "one" for scene in scenes])
    return torch.where(is_single & (torch.rand(len(scenes)) < 0.5), LAST_SIGMA, levels)


def denoised(student: Student, batch: Sequences, clean: Tensor, levels: Tensor) -> tuple[Tensor, Output]:
    """Add noise, and give the latents that the student's velocity leads back to, with its whole output."""
    sigma = levels[:, None, None]
    noisy = torch.lerp(clean[..., :DENOISED_CHANNELS], torch.randn(len(clean), PATCHES, DENOISED_CHANNELS), sigma)
    output = student(batch, noisy, levels)
    velocity = output.velocity.float()
    return torch.cat(
        [noisy - sigma * velocity[..., :DENOISED_CHANNELS], -velocity[..., DENOISED_CHANNELS:]], -1
    ), output


def misplacement(scenes: list[Scene], placed: Tensor) -> Tensor:
    """Measure how far the patches of the last pair are from telling its figures apart as the other pairs' do.

    The layout "after" differs from "beside" only in that, and the picture's loss alone teaches it very slowly.
    """
    normed = F.layer_norm(placed.float(), placed.shape[-1:]).mT.unflatten(2, (GRID, GRID))
    pairs = [(scene, row) for scene, row in zip(scenes, normed, strict=True) if len(scene.figures) == 2]
    means = torch.stack([row[:, *cells(place)].mean((1, 2)) for scene, row in pairs for place in scene.placements()])
    *others, last = means.unflatten(0, (-1, 2))
    usual = torch.stack(others).mean(0).detach()
    direction = usual[1] - usual[0]
    return ((last - usual) * direction).sum(1).div(direction.square().sum()).square().mean()


def edit_figures(student: Student, step: int, known: Knowledge, bank: list[Reference]) -> dict[str, Tensor]:
    scenes = edit_scenes(step)
    chosen = epoch_batch(step, 2 * EDITS, len(bank)).view(EDITS, 2).tolist()
    references = [[bank[number] for number in row[: one.references]] for row, one in zip(chosen, scenes, strict=True)]
    clean = torch.stack([scene_latents(scene, known, own) for scene, own in zip(scenes, references, strict=True)])
    batch = sequences(scenes, known.codes, [[reference.latents for reference in own] for own in references])
    made, output = denoised(student, batch, clean, noise_levels(scenes))
    errors = (made - clean).square()
    # Left alone, attention would take thousands of steps to find the patch that it should copy.
    wanted = torch.stack([sources(scene, batch.text.shape[1]) for scene in scenes])
    return {
        "edit": errors[..., : BRIGHTNESS + 1].mean(),
        "copy": errors[0, :, :ARTWORK_CHANNELS].mean(),
        "edit_paint": errors[..., BRIGHTNESS + 1 :].mean(),
        "aim": F.cross_entropy(output.aims[:, : HALF_HEADS.stop].float().flatten(0, 2), wanted.flatten()),
    }


def prompt_figures(painter: Painter, step: int, known: Knowledge, bank: list[Reference]) -> dict[str, Tensor]:
    scenes = prompt_scenes(step)
    clean = torch.stack([scene_latents(scene, known, []) for scene in scenes])
    batch = sequences(scenes, known.codes, [[]] * len(scenes))
    made, output = denoised(painter.student, batch, clean, noise_levels(scenes))
    errors = (made - clean).square()

    drawn = made.mT.reshape(-1, CHANNELS, GRID, GRID)[:, :ARTWORK_CHANNELS]
    pieces = []
    for scene, artwork in zip(scenes[:-1], drawn, strict=False):
        pieces += [(place.figure.subject, artwork[:, *cells(place)]) for place in scene.placements()]
    rng = random.Random(f"sheets {step}")
    singles = SINGLES + COMMON_SINGLES
    sheets = [full_sheet(rng, piece, 0.2) for piece in pieces[:singles]]
    sheets += [half_sheet(rng, pieces[first : first + 4]) for first in range(singles, len(pieces), 4)]
    of_subjects = len(sheets)
    references = rng.sample(bank, 4)
    latents = torch.stack([reference.latents for reference in references])
    sheets += reference_sheets(rng, latents[:FULL_REFERENCES, :ARTWORK_CHANNELS], latents[:, HALF_ARTWORK, ::2, ::2])
    losses, ratios = decoded(painter.vae, sheets, known.empty, [reference.pixels for reference in references])
    return {
        "pixels": losses.mean(),
        "drift": errors[..., :ARTWORK_CHANNELS].mean(),
        "paint": errors[..., ARTWORK_CHANNELS:].mean(),
        "misplaced": misplacement(scenes, output.placed),
        "subject_dB": ratios[:SINGLES].mean(),
        "half_subject_dB": ratios[singles:of_subjects].mean(),
        "reference_dB": ratios[of_subjects:-1].mean(),
    }


def rate_share(name: str) -> float:
    if name.startswith("vae."):
        return DECODER_SHARE
    return COPYING_SHARE if "transformer_blocks.8." in name or "reference_in" in name else 1.0


def train_transformer(run: Path, steps: int) -> None:
    painter = restored(Painter(), run / "start" / "transformer.pt")
    known = knowledge(run)
    bank = reference_bank(painter.vae)
    weights = {"pixels": 15, "drift": 1, "paint": 1.5, "edit": 1.5, "edit_paint": 0.5, "aim": 0.05, "misplaced": 1}

    def loss_at(step: int) -> dict[str, Tensor]:
        figures = prompt_figures(painter, step, known, bank) | edit_figures(painter.student, step, known, bank)
        return {"loss": sum(weight * figures[name] for name, weight in weights.items())} | figures

    train(painter, loss_at, run / "transformer.pt", steps, RATE, rate_share)


def train_copying(run: Path, steps: int) -> None:
    """Fit the layer that reads references to the retrained encoder. Pictures without references do not change."""
    painter = trained_painter(run).requires_grad_(False)
    layer = painter.student.reference_in.requires_grad_()
    known = knowledge(run)
    bank = reference_bank(painter.vae)

    def loss_at(step: int) -> dict[str, Tensor]:
        figures = edit_figures(painter.student, step, known, bank)
        return {"loss": figures["edit"] + figures["copy"] + 0.3 * figures["edit_paint"]} | figures

    train(layer, loss_at, run / "copying.pt", steps, 4 * RATE)
