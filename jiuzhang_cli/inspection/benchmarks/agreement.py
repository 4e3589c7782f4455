"""How far each contender's pictures and logits are from ours, since a faster wrong answer is no gain."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from jiuzhang_cli.inspection.benchmarks.results import OURS, Figures
from jiuzhang_cli.inspection.benchmarks.workload import Workload
from jiuzhang_cli.text import sampling

REFERENCE_FILE = "reference.npz"

# Feeds one more token, and gives the logits.
Advance = Callable[[int], np.ndarray]


def keep_picture(workload: Workload, label: str, pixels: np.ndarray) -> None:
    np.save(Path(workload.scratch, f"{label}.npy"), pixels)


def picture_differences(workload: Workload) -> dict[str, int]:
    """Measure each other contender's largest difference from ours, in any channel of any pixel."""
    pictures = {file.stem: np.load(file).astype(int) for file in Path(workload.scratch).glob("*.npy")}
    return {label: int(np.abs(pixels - pictures[OURS]).max()) for label, pixels in pictures.items() if label != OURS}


def keep_reference(workload: Workload, ids: Sequence[int], advance: Advance) -> None:
    """Save the exact logits after each of these tokens, for every contender to compare with."""
    logits = [advance(token).copy() for token in ids]
    np.savez(Path(workload.scratch, REFERENCE_FILE), ids=ids, logits=logits)


def divergence(workload: Workload, advance: Advance) -> Figures:
    """Compare a contender's logits with the saved ones. Each token gives one sample of each figure."""
    divergences = []
    disagreements = []
    with np.load(Path(workload.scratch, REFERENCE_FILE)) as reference:
        for token, logits in zip(reference["ids"].tolist(), reference["logits"], strict=True):
            kl, agrees = sampling.divergence(logits, advance(token))
            divergences.append(kl)
            disagreements.append(0.0 if agrees else 100.0)
    return {"KL divergence": divergences, "top-1 disagreement": disagreements}
