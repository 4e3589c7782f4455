"""Our text engine's logits with the options that were given, beside exact ones."""

from dataclasses import replace
from pydoc_data.topics import topics

from jiuzhang_cli.errors import Note, UsageError
from jiuzhang_cli.inspection.benchmarks.agreement import divergence, keep_reference
from jiuzhang_cli.inspection.benchmarks.contenders import ours
from jiuzhang_cli.inspection.benchmarks.contenders.contender import Contender
from jiuzhang_cli.inspection.benchmarks.results import Figures
from jiuzhang_cli.inspection.benchmarks.workload import Workload
from jiuzhang_cli.text.model import TextModel

QUALITY_TOKENS = 512
# A chapter of Python's own documentation, which every machine has.
TEXT = topics["specialnames"]


class Quality(Contender):
    counts_memory = False

    def __init__(self, workload: Workload, note: Note) -> None:
        super().__init__(workload, note)
        model = ours.open_model(workload, note).text
        exact = _exact_model(workload, model, note)
        count = min(QUALITY_TOKENS, model.architecture.context, exact.architecture.context)
        self.text = ours.LoneSequence(model, 1, count)
        self.decoding = self.text.decoding
        self.workload = ours.settled_for_text(replace(workload, vocabulary=model.architecture.vocabulary), model)
        self.conditions = ours.text_conditions(model, self.decoding)

        ids = model.tokenizer.encode(TEXT)[:count] if model.has_tokenizer else self.workload.token_ids(count)
        keep_reference(workload, ids, ours.LoneSequence(exact, 1, count).advance)

    def measure(self) -> Figures:
        return divergence(self.workload, self.text.advance) | {"weights": [ours.weight_megabytes(self.decoding)]}


def _exact_model(workload: Workload, model: TextModel, note: Note) -> TextModel:
    workload = workload.with_options(quant="none", dtype="float32")
    if workload.reference is None:
        if any(spec.is_packed for spec in model.source.stated_specs().values()):
            raise UsageError(
                f"{workload.model} is stored quantised. Name the model that it was made from as `reference`."
            )
        return ours.open_model(workload, note).text
    reference = replace(workload, model=workload.reference).with_options(revision=None, variant=None)
    exact = ours.open_model(reference, note).text
    if exact.architecture.vocabulary != model.architecture.vocabulary:
        raise UsageError(f"`reference` {workload.reference} has a vocabulary of another size than {workload.model}.")
    return exact
