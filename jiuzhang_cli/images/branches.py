"""A denoiser whose guidance branches run one after the other."""

from collections.abc import Mapping, Sequence

import numpy as np

from jiuzhang_cli.engine.buffers import Array, Buffer
from jiuzhang_cli.engine.plan import Plan, Spec
from jiuzhang_cli.multimodal.runner import Runner

# A plan from `latents` and `time` to a `velocity`, and its other inputs.
Branch = tuple[Plan, Mapping[str, Buffer]]


class BranchesInTurn:
    def __init__(self, runner: Runner, branches: Sequence[Branch]) -> None:
        self.runner = runner
        self.branches = branches
        first_plan, _ = branches[0]
        _, tokens, channels = first_plan.pond["velocity"].shape
        self.velocities = runner.zeros((len(branches), tokens, channels))

    def time(self, timestep: float) -> np.ndarray:
        return np.array([[timestep]], np.float32)

    def predict(self, latents: Array, timestep: float) -> Buffer:
        for row, (plan, inputs) in enumerate(self.branches):
            velocity = self.runner.run(plan, latents=latents, time=self.time(timestep), **inputs)["velocity"]
            # Branches may share a plan, so each result is copied out before the next run.
            place = Spec(velocity.shape)
            self.velocities.view(place, row * place.nbytes).write(velocity)
        return self.velocities
