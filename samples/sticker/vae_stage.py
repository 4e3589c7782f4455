"""The VAE stage: encode any picture, and decode it and every subject at either size, in any tint, on any background.

The transformer is fixed by now. Its subjects are drawn once, so that a step pays only for the VAE, and the decoder
learns the latents that it will really be given. References need no transformer here, as it only copies their latents.
"""

import random
from collections import defaultdict
from pathlib import Path

import torch
from artwork import random_reference
from autoencoder import encode
from colours import reference_brightness
from decoding import Piece, Sheet, decoded, full_sheet, half_sheet, reference_sheets, roughened
from latents import ARTWORK_CHANNELS, BRIGHTNESS, brightness_latent, cells, knowledge
from subjects import subjects
from torch import Tensor
from trainer import epoch_batch, latest, restored, train
from transformer import Student, drawn
from transformer_stage import Painter, favourite, lone_scene, pair_scene

# One batch encodes this many references. It decodes them all at half size, four to a sheet, and some at full size.
REFERENCES = 12
FULL_REFERENCES = 4
FULL_SUBJECTS = 8
COMMON_SUBJECTS = 2
# Each subject is drawn this often at each size. The noise stands for how much further draws would differ.
DRAWS = 3
RECALL_NOISE = 0.03
RATE = 1e-3
# A reference's errors are the larger, and would otherwise take most of the decoder's capacity.
SUBJECT_WEIGHT = 2.0

Drawings = dict[int, list[Tensor]]  # each subject's artwork, as the transformer drew it several times


def subject_drawings(student: Student, codes: Tensor) -> tuple[Drawings, Drawings]:
    """Draw every subject at full size and at half size, in scenes that are not held out."""
    rng = random.Random("drawings")
    torch.manual_seed(0)
    numbers = list(range(len(subjects()))) * DRAWS
    scenes = [lone_scene(rng, "one", subject) for subject in numbers]
    rng.shuffle(numbers)
    scenes += [pair_scene(rng, first, second) for first, second in zip(numbers[::2], numbers[1::2], strict=False)]
    full: Drawings = defaultdict(list)
    half: Drawings = defaultdict(list)
    for scene, artwork in zip(scenes, drawn(student, scenes, codes), strict=True):
        for place in scene.placements():
            (full if scene.layout == "one" else half)[place.figure.subject].append(artwork[:, *cells(place)].clone())
    return dict(full), dict(half)


def subject_sheets(rng: random.Random, step: int, full: Drawings, half: Drawings) -> list[Sheet]:
    """Lay out the step's subjects at full size, then the common ones, and last a sheet of half-size ones."""

    def piece(drawings: Drawings, subject: int) -> Piece:
        return subject, roughened(rng.choice(drawings[subject]), RECALL_NOISE)

    singles = epoch_batch(step, FULL_SUBJECTS, len(full)).tolist() + [favourite(rng) for _ in range(COMMON_SUBJECTS)]
    sheets = [full_sheet(rng, piece(full, subject), 0.2) for subject in singles]
    halves = [*rng.sample(sorted(half), 3), rng.choice([favourite(rng), rng.choice(sorted(half))])]
    return [*sheets, half_sheet(rng, [piece(half, subject) for subject in halves])]


def train_vae(run: Path, steps: int) -> None:
    painter = restored(Painter(), latest(run, "transformer.pt"))
    known = knowledge(run)
    if not (run / "drawings.pt").exists():
        torch.save(subject_drawings(painter.student, known.codes), run / "drawings.pt")
    drawings = torch.load(run / "drawings.pt", weights_only=True)
    compiled_encode = torch.compile(encode, dynamic=False)

    def loss_at(step: int) -> dict[str, Tensor]:
        rng = random.Random(step)
        references = [random_reference(rng) for _ in range(REFERENCES)]
        full, half = compiled_encode(painter.vae, 2 * torch.stack(references) - 1)
        artwork = full[:, :ARTWORK_CHANNELS]
        half = half[..., ::2, ::2]
        sheets = reference_sheets(rng, artwork[:FULL_REFERENCES], half)
        first_subject = len(sheets)
        sheets += subject_sheets(rng, step, *drawings)
        losses, ratios = decoded(painter.vae, sheets, known.empty, references)
        usual = torch.tensor([brightness_latent(reference_brightness(sprite)) for sprite in references])
        brightness = (full[:, BRIGHTNESS] - usual[:, None, None]).square().mean()
        # Holding the latents' power near one stops them from outgrowing the noise.
        power = torch.stack([artwork.square().mean(), half.square().mean()])
        pixels = (losses[:first_subject].sum() + SUBJECT_WEIGHT * losses[first_subject:].sum()) / len(sheets)
        return {
            "loss": pixels + 0.02 * brightness + 0.01 * power.log().square().sum(),
            "reference_dB": ratios[:FULL_REFERENCES].mean(),
            "half_reference_dB": ratios[FULL_REFERENCES:first_subject].mean(),
            "subject_dB": ratios[first_subject : first_subject + FULL_SUBJECTS].mean(),
            "common_dB": ratios[first_subject + FULL_SUBJECTS : -1].mean(),
            "half_subject_dB": ratios[-1],
            "brightness": brightness,
            "power": power.mean(),
        }

    train(painter.vae, loss_at, run / "vae.pt", steps, RATE)
