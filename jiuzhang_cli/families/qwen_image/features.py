"""Running the text encoder on a prompt, with the vision tower's features in its references' places."""

from collections.abc import Sequence

import numpy as np

from jiuzhang_cli.engine.buffers import Array, Buffer
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.families.qwen_image.prompt import TemplatedPrompt
from jiuzhang_cli.models.token_sequence import TokenSequence
from jiuzhang_cli.multimodal.runner import Runner, check_finite, token_rows


def text_features(
    runner: Runner, plan: Plan, prompt: TemplatedPrompt, vision_features: Sequence[Buffer], system_tokens: int
) -> Buffer:
    """Encode a prompt, and return the features of its text after the system turn.

    The references' features are left out, since their latents replace them.
    """
    sequence = prompt.encoded
    inputs: dict[str, Array] = {"ids": np.array([prompt.ids], np.int64), "positions": sequence.positions(centred=False)}
    if vision_features:
        inputs["images"] = vision_features[0]
    for layer, early_features in enumerate(vision_features[1:]):
        if f"deepstack.{layer}" in plan.pond:  # an encoder may have fewer layers than the tower has outputs
            inputs[f"deepstack.{layer}"] = _at_image_places(runner, early_features, sequence)
    features = runner.run(plan, **inputs)["features"]
    check_finite(features, "text encoder")
    pieces = [token_rows(features, max(start, system_tokens), end) for start, end in sequence.text_spans]
    return runner.joined(pieces, (1, prompt.prefix.text_tokens, features.shape[-1]))


def _at_image_places(runner: Runner, features: Buffer, sequence: TokenSequence) -> Buffer:
    """Spread the pictures' features over the whole sequence, with zeros where it has text."""
    spread = runner.zeros((1, len(sequence), features.shape[-1]))
    start = 0
    for image in sequence.images:
        end = start + image.end - image.start
        token_rows(spread, image.start, image.end).write(token_rows(features, start, end))
        start = end
    return spread
