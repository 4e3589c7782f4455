"""Two ways to the same velocities, one row per guidance branch: with the prefix cached, or recomputed at every step."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from jiuzhang_cli.engine.caches import Caches
from jiuzhang_cli.engine.scheduler import Scheduler, Weights
from jiuzhang_cli.models.qwen_image.sequence import Grid, TokenSequence
from jiuzhang_cli.models.qwen_image.transformer import Transformer

# From the latents and the timestep.
Velocities = Callable[[Tensor, Tensor], Tensor]
# A branch's text features, and the references' latents if there are any.
Conditions = Sequence[dict[str, Tensor]]


class CachedPrefix:
    def __init__(self, transformer: Transformer, prefixes: Sequence[TokenSequence], target: Grid) -> None:
        self.prefixes, self.target = prefixes, target
        cache = {"slots": len(prefixes), "positions": max(map(len, prefixes))}
        self.plans = [transformer.prefix_plan(prefix, **cache) for prefix in prefixes]
        self.plans.append(transformer.step_plan(target[0] * target[1], **cache))

    def start(self, scheduler: Scheduler, weights: Weights, conditions: Conditions) -> Velocities:
        caches, rows = Caches(), torch.tensor(list(enumerate(map(len, self.prefixes))))
        for slot, prefix in enumerate(self.prefixes):
            inputs = {"positions": prefix.positions(centred=True), "time": torch.zeros(1, 1), "rows": rows[slot, None]}
            scheduler.run(scheduler.load(self.plans[slot], weights, caches), **inputs, **conditions[slot])
        step = scheduler.load(self.plans[-1], weights, caches)
        positions = torch.cat([p.then(self.target).positions(centred=True)[:, len(p) :] for p in self.prefixes])

        def velocities(latents: Tensor, time: Tensor) -> Tensor:
            return scheduler.run(step, latents=latents, time=time.view(1, 1), positions=positions, rows=rows)[
                "velocity"
            ]

        return velocities


class WholeSequence:
    def __init__(self, transformer: Transformer, prefixes: Sequence[TokenSequence], target: Grid) -> None:
        self.prefixes, self.target = prefixes, target
        self.plans = [transformer.whole_plan(prefix, target) for prefix in prefixes]

    def start(self, scheduler: Scheduler, weights: Weights, conditions: Conditions) -> Velocities:
        branches = []
        for prefix, plan, inputs in zip(self.prefixes, self.plans, conditions, strict=True):
            whole = prefix.then(self.target)
            is_target = (torch.arange(len(whole)) >= len(prefix)).long()[None]
            inputs = inputs | {"positions": whole.positions(centred=True), "is_target": is_target}
            branches.append((scheduler.load(plan, weights), inputs))

        def velocities(latents: Tensor, time: Tensor) -> Tensor:
            times = torch.stack([torch.zeros(()), time])[:, None]
            return torch.cat(
                [scheduler.run(stage, latents=latents, time=times, **fixed)["velocity"] for stage, fixed in branches]
            )

        return velocities
