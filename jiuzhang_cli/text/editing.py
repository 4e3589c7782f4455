"""Edits to a text model's runs, and the ponds that are kept from them."""

import os
from collections.abc import Hashable, Mapping, Sequence
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from jiuzhang_cli.editing.edited_plan import EditedPlan, Stretch, covered, has_just_the_selected, overlap
from jiuzhang_cli.editing.language import ENDLESS, EVERY, Edit, Place
from jiuzhang_cli.editing.targets import Target, matched_names, no_match, targets_of
from jiuzhang_cli.engine.buffers import Array, Buffer
from jiuzhang_cli.engine.changes import ponds_of
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.engine.scheduler import Scheduler, Stage
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.models.text import REREAD, Sizes, TextArchitecture


class Fed(NamedTuple):
    """One sequence's tokens in a run."""

    edits: "SequenceEdits"
    positions: range
    wanted: int  # the last so many reach the layers that run only for logits


class TextEditor:
    """Changes a decoder's plans. Sequences whose editors are equal can run together."""

    def __init__(self, edits: tuple[Edit, ...], keep: Sequence[Place]) -> None:
        self.edits = edits
        self.keep = keep
        # A function, and whoever keeps ponds, must see every token of one sequence, and no other's.
        self.is_watching = bool(keep) or any(edit.function for edit in edits)
        meaning = repr([(edit.place, edit.operation, edit.digest) for edit in edits]).encode()
        self.identity = os.urandom(32) if self.is_watching else blake2b(meaning, digest_size=32).digest()
        self._plans: dict[object, tuple[EditedPlan, set[str]]] = {}

    def edited(self, plan: Plan) -> Plan:
        """Change one of the decoder's own plans. Any other, such as a draft's, stays as it is."""
        if plan.stage != "text":
            return plan
        targets = [target for edit in self.edits for target in _targets(plan, edit)]
        wanted = wanted_ponds(plan)
        edited = EditedPlan(plan, targets, self.kept_names(plan), dict.fromkeys(wanted, "wanted"))
        self._plans[_sort_of(plan)] = edited, wanted_ponds(edited.plan)
        return edited.plan

    def kept_names(self, plan: Plan) -> list[str]:
        return list(dict.fromkeys(name for place in self.keep for name in matched_names(plan, place)))

    def run(
        self, scheduler: Scheduler, stage: Stage, inputs: Mapping[str, Array], feeds: Sequence[Fed]
    ) -> Mapping[str, Buffer]:
        """Run the stage of a plan that came from `edited`."""
        edited, wanted = self._plans[_sort_of(stage.plan)]
        outputs = edited.run(scheduler, stage, inputs, lambda target: _stretches(feeds, target.pond in wanted))
        if stage.name == REREAD:  # the first reading is the one that chose the tokens
            return outputs
        for name in edited.kept:
            (stretch,) = _stretches(feeds, name in wanted)
            feeds[0].edits.record(name, stretch.positions, outputs[name].numpy()[0])
        return outputs

    def raise_failure(self) -> None:
        """Raise if an edit's function failed in the last run."""
        for edited, _ in self._plans.values():
            edited.raise_failure()


class SequenceEdits:
    """One sequence's edits and kept ponds. Making it refuses those that the model or the sequence cannot take.

    `positions` is the most tokens that the sequence can come to hold.
    """

    def __init__(
        self,
        architecture: TextArchitecture,
        edits: tuple[Edit, ...],
        prompt_tokens: int,
        positions: int,
        keep: Sequence[Place] = (),
    ) -> None:
        self.editor = TextEditor(edits, keep)
        self.prompt_tokens = prompt_tokens
        plan = architecture.plan(Sizes(tokens=1, positions=1))
        self.targets = [target for edit in edits for target in _targets(plan, edit)]
        wanted = wanted_ponds(plan)
        for target in self.targets:
            if target.is_dump and ponds_of(plan, target.stored_name)[0] in wanted:
                raise target.edit.refusal(
                    f"a dump has {target.stored_name} only from the prompt's last token on, so its rows do not go by "
                    "position. Save the array of Python's model.trace as .npy instead."
                )
            _check_tokens(target, Stretch(0, range(positions), prompt_tokens))
        for place in keep:
            if place.stage or not matched_names(plan, place):
                raise UsageError(f"`keep` '{place.glob}': {_no_match(place, plan)}")
        self.kept = self.editor.kept_names(plan)
        # Whether a kept pond is computed only for the tokens whose logits are wanted, so that all must be.
        self.needs_every_logit = not wanted.isdisjoint(ponds_of(plan, name)[0] for name in self.kept)
        self._rows: dict[str, dict[int, np.ndarray]] = {name: {} for name in self.kept}  # by position

    def first_key(self, key: Hashable) -> int:
        """Give what a pool or a prompt cache knows the first token by, in place of its usual key.

        Every page is known by all the keys before it. So none is shared with a sequence that was edited otherwise.
        """
        stretch = Stretch(0, range(0), self.prompt_tokens)
        selected = [stretch.selected(edit.place) for edit in self.editor.edits]
        spans = [(span.start, min(span.stop, ENDLESS // 2)) for span in selected]
        digest = blake2b(self.editor.identity + repr((spans, key)).encode(), digest_size=8).digest()
        return -1 - (int.from_bytes(digest) >> 1)  # a 64-bit integer that is no token's id

    @property
    def texts(self) -> list[str]:
        return list(map(str, self.editor.edits))

    def fed(self, start: int, count: int, wanted: int) -> Fed:
        return Fed(self, range(start, start + count), wanted)

    def record(self, name: str, positions: range, rows: np.ndarray) -> None:
        """Note a kept pond's rows. A token that is read again replaces its own."""
        if name in self._rows:
            self._rows[name].update(zip(positions, rows.astype(np.float32), strict=True))

    def ponds(self) -> dict[str, np.ndarray]:
        """Give each kept pond as [1, tokens, channels], with every token that has been read."""
        return {name: np.stack([rows[at] for at in sorted(rows)])[None] for name, rows in self._rows.items() if rows}


def wanted_ponds(plan: Plan) -> set[str]:
    """Find the ponds that hold only the tokens whose logits are wanted."""
    found = {"wanted"}
    for step in plan.steps:
        if not found.isdisjoint(step.reads):
            found.add(step.write)
    return found


def _sort_of(plan: Plan) -> object:
    """Tell apart the plans of one decoder, whether or not they have been lowered."""
    return plan.pond["ids"].shape, "spliced" in plan.pond


def _stretches(feeds: Sequence[Fed], only_wanted: bool) -> list[Stretch]:
    stretches = []
    row = 0
    for edits, positions, wanted in feeds:
        present = positions[-wanted:] if only_wanted else positions
        stretches.append(Stretch(row, present, edits.prompt_tokens))
        row += len(present)
    return stretches


def _targets(plan: Plan, edit: Edit) -> list[Target]:
    names = matched_names(plan, edit.place)
    if edit.place.stage or not names:
        raise edit.refusal(_no_match(edit.place, plan))
    targets = list(targets_of(plan, edit, names, _join_runs))
    if not targets:
        raise edit.refusal("the file has values for none of the ponds that it matches.")
    return targets


def _no_match(place: Place, plan: Plan) -> str:
    if place.stage:
        return "text has no stages to choose from. [iteration=0] is the prompt, and [iteration=1:] the answer."
    return no_match(place, [plan])


def _join_runs(edit: Edit, runs: Mapping[str, Mapping[int, np.ndarray]]) -> np.ndarray:
    """Lay a dump's runs end to end. Once tokens were guessed, its rows no longer go by position, so those are left."""
    arrays = list(runs.get("prefill", {}).values())
    if "lookahead" not in runs:
        arrays += runs.get("decode", {}).values()
    is_text = "prefill" in runs and all(
        array.ndim == 3 and array.shape[::2] == (1, arrays[0].shape[2]) for array in arrays
    )
    if not is_text or "picture_prefill" in runs:
        raise edit.refusal("the dump is not of a text model's run on a prompt of text.")
    return np.concatenate(arrays, axis=1)


def _check_dumped_prompt(target: Target, prompt_tokens: int) -> None:
    """Refuse a dump of a prompt of another length, unless the edit gives positions that mean the same in both."""
    assert target.edit.values
    place = target.edit.place
    counts_from_end = min(place.token.start, place.token.stop or 0) < 0
    dumped = sum(array.shape[1] for array in target.edit.values.runs(target.stored_name)["prefill"].values())
    if dumped != prompt_tokens and (place.token == EVERY or counts_from_end):
        raise target.edit.refusal(
            f"the dump's prompt has {dumped} tokens, and this one {prompt_tokens}. "
            "Select some by their positions from the start, as in [token=0:3]."
        )


def _check_tokens(target: Target, whole: Stretch) -> None:
    """Refuse an edit that selects no token of the sequence, or whose array does not have the rows for them."""
    edit = target.edit
    prompt_tokens = min(whole.prompt_tokens, len(whole.positions))
    selected = whole.selected(edit.place)
    present = overlap(selected, whole.positions)
    if not present:
        raise edit.refusal(
            f"it selects no token. The prompt has {whole.prompt_tokens}, "
            f"and the model reads tokens 0 to {len(whole.positions) - 1} at most."
        )
    if target.table is None:
        return
    iterations, branches, rows, _ = target.table.shape
    if iterations > 1 or branches > 1:
        raise edit.refusal("its values should be [channels] or [tokens, channels], after any axes of size 1.")
    if target.is_dump:
        _check_dumped_prompt(target, whole.prompt_tokens)
    if not target.is_by_token or has_just_the_selected(target, whole):
        return
    has_end = selected.stop < ENDLESS // 2
    needed = present.stop if has_end else max(prompt_tokens, present.start + 1)
    is_too_long = edit.place.token == EVERY and not target.is_dump and rows > len(whole.positions) + 1
    if covered(target, whole).stop < needed or is_too_long:
        wanted = f"{len(selected)} selected tokens" if has_end else f"prompt's {whole.prompt_tokens} tokens"
        raise edit.refusal(f"its values have {rows} rows, which do not fit the {wanted}.")
