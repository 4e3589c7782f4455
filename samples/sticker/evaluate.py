"""Score a sticker checkpoint, drawing through the engine itself. It prints one Markdown table.

All but the plain subjects combine things that no stage was trained on.
"""

import argparse
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from captions import Writer
from colours import COLOURS
from judge import background_right, colours_right, layout_right, subjects_right
from pictures import decibels, picture
from scenes import COUNT_LAYOUTS, PAIR_LAYOUTS, Figure, Scene, is_held_out_colour, is_held_out_pair
from subjects import LANGUAGES, emoji_subjects, subjects
from torch import Tensor

import jiuzhang_cli as jz

SENTENCES = {
    "en": "Could I get a lovely {}, please?",
    "zh": "请帮我画一个可爱的{}吧！",
    "vi": "Hãy vẽ cho tôi một {} nhé!",
}


@dataclass(frozen=True)
class Trial:
    prompt: str
    scene: Scene


def plain_trials() -> list[Trial]:
    """Ask for every subject by its CLDR name, in each language in turn. Every other name is inside a sentence."""
    trials = []
    for number, subject in enumerate(subjects()):
        language = LANGUAGES[number % len(LANGUAGES)]
        pattern = SENTENCES[language] if number % 2 else "{}"
        trials.append(Trial(pattern.format(subject.names[language]), Scene("one", (Figure(number),))))
    return trials


def held_out_figure(rng: random.Random) -> Figure:
    while True:
        figure = Figure(rng.randrange(len(emoji_subjects())), rng.choice(COLOURS))
        if is_held_out_colour(figure):
            return figure


def colour_scene(rng: random.Random) -> Scene:
    return Scene("one", (held_out_figure(rng),))


def count_scene(rng: random.Random) -> Scene:
    return Scene(rng.choice(COUNT_LAYOUTS[1:]), (held_out_figure(rng),))


def pair_scene(rng: random.Random) -> Scene:
    """Choose a held-out pair. Each subject has a held-out colour or, half of the time, its own."""
    while True:
        first = held_out_figure(rng)
        second = held_out_figure(rng)
        if first.subject != second.subject and is_held_out_pair(first.subject, second.subject):
            figures = tuple(rng.choice([figure, Figure(figure.subject)]) for figure in (first, second))
            return Scene(rng.choice(PAIR_LAYOUTS), figures)


def background_scene(rng: random.Random) -> Scene:
    scene = rng.choice([colour_scene, count_scene, pair_scene])(rng)
    return Scene(scene.layout, scene.figures, rng.choice(COLOURS))


SUITES = {"colours": colour_scene, "counts": count_scene, "pairs": pair_scene, "backgrounds": background_scene}


def prompt_for(rng: random.Random, language: str, scene: Scene) -> str | None:
    """Write a prompt whose opening is held out, as is each other choice of wording half of the time."""
    writer = Writer(rng, language, held_out_share=0.5)
    count = str(COUNT_LAYOUTS.index(scene.layout) + 1) if scene.layout in COUNT_LAYOUTS else "1"
    phrases = [writer.counted(writer.coloured(writer.name(f.subject), f.colour), count) for f in scene.figures]
    text = writer.related(*phrases, scene.layout) if scene.layout in PAIR_LAYOUTS else phrases[0]
    opening = Writer(rng, language, held_out_share=1).pattern("openings")
    return writer.finished(f"{opening} {writer.on_background(text, scene.background)}")


def held_out_trials(make_scene: Callable[[random.Random], Scene], count: int) -> list[Trial]:
    """Make the same trials on every run, taking the languages in turn."""
    rng = random.Random(make_scene.__name__)
    trials: list[Trial] = []
    while len(trials) < count:
        scene = make_scene(rng)
        prompt = prompt_for(rng, LANGUAGES[len(trials) % len(LANGUAGES)], scene)
        if prompt is not None:
            trials.append(Trial(prompt, scene))
    return trials


CHECKS = {"colour": colours_right, "layout": layout_right, "background": background_right}


def as_pictures(images: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1


def report(name: str, trials: list[Trial], made: Tensor, show_misses: bool) -> None:
    scenes = [trial.scene for trial in trials]
    marks = {"subject": subjects_right(made, scenes)}
    for check, is_right in CHECKS.items():
        marks[check] = [is_right(one, scene) for one, scene in zip(made, scenes, strict=True)]
    wanted = torch.stack([picture(scene.placements(), scene.background) for scene in scenes])
    shares = " | ".join(f"{sum(right) / len(right):.1%}" for right in marks.values())
    print(f"| {name} | {len(trials)} | {shares} | {decibels(made, wanted):.1f} dB |", flush=True)
    for row, trial in enumerate(trials):
        missed = [check for check, right in marks.items() if not right[row]]
        if missed and show_misses:
            print(f"wrong {', '.join(missed)}: {trial.prompt}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an exported folder, or `sticker` for the bundled model")
    parser.add_argument("--trials", type=int, default=120, help="prompts in each held-out suite (default: 120)")
    parser.add_argument("--misses", action="store_true", help="list the prompts that went wrong, on stderr")
    arguments = parser.parse_args()

    suites = {"Plain": plain_trials()}
    suites |= {f"Held-out {name}": held_out_trials(make, arguments.trials) for name, make in SUITES.items()}
    model = jz.load(arguments.model)
    print("| Prompts | Count | Subject | Colour | Count and arrangement | Background | PSNR |")
    print("|---|---|---|---|---|---|---|")
    for name, trials in suites.items():
        images = [np.array(model.draw(trial.prompt, seed=seed).images[0]) for seed, trial in enumerate(trials)]
        report(name, trials, as_pictures(images), arguments.misses)


if __name__ == "__main__":
    main()
