"""Feeding tokens to a decoder plan, and keeping count of what its caches hold."""

from collections.abc import Sequence

import numpy as np
import torch

from jiuzhang_cli.engine.scheduler import Scheduler, Stage


class Decoding:
    """Sequences that decode together, each in its own cache slot. `logits` has a row for each."""

    def __init__(self, scheduler: Scheduler, stage: Stage) -> None:
        self.scheduler, self.stage, count = scheduler, stage, stage.plan.pond["rows"].shape[0]
        # Decoding writes into these through NumPy, so a token allocates no tensor.
        self.tokens, self.positions = np.zeros((count, 1), np.int64), np.zeros((count, 1, 1), np.int64)
        self.rows = np.stack([np.arange(count), np.zeros(count, np.int64)], axis=1)
        self.lengths = self.rows[:, 1]
        arrays = {"ids": self.tokens, "positions": self.positions, "rows": self.rows}
        self.inputs = {name: torch.from_numpy(array) for name, array in arrays.items()}
        logits = scheduler.prepare(stage, **self.inputs).outputs["logits"][:, 0]
        self.logits = np.zeros(logits.shape, np.float32) if scheduler.dry else logits.numpy()

    def prefill(self, ids: Sequence[int], slot: int = 0) -> np.ndarray:
        """The logits after the last token, good until the next run."""
        self.stage.name = "prefill"
        for chunk in torch.tensor([ids]).split(self.stage.plan.pond["ids"].shape[1], dim=1):
            start, end = int(self.lengths[slot]), int(self.lengths[slot]) + chunk.shape[1]
            positions = torch.arange(start, end).view(1, -1, 1)
            self.scheduler.run(self.stage, ids=chunk, positions=positions, rows=torch.tensor([[slot, end]]))
            self.lengths[slot] = end
        return np.asarray(self.logits[0])

    def advance(self, tokens: int | Sequence[int]) -> np.ndarray:
        """One more token in every row."""
        self.stage.name = "decode"
        self.tokens[:, 0], self.positions[:, 0, 0] = tokens, self.lengths
        self.lengths += 1
        self.scheduler.run(self.stage, **self.inputs)
        return self.logits
