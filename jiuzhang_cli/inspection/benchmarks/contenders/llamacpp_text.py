import json
import subprocess
from dataclasses import asdict
from pathlib import Path

import llama_cpp
import numpy as np

from jiuzhang_cli.inspection.benchmarks.quality import divergence
from jiuzhang_cli.inspection.benchmarks.workload import PYTHON, Figures, Workload


class Contender:
    def __init__(self, workload: Workload, variant: str = "") -> None:
        self.workload, self.file = workload, Path(workload.scratch, "model.gguf")
        if not self.file.exists():  # in another process, so that converting does not count towards this one's memory
            converter = [*PYTHON, "-m", "jiuzhang_cli.inspection.benchmarks.to_gguf"]
            subprocess.run([*converter, json.dumps(asdict(workload)), self.file], check=True)
        settings = {"n_threads": workload.threads, "n_threads_batch": workload.threads, "verbose": False}
        self.model = llama_cpp.Llama(
            str(self.file), n_ctx=workload.context + 1024, flash_attn=variant == "flash", **settings
        )
        self.counts_memory = workload.kind == "text"

    def measure(self) -> Figures:
        weights = {"weights": [llama_cpp.llama_model_size(self.model.model) / 1e6]}
        if self.workload.kind == "quality":
            return divergence(self.workload, self.advance) | weights
        return (
            self.workload.time_text(
                self.model.n_tokens, lambda length: setattr(self.model, "n_tokens", length), self.model.eval
            )
            | weights
        )

    def advance(self, token: int) -> np.ndarray:
        self.model.eval([token])
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self.model.ctx, -1), (self.workload.vocabulary,))
