"""The velocities of each guidance branch, with the prefix's keys and values computed once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jiuzhang_cli.engine.buffers import Array, Buffer
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.images.schedules.flow import TRAINING_TIMESTEPS
from jiuzhang_cli.multimodal.noise import rounded_to_bfloat16
from jiuzhang_cli.multimodal.prompts import Pictures, SpliceInputs
from jiuzhang_cli.multimodal.runner import Runner, token_rows


@dataclass(frozen=True)
class Branches:
    """One sequence in each of its versions. The prefix is all before the target's timestep token."""

    prefixes: Sequence[list[int]]
    positions: np.ndarray  # of the whole sequence
    pictures: Pictures | None
    prefix_plan: Plan
    step_plan: Plan


class CachedPrefix:
    """A denoiser that computes its prefix once.

    Each branch has a cache slot, and one run of the step's plan serves them all.
    """

    def __init__(self, runner: Runner, branches: Branches, timesteps: Sequence[float], guidance: float) -> None:
        """Encode any references, and fill the caches."""
        self.runner = runner
        self.step_plan = branches.step_plan
        self.next_timesteps = dict(zip(timesteps, [*timesteps[1:], 0.0], strict=True))
        # Distil was trained and is run with this number in bfloat16, where 2500 is 2496.
        self.guidance = float(rounded_to_bfloat16(np.array([TRAINING_TIMESTEPS * guidance], np.float32))[0])
        length = len(branches.prefixes[0])
        slots = len(branches.prefixes)
        self.rows = np.array([(slot, length, length) for slot in range(slots)], np.int64)
        self.positions = runner.copy(branches.positions[None, length:].repeat(slots, axis=0))
        spliced = _spliced_inputs(runner, branches.pictures, length) if branches.pictures else {}
        runner.caches.empty()
        with runner.phase("prefix"):
            for slot, ids in enumerate(branches.prefixes):
                runner.run(
                    branches.prefix_plan,
                    ids=np.array([ids], np.int64),
                    positions=branches.positions[None, :length],
                    rows=np.array([(slot, 0, length)], np.int64),
                    **spliced,
                )

    def predict(self, latents: Array, timestep: float) -> Buffer:
        numbers = {"timestep": timestep, "guidance": self.guidance, "timestep_r": self.next_timesteps[timestep]}
        wanted = self.step_plan.pond
        leading = {name: np.full((1, 1, 1), number, np.float32) for name, number in numbers.items() if name in wanted}
        outputs = self.runner.run(self.step_plan, latents=latents, positions=self.positions, rows=self.rows, **leading)
        return outputs["velocity"]


def _spliced_inputs(runner: Runner, pictures: Pictures, length: int) -> SpliceInputs:
    """Gather the inputs of every splice, each at its place in a prefix of this length."""
    encoded = pictures.encode(runner)
    spliced = runner.zeros((1, length, encoded[0]["spliced"].shape[-1]))
    is_text = runner.copy(np.ones((1, length, 1), np.float32))
    for splice, inputs in zip(pictures.splices, encoded, strict=True):
        token_rows(spliced, splice.start, splice.end).write(inputs["spliced"])
        token_rows(is_text, splice.start, splice.end).write(inputs["is_text"])
    return {"spliced": spliced, "is_text": is_text}
