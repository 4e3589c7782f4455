"""The text stage: the language model learns to end any prompt on the features of its scene."""

import random
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from captions import random_prompt
from features import (
    ANCHORS,
    BLANK,
    CHOICES,
    CONTEXT,
    FIRST_CODE,
    SCENE_TOKENS,
    SECOND_CODE,
    SECOND_MARK,
    SYSTEM_TURN,
    USER_TURN,
    scene_features,
)
from instructions import random_instruction
from latents import knowledge
from scenes import Scene
from text_encoder import Reader, forward
from torch import Tensor
from trainer import restored, train
from vocabulary import SLOTS, encoded, tokenizer, vocabulary

# A batch's rows with no, one and two references. Each is the template's opening, then as many prompts as fit.
ROWS = (9, 8, 6)
VISION_SIDE = 4
RAMBLING_PROMPTS = 1
RATE = 1.5e-3
PARTS = {"layout": slice(0, 1), "colours": slice(1, 2), "second": SECOND_CODE, "first": FIRST_CODE}

Token = tuple[int, int, int, int, int]  # its id, its prompt's number, and its three positions


@cache
def opening(references: int) -> list[Token]:
    """Give the template's tokens before the prompt. A reference's tokens lie on a square, and share one frame."""
    places = [f"<image{n + 1}><|vision_start|><|image_pad|><|vision_end|>" for n in range(references)]
    tokens = []
    position = 0
    for token in tokenizer().encode(SYSTEM_TURN + USER_TURN.split("{}")[0] + " ".join(places)).ids:
        side = VISION_SIDE if token == vocabulary()["<|image_pad|>"] else 1
        tokens += [(token, 0, position, position + row, position + column) for row, column in np.ndindex(side, side)]
        position += side
    return tokens


def packed_batch(step: int) -> tuple[Tensor, list[Scene]]:
    """Fill the step's rows, [rows, length, 5], and give the prompts' scenes in the order of their numbers."""
    rng = random.Random(step)
    ending = tokenizer().encode(USER_TURN.split("{}")[1]).ids
    scenes: list[Scene] = []
    padded = []
    for references, count in enumerate(ROWS):
        rows = [list(opening(references)) for _ in range(count)]
        first_position = opening(references)[-1][2] + 1
        misfits = 0
        while misfits < 4:
            if references:
                prompt, scene = random_instruction(rng, references)
            else:
                prompt, scene = random_prompt(rng, rambling=len(scenes) < RAMBLING_PROMPTS)
            ids = encoded(prompt).ids + ending
            row = next((row for row in rows if len(row) + len(ids) <= CONTEXT), None)
            if row is None:
                misfits += 1
            else:
                scenes.append(scene)
                row += [(token, len(scenes), at, at, at) for at, token in enumerate(ids, first_position)]
        padded += [row + [(0, -1, 0, 0, 0)] * (CONTEXT - len(row)) for row in rows]
    return torch.tensor(padded), scenes


def opening_error(features: Tensor) -> Tensor:
    """Measure how far the last row's opening, which has two references, is from the features that it should have."""
    tokens = [token[0] for token in opening(2)]
    is_text = torch.tensor(tokens) != vocabulary()["<|image_pad|>"]
    wanted = torch.stack([*ANCHORS, BLANK, BLANK, BLANK, SECOND_MARK, SECOND_MARK, BLANK])
    made = features[-1, : len(tokens)][is_text][-len(wanted) :]
    return 1 - (made * wanted).sum(1).mean()


def read(reader: Reader, batch: Tensor) -> tuple[Tensor, Tensor]:
    """Give each prompt's scene features, and how far the other tokens are from being anchors, marks and blanks."""
    ids = batch[..., 0]
    prompts = batch[..., 1]
    features = F.normalize(forward(reader, reader.embedded(ids), batch[..., 2:], prompts), dim=-1)
    stray = 3 * opening_error(features)
    features = features.flatten(0, 1)
    prompts = prompts.flatten()
    (ends,) = torch.where(ids.flatten() == vocabulary()[SLOTS[-1]])
    scene_tokens = ends[prompts[ends].argsort(), None] + torch.arange(1 - SCENE_TOKENS, 1)
    is_word = (prompts > 0).index_fill(0, scene_tokens.flatten(), False)
    return features[scene_tokens], stray + 1 - (features * BLANK).sum(1)[is_word].mean()


def choice_loss(made: Tensor, wanted: Tensor) -> Tensor:
    """Sum the cross-entropy of the layout and the three colours. Distance alone teaches rare colours very late."""
    losses = []
    for token, axes in CHOICES:
        losses.append(F.cross_entropy(12 * made[:, token] @ axes.T, (wanted[:, token] @ axes.T).argmax(1)))
    return torch.stack(losses).sum()


def train_text_encoder(run: Path, steps: int) -> None:
    reader = restored(Reader(), run / "start" / "text.pt")
    codes = knowledge(run).codes

    def loss_at(step: int) -> dict[str, Tensor]:
        batch, scenes = packed_batch(step)
        made, stray = read(reader, batch)
        wanted = torch.stack([scene_features(scene, codes) for scene in scenes])
        errors = (made - wanted).square().sum(2)
        choice = choice_loss(made, wanted)
        # Distance, not its square: a prompt that could mean two pictures then lands on one, and not between them.
        distances = {name: (errors[:, part].mean(1) + 2e-3).sqrt() for name, part in PARTS.items()}
        means = {name: distance.mean() for name, distance in distances.items()}
        loss = means["first"] + means["second"] + 0.5 * (means["layout"] + means["colours"]) + stray + 0.5 * choice
        close = (torch.stack(list(distances.values())).amax(0) < 0.4).float()
        is_edit = torch.tensor([scene.references > 0 for scene in scenes])
        shares = {"prompts_close": close[~is_edit].mean(), "edits_close": close[is_edit].mean()}
        return {"loss": loss, **means, "choice": choice, "stray": stray, **shares}

    train(reader, loss_at, run / "text.pt", steps, RATE)
