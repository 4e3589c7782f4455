from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jiuzhang_cli.checkpoints.source import Source, locate
from jiuzhang_cli.checkpoints.tokenizer import chat_template
from jiuzhang_cli.inspection.workload import Figures, Workload
from jiuzhang_cli.pipelines.runtime import Runtime
from jiuzhang_cli.pipelines.sampling import Sampler, Sampling
from jiuzhang_cli.pipelines.text import TextModel


def opened(workload: Workload, note: Callable[[str], None]) -> tuple[Source, Runtime]:
    runtime = Runtime(workload.backend, workload.threads, workload.max_memory, workload.random_weights, note)
    return locate(workload.model, workload.revision, workload.variant, note), runtime


class Contender:
    def __init__(self, workload: Workload, note: Callable[[str], None]) -> None:
        source, runtime = opened(workload, note)
        model = TextModel(source, runtime)
        prefill, decode = (
            min(n, model.architecture.context) for n in (workload.prefill_tokens, workload.decode_tokens)
        )
        self.decoding, self.sampler = model.start(prefill, max(prefill, decode)), Sampler(Sampling(), 0, ())
        resolved: dict[str, Any] = {"threads": runtime.threads, "vocabulary": model.architecture.vocabulary}
        resolved |= {"prefill_tokens": prefill, "decode_tokens": decode}
        resolved |= {"has_chat": model.has_tokenizer and chat_template(source) is not None}
        self.workload = replace(workload, **resolved)
        dtype = max(self.decoding.stage.plan.having("weight"), key=lambda pond: pond.capacity).dtype
        self.conditions = {"folder": str(source.need("config.json").parent), "resolved": resolved}
        self.conditions |= {"weights": dtype, "arithmetic": "float32", "cache": "float32"}

    def measure(self) -> Figures:
        return self.workload.time_text(lambda: setattr(self.decoding, "length", 0), self.feed)

    def feed(self, ids: list[int]) -> None:
        if len(ids) == 1:
            self.decoding.advance(ids[0])
        else:
            self.decoding.prefill(ids)
        self.sampler.choose(self.decoding.logits)
