"""Two ways to the same velocities: with the prefix's keys and values cached, or recomputed at every step.

The prefix is all that comes before the picture being drawn: the prompt's features and the references' latents.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from jiuzhang_cli.engine.buffers import Array, Buffer
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.families.qwen_image.transformer import Transformer
from jiuzhang_cli.images.denoising import Branch, BranchesInTurn
from jiuzhang_cli.models.picture_layers import Grid
from jiuzhang_cli.models.token_sequence import TokenSequence
from jiuzhang_cli.multimodal.runner import PlanCache, Runner

# One guidance branch's `features`, and the `references` if there are any.
Condition = Mapping[str, Buffer]


class CachedPrefix:
    """A denoiser that computes its prefix once.

    Each branch has a cache slot, and one run of the step's plan serves them all.
    """

    def __init__(
        self,
        runner: Runner,
        plans: Sequence[Plan],
        prefixes: Sequence[TokenSequence],
        target: Grid,
        conditions: Sequence[Condition],
    ) -> None:
        """Run each branch's prefix, to fill the caches."""
        *prefix_plans, self.step_plan = plans
        self.runner = runner
        self.rows = np.array([(slot, len(prefix), len(prefix)) for slot, prefix in enumerate(prefixes)], np.int64)
        runner.caches.empty()
        for slot, prefix in enumerate(prefixes):
            runner.run(
                prefix_plans[slot],
                positions=prefix.positions(centred=True),
                time=np.zeros((1, 1), np.float32),
                rows=np.array([(slot, 0, len(prefix))], np.int64),
                **conditions[slot],
            )
        positions = [prefix.then(target).positions(centred=True)[:, len(prefix) :] for prefix in prefixes]
        self.positions = runner.copy(np.concatenate(positions))

    @staticmethod
    def plans(
        cache: PlanCache, transformer: Transformer, prefixes: Sequence[TokenSequence], target: Grid, multiple: int
    ) -> list[Plan]:
        """Build a plan for each branch's prefix, and last the step's. They have room for a `multiple` of tokens."""
        prefixes = [prefix.padded_to(multiple) for prefix in prefixes]
        slots = len(prefixes)
        longest = max(len(prefix) for prefix in prefixes)
        prefix_plans = [cache.get(transformer.prefix_plan, prefix, slots, longest) for prefix in prefixes]
        return [*prefix_plans, cache.get(transformer.step_plan, target[0] * target[1], slots, longest)]

    def predict(self, latents: Array, timestep: float) -> Buffer:
        time = np.array([[timestep]], np.float32)
        outputs = self.runner.run(self.step_plan, latents=latents, time=time, positions=self.positions, rows=self.rows)
        return outputs["velocity"]


class WholeSequence(BranchesInTurn):
    """A denoiser with no cache. Each branch runs its whole sequence under the mask."""

    def __init__(
        self,
        runner: Runner,
        plans: Sequence[Plan],
        prefixes: Sequence[TokenSequence],
        target: Grid,
        conditions: Sequence[Condition],
    ) -> None:
        branches: list[Branch] = []
        for plan, prefix, condition in zip(plans, prefixes, conditions, strict=True):
            whole = prefix.then(target)
            is_target = np.arange(len(whole)) >= len(prefix)
            layout = {
                "positions": runner.copy(whole.positions(centred=True)),
                "is_target": runner.copy(is_target.astype(np.int64)[None]),
            }
            branches.append((plan, {**condition, **layout}))
        super().__init__(runner, branches)

    @staticmethod
    def plans(
        cache: PlanCache, transformer: Transformer, prefixes: Sequence[TokenSequence], target: Grid, multiple: int
    ) -> list[Plan]:
        """Build a plan for each branch. Its mask is part of it, so it fits only this length."""
        return [cache.get(transformer.whole_plan, prefix, target) for prefix in prefixes]

    def time(self, timestep: float) -> np.ndarray:
        """Return the prefix's time, which is 0, and the target's."""
        return np.array([[0], [timestep]], np.float32)
