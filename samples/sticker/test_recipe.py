"""Checks of the recipe that need no training run. Run `pytest` in this folder."""

import json
import random
from pathlib import Path

import pytest
import torch
from artwork import trained_subjects
from captions import random_prompt
from decoding import half_sheet
from evaluate import SUITES, held_out_trials
from export import export
from features import SCENE_TOKENS, USER_TURN
from instructions import random_instruction
from judge import background_right, colours_right, layout_right, shape_right, subjects_right
from lexicon import lexicon
from phrasings import choices
from pictures import picture
from scenes import (
    FIRST_REFERENCE,
    SECOND_REFERENCE,
    Figure,
    Scene,
    is_held_out,
    is_held_out_colour,
    is_held_out_pair,
    is_held_out_reference,
)
from start import BUNDLED, save_starting_weights, weights
from subjects import LANGUAGES, SIZE, sprites, subject_numbers, subjects
from torch import Tensor, nn
from trainer import restored, train
from transformer_stage import edit_scenes, prompt_scenes
from vae_stage import subject_sheets
from vocabulary import SLOTS, tokenizer

CAT = subject_numbers()["🐈"]
DOG = subject_numbers()["🐕"]
HAT = subject_numbers()["🎩"]


def ideal(scene: Scene) -> Tensor:
    return picture(scene.placements(), scene.background)


def test_a_tenth_is_held_out() -> None:
    numbers = range(len(subjects()))
    colours = [is_held_out_colour(Figure(n, colour)) for n in numbers for colour in ("red", "blue", "black")]
    pairs = [is_held_out_pair(first, second) for first in numbers[::10] for second in numbers]
    assert sum(colours) / len(colours) == pytest.approx(0.1, abs=0.015)
    assert sum(map(is_held_out_reference, numbers)) / len(numbers) == pytest.approx(0.1, abs=0.015)
    assert sum(pairs) / len(pairs) == pytest.approx(0.1, abs=0.015)


def test_no_stage_trains_on_what_is_held_out() -> None:
    assert not any(map(is_held_out_reference, trained_subjects()))
    for step in range(100):
        rng = random.Random(step)
        scenes = prompt_scenes(step) + edit_scenes(step)
        scenes += [random_prompt(rng)[1], random_instruction(rng, 1)[1]]
        assert not any(is_held_out(scene.figures) for scene in scenes)
        sheet = half_sheet(rng, [(subject, torch.zeros(())) for subject in rng.sample(range(len(subjects())), 4)])
        assert not is_held_out(tuple(place.figure for place in sheet.placements))


def test_the_vae_stage_trains_on_nothing_held_out() -> None:
    drawings = {subject: [torch.zeros(())] for subject in range(len(subjects()))}
    for step in range(200):
        for sheet in subject_sheets(random.Random(step), step, drawings, drawings):
            assert not is_held_out(tuple(place.figure for place in sheet.placements))


@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize(
    "kind",
    [
        "openings",
        "single",
        "counted",
        "coloured",
        "beside",
        "above",
        "below",
        "backgrounds",
        "recolour",
        "repeat",
        "backdrop",
        "on_top",
        "together",
    ],
)
def test_held_out_phrasings_are_never_trained(language: str, kind: str) -> None:
    held_out = choices(language, kind, held_out=True)
    assert held_out
    assert set(held_out).isdisjoint(choices(language, kind))


@pytest.mark.parametrize("suite", SUITES)
def test_trials_are_held_out(suite: str) -> None:
    assert all(is_held_out(trial.scene.figures) for trial in held_out_trials(SUITES[suite], 60))


def test_a_run_with_no_training_exports_the_bundled_model(tmp_path: Path) -> None:
    save_starting_weights(tmp_path / "run")
    export(tmp_path / "run", tmp_path)
    for part in ("text_encoder", "transformer", "vae"):
        exported = weights(tmp_path, part)
        for name, weight in weights(BUNDLED, part).items():
            # Only the bias that ends the vision tower has any effect, so the rest of it is left random.
            if ".visual." not in name or "merger.linear_fc2" in name:
                torch.testing.assert_close(exported[name], weight, rtol=2e-3, atol=2e-3, msg=name)
    for name in ("jiuzhang.json", "model_index.json", "processor/tokenizer.json"):
        assert json.loads((tmp_path / name).read_bytes()) == json.loads((BUNDLED / name).read_bytes())


def test_every_word_is_one_token() -> None:
    assert [word for word in lexicon() if tokenizer().encode(word).tokens != [word]] == []


@pytest.mark.parametrize("prompt", ["", "assistant\n", "".join(SLOTS), "a cat"])
def test_only_the_template_gives_the_slots(prompt: str) -> None:
    tokens = tokenizer().encode(USER_TURN.format(prompt)).tokens
    assert tokens[-SCENE_TOKENS:] == ["<|im_end|>", "<|im_start|>", *SLOTS]
    assert set(tokens[:-SCENE_TOKENS]).isdisjoint(SLOTS)


def test_the_judge_passes_the_right_picture_and_names_each_fault() -> None:
    wanted = Scene("below", (Figure(CAT, "blue"), Figure(HAT)), "yellow")
    wrong_subject = Scene("below", (Figure(DOG, "blue"), Figure(HAT)), "yellow")
    assert subjects_right(torch.stack([ideal(wanted), ideal(wrong_subject)]), [wanted] * 2) == [True, False]
    faults = {
        colours_right: Scene("below", (Figure(CAT, "purple"), Figure(HAT)), "yellow"),
        layout_right: Scene("above", wanted.figures, "yellow"),
        background_right: Scene("below", wanted.figures, None),
    }
    for is_right, wrong in faults.items():
        assert is_right(ideal(wanted), wanted)
        assert not is_right(ideal(wrong), wanted)


@pytest.mark.parametrize("background", [None, "yellow"])
def test_the_judge_names_swapped_references(background: str | None) -> None:
    given = [sprites(SIZE)[CAT], sprites(SIZE)[HAT]]
    wanted = Scene("beside", (Figure(FIRST_REFERENCE, "blue"), Figure(SECOND_REFERENCE)), background)
    swapped = Scene("beside", wanted.figures[::-1], background)
    for is_right in (shape_right, layout_right):
        assert is_right(picture(wanted.placements(), background, given), wanted, given)
        assert not is_right(picture(swapped.placements(), background, given), wanted, given)


def test_the_judge_fails_a_shifted_or_repainted_copy() -> None:
    given = [sprites(SIZE)[CAT]]
    wanted = Scene("one", (Figure(FIRST_REFERENCE),))
    copy = picture(wanted.placements(), None, given)
    orange = picture(Scene("one", (Figure(FIRST_REFERENCE, "orange"),)).placements(), None, given)
    assert shape_right(copy, wanted, given) and colours_right(copy, wanted, given)
    assert not shape_right(copy.roll(4, dims=2), wanted, given)
    assert not colours_right(orange, wanted, given)


def test_a_stage_resumes_where_it_stopped(tmp_path_factory: pytest.TempPathFactory) -> None:
    checkpoint = tmp_path_factory.mktemp("run") / "stage.pt"
    model = nn.Linear(4, 4)
    seen = []

    def loss_at(step: int) -> dict[str, Tensor]:
        seen.append(step)
        return {"loss": model(torch.ones(4)).square().sum()}

    train(model, loss_at, checkpoint, 3, rate=0.01)
    train(model, loss_at, checkpoint, 5, rate=0.01)
    assert seen == [0, 1, 2, 3, 4]
    assert torch.equal(restored(nn.Linear(4, 4), checkpoint).weight, model.weight)
