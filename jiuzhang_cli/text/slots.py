"""Cache slots: how many to make, and which one a new prompt should take."""

from collections.abc import Collection, Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jiuzhang_cli.multimodal.prompts import Pictures, Splice, SpliceInputs
from jiuzhang_cli.text.answer import Answer
from jiuzhang_cli.text.bookmarks import bookmark_places, common_length
from jiuzhang_cli.text.capacity import Capacity
from jiuzhang_cli.text.decoding import Decoding
from jiuzhang_cli.text.model import TextModel
from jiuzhang_cli.text.request import DEFAULT_MAX_TOKENS

if TYPE_CHECKING:
    from jiuzhang_cli.text.prompt_cache import PromptCache

FEWEST_POSITIONS = 128
# A lone token runs on decoding's kernels, so a prompt computes at least this many of its own to keep its exact bits.
OWN_TOKENS = 2
# A prompt takes over the slot that it shares a prefix with, unless that would overwrite this many other tokens.
FEWEST_WORTH_KEEPING = 64


def exact_capacity(answer: Answer) -> Capacity:
    return Capacity(
        len(answer.prompt_ids),
        answer.positions,
        checks_drafts=answer.drafter is not None,
        scores=answer.scores_prompt,
        pictures=answer.picture_plans,
        has_long_answer=answer.most_tokens > max(len(answer.prompt_ids), DEFAULT_MAX_TOKENS),
    )


def roomy_capacity(model: TextModel, answer: Answer, most_slots: int, fewest_positions: int) -> Capacity:
    """Room for this answer and for others like it.

    It has the most slots that leave the weights resident, or else the most that fit, or else room for just this answer.
    Slots have at least `fewest_positions`, unless that would cost a slot or the weights' place in memory.
    """
    next_power_of_two = 1 << (answer.positions - 1).bit_length()
    positions = min(max(next_power_of_two, FEWEST_POSITIONS), model.architecture.context)
    wished = min(fewest_positions, model.architecture.context)
    sizes = [(wished, most_slots)] if wished > positions else []
    slot_counts = [most_slots // 2**halvings for halvings in range(most_slots.bit_length())]  # down to 1
    sizes += [(positions, slots) for slots in slot_counts]
    fitting = []
    for length, slots in sizes:
        capacity = Capacity(
            prompt_tokens=length,
            positions=length,
            slots=slots,
            any_prompt=True,
            checks_drafts=model.can_look_ahead,
            scores=answer.scores_prompt,
            pictures=answer.picture_plans,
        )
        placement = model.fit(capacity)
        if placement and placement.residency.way == "resident":
            return capacity
        if placement and length == positions:
            fitting.append(capacity)
    return fitting[0] if fitting else exact_capacity(answer)._replace(any_prompt=True)


class Slots:
    """Loaded plans, and the prompt that each of their cache slots starts with."""

    def __init__(self, model: TextModel, capacity: Capacity, pictures: Pictures | None = None) -> None:
        """The first prompt's `pictures` are encoded before the decoder is loaded, as the two may not fit together."""
        self.model = model
        self.capacity = capacity
        self._first_pictures = pictures
        self._first_encoded = model.encoded(pictures, capacity) if pictures else ()
        self.decoding: Decoding = model.load(capacity)
        self._can_encode = model.session.scheduler.weight_cache.residency.way == "resident"
        # The least recently used slot comes first.
        self.prompts: dict[int, Sequence[Hashable]] = dict.fromkeys(range(capacity.slots), ())

    def can_take(self, answer: Answer, most_slots: int) -> bool:
        """Whether the answer fits. Caches that were enlarged at the cost of slots turn away much shorter answers."""
        capacity = self.capacity
        if answer.pictures and not (self._can_encode and answer.picture_plans == capacity.pictures):
            return False
        if answer.scores_prompt and not capacity.scores:
            return False
        if not capacity.any_prompt:
            return capacity._replace(keeps_every_token=False) == exact_capacity(answer)
        has_room = answer.positions <= capacity.positions and len(answer.prompt_ids) <= capacity.prompt_tokens
        is_much_shorter = 4 * max(answer.positions, FEWEST_POSITIONS) <= capacity.positions
        return has_room and not (is_much_shorter and capacity.slots < most_slots)

    def prefill(
        self, prompt: Sequence[int], busy: Collection[int], pictures: Pictures | None = None
    ) -> tuple[int, int, np.ndarray]:
        """Puts the prompt in a slot that is not busy, starting from the longest prefix that any slot holds.

        Gives the slot, the length of that prefix, and the logits after the prompt.
        """
        splices = pictures.splices if pictures else ()
        keys = token_keys(prompt, splices)
        shared = {slot: self._shared_tokens(slot, keys, splices, slot in busy) for slot in self.prompts}
        source = max(shared, key=lambda slot: (shared[slot], slot not in busy))
        known = shared[source]
        encoded = self._encoded(pictures, known)
        places = self._bookmark_places(keys, known, splices, len(busy))
        takes_over = source not in busy and not self._is_worth_keeping(source, known)
        slot = self.take_slot(busy, source if takes_over else None)
        if not known:
            self.decoding.empty(slot)
        elif slot != source:
            self.decoding.fork(source, slot, known)
        read = known
        for place in places:
            if place > read:
                self.decoding.prefill(prompt, slot, read, splices, encoded, until=place)
                read = place
            spare = self.take_slot([*busy, slot])
            self.decoding.fork(slot, spare, place)
            self.prompts[spare] = keys
        logits = self.decoding.prefill(prompt, slot, read, splices, encoded)
        self.prompts[slot] = keys
        return slot, known, logits

    def keep_answer(self, slot: int, token_ids: Sequence[int]) -> None:
        """Lets the next prompt share the answer too, whose last token was never fed."""
        held = [*self.prompts[slot], *token_ids[:-1]]
        self.prompts[slot] = held[: self.decoding.lengths[slot]]

    def prefill_through(self, cache: "PromptCache", prompt: Sequence[int]) -> tuple[int, int, np.ndarray]:
        """As `prefill` for a lone request, but the prefix comes from a file, which then holds the whole prompt."""
        slot = self.take_slot(())
        kernels = sum(len(prompt) > tokens for tokens in self.model.session.backend.kernel_change_tokens)
        with cache.restoring(self.decoding.caches, slot, prompt, kernels) as found:
            known = min(found, max(len(prompt) - OWN_TOKENS, 0))
            logits = self.decoding.prefill(prompt, slot, known)
        return slot, known, logits

    def take_slot(self, busy: Collection[int], wanted: int | None = None) -> int:
        """By default the least recently used. It counts as holding no prompt, since an interruption may cut one."""
        slot = next(slot for slot in self.prompts if slot not in busy) if wanted is None else wanted
        del self.prompts[slot]
        self.prompts[slot] = ()
        return slot

    def forget(self, slot: int) -> None:
        """For a slot that may hold NaN. So may its prompt's bookmarks, which go too."""
        prompt = self.prompts[slot]
        bookmarks = [other for other, held in self.prompts.items() if held and held is prompt]
        for spoiled in {slot, *bookmarks}:
            self.prompts[spoiled] = ()
            self.decoding.empty(spoiled)

    def _encoded(self, pictures: Pictures | None, known: int) -> Sequence[SpliceInputs]:
        """Nothing is encoded if the `known` tokens hold every picture."""
        encoded = self._first_encoded if pictures is self._first_pictures else ()
        self._first_pictures = None
        self._first_encoded = ()
        if encoded or not pictures or pictures.splices[-1].end <= known:
            return encoded
        return self.model.encoded(pictures, self.capacity)

    def _shared_tokens(self, slot: int, prompt: Sequence[Hashable], splices: Sequence[Splice], is_busy: bool) -> int:
        """How much of the prompt can be taken from the slot. Only what ran on the same kernels has the same bits."""
        caches = self.decoding.caches
        held = self.prompts[slot]
        has_same_kernels = self.decoding.stage_for(len(held)) is self.decoding.stage_for(len(prompt))
        if not has_same_kernels or (is_busy and not caches.can_fork):
            return 0
        shared = common_length(held, prompt[:-OWN_TOKENS])
        if not caches.can_rewind:  # it may be a bookmark, which holds less than its whole prompt
            shared = min(shared, int(self.decoding.lengths[slot]))
        shared = resume_point(shared, splices)
        return shared if caches.can_resume(slot, shared) else 0

    def _is_worth_keeping(self, slot: int, shared: int) -> bool:
        """Whether much of its prompt follows the `shared` tokens. All chats share the opening of their template."""
        held = min(len(self.prompts[slot]), int(self.decoding.lengths[slot]))
        return self.decoding.caches.can_fork and held - shared >= FEWEST_WORTH_KEEPING

    def _bookmark_places(
        self, prompt: Sequence[Hashable], known: int, splices: Sequence[Splice], busy_slots: int
    ) -> list[int]:
        """As many of the last places as there are slots to spare. A state that can be rewound needs none."""
        caches = self.decoding.caches
        spare_slots = self.capacity.slots - busy_slots - 1
        if caches.can_rewind or not (caches.can_fork and spare_slots):
            return []
        earliest = splices[-1].end + OWN_TOKENS if splices else 0
        places = [place for place in bookmark_places(prompt, self.prompts.values(), known) if place >= earliest]
        return places[-spare_slots:]


def token_keys(prompt: Sequence[int], splices: Sequence[Splice]) -> Sequence[Hashable]:
    """What decides each token's keys and values, beside the tokens before it. All placeholders have the same id."""
    keys: list[Hashable] = list(prompt)
    for splice in splices:
        if splice.start:  # the token before it may have run alone, and so on decoding's kernels
            keys[splice.start - 1] = ("before a splice", keys[splice.start - 1])
        keys[splice.start : splice.end] = [("spliced", splice.content)] * (splice.end - splice.start)
    return keys


def resume_point(shared: int, splices: Sequence[Splice]) -> int:
    """The most of the `shared` tokens that a prefill can skip. A splice runs whole, and after text of its own."""
    for splice in reversed(splices):
        if shared < splice.end:
            shared = min(shared, max(splice.start - OWN_TOKENS, 0))
    return shared
