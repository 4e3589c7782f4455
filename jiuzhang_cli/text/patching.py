"""Activation patching: a prompt is run again and again, each time with one place taken from another run.

A trial starts at its own layer and position, from the values and the pages of the unpatched run. Many share a pass.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Literal, NamedTuple

import numpy as np

from jiuzhang_cli.declared import Declared, option
from jiuzhang_cli.editing.edited_plan import edit_step, table_input
from jiuzhang_cli.engine.changes import UNEDITED, add_after
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.engine.states import PAGE_TOKENS
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.models.config import LINEAR
from jiuzhang_cli.models.delta_net import HasDeltaNet
from jiuzhang_cli.models.text import Sizes
from jiuzhang_cli.text.decoding import Feed
from jiuzhang_cli.text.model import TextModel
from jiuzhang_cli.text.probing import Probe, one_token, pieces_of, prompt_ids, watching
from jiuzhang_cli.text.sampling import check_finite, token_logprob

# A pass has at most this many trials, and this many tokens unless one trial needs more.
MOST_TRIALS = 32
CHUNK_TOKENS = 256
VALUES = "patch.values"
CHOSEN = "patch.chosen"


@dataclass(frozen=True, kw_only=True)
class PatchOptions(Declared):
    from_: str | None = option("The other prompt, of as many tokens, whose values are patched in.", "TEXT")
    answer: str | None = option("The token whose log-probability is measured.", "TEXT")
    versus: str | None = option("Measure the answer's logit less this token's instead.", "TEXT")
    over: Literal["residual", "heads", "attention_out", "mlp_out"] = option("What to patch.", default="residual")
    raw: bool = option("Take the prompts as they are, with no chat template.", default=False)

    def check(self) -> None:
        if self.answer is None:
            raise UsageError("Give the token to measure as `answer`.")


@dataclass(frozen=True, kw_only=True)
class PatchResult:
    """The effect of each patched place, with the fields of `jz patch --json`."""

    model: str
    from_model: str | None
    over: str
    base: float  # the measure on the prompt
    source: float  # the measure on the run that values are taken from
    effects: list[list[float]]  # the measure with one place patched: by layer, and then by position or by head
    tokens: list[int]
    from_tokens: list[int]
    answer: int
    versus: int | None
    pieces: dict[int, str]  # the text of each token that is named above
    timings: dict[str, float]
    random_weights: bool

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


class Trial(NamedTuple):
    column: int  # of the effects
    start: int  # the first position at which it differs from the unpatched run
    end: int  # of the positions that it patches
    group: int  # of the channels


class Patching:
    """One sweep of patches. Making one checks the prompts and the options, with no weight loaded.

    The values come from the `other` model if there is one, and the other prompt is then the same unless it is given.
    """

    def __init__(self, model: TextModel, prompt: str, options: PatchOptions, other: TextModel | None = None) -> None:
        self.model = model
        self.other = other
        self.over = options.over
        if options.from_ is None and other is None:
            raise UsageError("Say where the values come from: another prompt as `from_`, or a model as `from_model`.")
        self.ids = prompt_ids(model, prompt, options.raw)
        self.other_ids = self.ids if options.from_ is None else prompt_ids(model, options.from_, options.raw)
        if len(self.other_ids) != len(self.ids):
            raise UsageError(
                f"The prompt has {len(self.ids)} tokens and `from_` has {len(self.other_ids)}, so their places do not "
                "line up. Reword one."
            )
        if other is None and self.other_ids == self.ids:
            raise UsageError("`from_` has the same tokens as the prompt, so nothing would change.")
        self.answer = one_token(model, "answer", options.answer or "", self.ids, options.raw)
        self.versus = None
        if options.versus is not None:
            self.versus = one_token(model, "versus", options.versus, self.ids, options.raw)
        if self.versus == self.answer:
            raise UsageError("`answer` and `versus` are the same token.")
        self.layouts = _layouts(model, self.over)
        if other:
            self._check_comparable(other)

    @property
    def trials(self) -> int:
        return sum(self._columns(layer) for layer in range(len(self.layouts)))

    @property
    def rounds_inputs(self) -> bool:
        """Say whether the patched model rounds its products' inputs, so that even a tiny patch moves the measure."""
        session = self.model.session
        is_packed = any(spec.is_packed for spec in self.model.source.stated_specs().values())
        is_quantised = is_packed or session.options.quant != "none"
        return is_quantised and session.device.is_host and session.options.backend != "reference"

    def run(self, name: str, other_name: str | None, on_trial: Callable[[], None] = lambda: None) -> PatchResult:
        start = perf_counter()
        probe = Probe(self.model, self._sizes())
        source, source_logits = self._read_source(probe)
        base, base_logits = probe.read(self.ids, watching(self.model, self.ids, {"residual", self.over}))
        holder = probe.decoding.open(len(self.ids))  # it holds the pages, so that no trial takes them over
        probe.decoding.pool.catch_up(holder, self.ids)
        unpatched = self._measure(base_logits)
        effects = []
        for layer in range(len(self.layouts)):
            row = [unpatched] * self._columns(layer)
            trials = self._trials(probe, layer, base, source)
            for _ in range(len(row) - len(trials)):
                on_trial()
            for trial, logits in self._run_trials(probe, layer, trials, base, source) if trials else ():
                row[trial.column] = self._measure(logits)
                on_trial()
            effects.append(row)
        named = [*self.ids, *self.other_ids, self.answer, *([] if self.versus is None else [self.versus])]
        return PatchResult(
            model=name,
            from_model=other_name,
            over=self.over,
            base=unpatched,
            source=self._measure(source_logits),
            effects=effects,
            tokens=self.ids,
            from_tokens=self.other_ids,
            answer=self.answer,
            versus=self.versus,
            pieces=pieces_of(self.model, named),
            timings={"patch": perf_counter() - start},
            random_weights=self.model.session.options.random_weights,
        )

    def _check_comparable(self, other: TextModel) -> None:
        name = other.source.name
        if _layouts(other, self.over) != self.layouts:
            raise UsageError(f"`from_model` {name} has other layers or widths, so its values do not fit.")
        ids = [*self.other_ids, self.answer]
        has_other_size = other.architecture.vocabulary != self.model.architecture.vocabulary
        if has_other_size or (other.has_tokenizer and pieces_of(other, ids) != pieces_of(self.model, ids)):
            raise UsageError(f"`from_model` {name} has other tokens, so it cannot be compared.")
        if len(ids) - 1 > other.architecture.context:
            raise UsageError(f"The prompt is longer than the context of `from_model` {name}.")

    def _columns(self, layer: int) -> int:
        return self.layouts[layer].groups if self.over == "heads" else len(self.ids)

    def _sizes(self) -> Sizes:
        """Size a plan for as many trials at once as there is memory for."""
        length = len(self.ids)
        pages = -(-length // PAGE_TOKENS)
        trials = min(MOST_TRIALS, max(map(self._columns, range(len(self.layouts)))))
        while True:
            tokens = max(min(trials * length, CHUNK_TOKENS), length)
            # Each trial may start and end in a page of its own, and one with a recurrent state reads the whole prompt.
            own_pages = min(tokens // PAGE_TOKENS + 2 * trials, trials * pages)
            sizes = Sizes(tokens, length, trials, trials, pages=2 * pages + own_pages, windows=None, states=trials + 2)
            placement = self.model.fit(sizes) if trials > 1 else None
            if trials == 1 or (placement and placement.residency.way == "resident"):
                return sizes
            trials //= 2

    def _read_source(self, probe: Probe) -> tuple[dict[str, np.ndarray], np.ndarray]:
        length = len(self.ids)
        if self.other:
            probe = Probe(self.other, Sizes(min(length, CHUNK_TOKENS), length, logit_tokens=min(length, MOST_TRIALS)))
        ponds, logits = probe.read(self.other_ids, watching(probe.model, self.other_ids, [self.over]))
        if self.other and self.over == "heads":
            ponds |= _reordered_heads(ponds, self.model, self.other)
        return ponds, logits

    def _measure(self, logits: np.ndarray) -> float:
        check_finite(logits)
        if self.versus is None:
            return token_logprob(logits, self.answer)
        return float(logits[self.answer]) - float(logits[self.versus])

    def _trials(
        self, probe: Probe, layer: int, base: dict[str, np.ndarray], source: dict[str, np.ndarray]
    ) -> list[Trial]:
        """List a layer's trials, less those that can change nothing."""
        name = f"layers.{layer}.{self.over}"
        length = len(self.ids)
        differs = (base[name] != source[name]).reshape(length, self.layouts[layer].groups, -1).any(axis=-1)
        is_last = layer == len(self.layouts) - 1
        if is_last or probe.plan.landmark[name].ponds[0] in probe.wanted:  # no later token reads these
            differs[:-1] = False
        if self.over == "heads":
            heads = np.flatnonzero(differs.any(axis=0)).tolist()
            return [Trial(head, int(differs[:, head].argmax()), length, head) for head in heads]
        return [Trial(position, position, position + 1, 0) for position in np.flatnonzero(differs).tolist()]

    def _run_trials(
        self,
        probe: Probe,
        layer: int,
        trials: Sequence[Trial],
        base: dict[str, np.ndarray],
        source: dict[str, np.ndarray],
    ) -> Iterator[tuple[Trial, np.ndarray]]:
        """Yield each trial with its logits, which are good until the next is taken."""
        name = f"layers.{layer}.{self.over}"
        (pond,) = probe.plan.landmark[name].ponds
        _, most_rows, width = probe.plan.specs[pond].shape
        groups = self.layouts[layer].groups
        tables = table_input(VALUES, Spec((most_rows, width))), table_input(CHOSEN, Spec((most_rows, groups), "int64"))
        # The plan starts from the last residual before the patch, or in the first layer from the tokens.
        entry = name if self.over == "residual" else f"layers.{layer - 1}.residual" if layer else None
        entry_pond = entry and probe.plan.landmark[entry].ponds[0]
        first_pond = pond + UNEDITED if entry == name else entry_pond
        stage = probe.load_from(add_after(probe.plan, {pond: [edit_step("=", *tables)]}), first_pond)

        def positions_in(pond: str | None, feed: Feed) -> np.ndarray:
            return np.arange(len(self.ids) - 1 if pond in probe.wanted else feed.sequence.length, len(self.ids))

        for batch in self._batches(probe, trials):
            positions = [positions_in(pond, feed) for _, feed in batch]
            chosen = [_chosen(trial, own, groups) for (trial, _), own in zip(batch, positions, strict=True)]
            given = {VALUES: source[name][np.concatenate(positions)], CHOSEN: np.concatenate(chosen)}
            if entry and first_pond:
                given[first_pond] = base[entry][None, np.concatenate([positions_in(entry_pond, f) for _, f in batch])]
            logits = probe.decoding.run_stage(stage, "patch", [feed for _, feed in batch], given)
            yield from zip((trial for trial, _ in batch), logits, strict=True)

    def _batches(self, probe: Probe, trials: Sequence[Trial]) -> Iterator[list[tuple[Trial, Feed]]]:
        """Group the trials into passes. Each skips what the pool holds, and afterwards its own tokens are dropped."""
        pool = probe.decoding.pool
        sizes = probe.decoding.sizes
        waiting = list(reversed(trials))
        while waiting:
            batch: list[tuple[Trial, Feed]] = []
            while waiting and len(batch) < sizes.rows:
                sequence = probe.decoding.open(len(self.ids))
                pool.catch_up(sequence, self.ids[: waiting[-1].start])
                feeds = [*(feed for _, feed in batch), Feed(sequence, self.ids[sequence.length :])]
                fits = sum(len(feed.ids) for feed in feeds) <= sizes.tokens
                if batch and not (fits and pool.has_room([feed.growth for feed in feeds])):
                    pool.close(sequence)
                    break
                batch.append((waiting.pop(), feeds[-1]))
            yield batch
            for _, feed in batch:
                pool.close(feed.sequence)


class Layout(NamedTuple):
    """The channels of one layer's patched pond."""

    width: int
    groups: int  # its heads, or 1


def _layouts(model: TextModel, kind: str) -> list[Layout]:
    plan = model.architecture.plan(Sizes(tokens=1, positions=1))
    landmarks = [landmark for landmark in plan.landmarks if landmark.name.endswith(f".{kind}")]
    widths = [plan.specs[landmark.ponds[0]].shape[-1] for landmark in landmarks]
    return [Layout(width, width // (mark.head_width or width)) for mark, width in zip(landmarks, widths, strict=True)]


def _reordered_heads(ponds: dict[str, np.ndarray], model: TextModel, other: TextModel) -> dict[str, np.ndarray]:
    """Put the other model's DeltaNet heads in this model's order. In a GGUF file, the key heads take turns."""
    ours, theirs = model.architecture, other.architecture
    if not (isinstance(ours, HasDeltaNet) and isinstance(theirs, HasDeltaNet)):
        return {}
    if ours.delta_net.tiled == theirs.delta_net.tiled:
        return {}
    sizes = theirs.delta_net.sizes
    grid = (-1, sizes.key_heads) if theirs.delta_net.tiled else (sizes.key_heads, -1)
    channels = np.arange(sizes.value_channels).reshape(*grid, sizes.value_width).swapaxes(0, 1).ravel()
    names = [f"layers.{layer}.heads" for layer, kind in enumerate(theirs.layer_kinds) if kind == LINEAR]
    return {name: ponds[name][:, channels] for name in names}


def _chosen(trial: Trial, positions: np.ndarray, groups: int) -> np.ndarray:
    chosen = np.zeros((len(positions), groups), np.int64)
    chosen[:, trial.group] = (trial.start <= positions) & (positions < trial.end)
    return chosen
