"""The kinds of state that a cache pond can be. Each says whether a slot can be forked and rewound."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np

from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.plan import PlanError, Pond, Spec, Step

if TYPE_CHECKING:
    from torch import Tensor

Values = TypeVar("Values", np.ndarray, "Tensor")
# Kernels take keys in blocks that divide this. So no block is cut where a ring wraps, and wrapping changes no bit.
RING_GRAIN = 64


class State(ABC):
    """One cache pond's memory. Its first axis is the slots, and `lengths` counts the tokens that each has taken in."""

    can_fork: ClassVar[bool]  # a slot can be copied to another
    can_rewind: ClassVar[bool]  # a slot can go back to an earlier length, as far as `can_resume` allows
    joining_axis: ClassVar[int]  # along which the filled parts of several slots are shown as one

    def __init__(self, pond: Pond, buffer: Buffer) -> None:
        self.pond = pond
        self.buffer = buffer
        self.lengths = [0] * pond.shape[0]

    @property
    @abstractmethod
    def most_tokens(self) -> int | None:
        """How many tokens a slot has room for, or None if there is no limit."""

    @property
    @abstractmethod
    def level(self) -> int: ...

    @abstractmethod
    def filled_spec(self) -> Spec:
        """The pond's spec, cut down to the slots in use."""

    @abstractmethod
    def filled(self, values: Values) -> list[Values]:
        """The parts that are in use, a slot each. `values` are the whole pond's, as an array or a tensor."""

    @abstractmethod
    def _part(self, slot: int, length: int) -> tuple[int | slice, ...]:
        """The index of what holds a slot's first `length` tokens."""

    def can_resume(self, slot: int, length: int) -> bool:
        """Whether a sequence can go on from the slot's first `length` tokens."""
        held = self.lengths[slot]
        return length == held or (length < held and self.can_rewind)

    def dropped(self, slot: int) -> int:
        """How many of the slot's first tokens have made way for later ones."""
        return 0

    def check_use(self, step: Step, slot: int, start: int, end: int) -> None:
        """Raises unless a step can go on from `start` tokens of a slot, and leave it with `end`."""
        name = self.pond.name
        slots = len(self.lengths)
        most = self.most_tokens
        if not 0 <= slot < slots or (most is not None and end > most):
            capacity = f"{slots} slots" if most is None else f"{slots} slots of {most}"
            raise PlanError(
                f"{step} needs {end} positions in slot {slot} of pond {name}, past its capacity of {capacity}."
            )
        held = self.lengths[slot]
        if end < 1 or not 0 <= start <= held:
            raise PlanError(f"{step} reads pond {name} where it is dry: slot {slot} holds {held} positions.")
        if start < held and not self.can_rewind:
            raise PlanError(
                f"{step} goes back to position {start} of pond {name}, which cannot be rewound from {held}."
            )

    def check_fork(self, source: int, length: int) -> None:
        name = self.pond.name
        if not self.can_fork:
            raise PlanError(f"Pond {name} cannot be forked to another slot.")
        if length > self.lengths[source]:
            raise PlanError(f"Slot {source} of pond {name} is dry before position {length}.")
        if not self.can_resume(source, length):
            raise PlanError(f"Slot {source} of pond {name} is past position {length}, and cannot be rewound.")

    def fork(self, source: int, target: int, length: int) -> None:
        if self.buffer.owner is not None:
            cells = self._cells()
            cells[self._part(target, length)] = cells[self._part(source, length)]
        self.lengths[target] = length

    def saved(self, slot: int, appended: int) -> tuple[int, Any]:
        """What `restore` needs to undo appending up to so many tokens. Mostly the slot's length is enough."""
        length = self.lengths[slot]
        if self.can_rewind or self.buffer.owner is None:
            return length, None
        cells = self._cells()[self._part(slot, length)]
        return length, cells.copy() if self.buffer.on_host else cells.clone()

    def restore(self, slot: int, length: int, cells: Any) -> None:
        if cells is not None:
            self._cells()[self._part(slot, length)] = cells
        self.lengths[slot] = length

    def empty(self, slot: int) -> None:
        """Leaves zeros, because a NaN would reach the slot's next sequence even through a mask."""
        if self.buffer.owner is not None:
            self._cells()[self._part(slot, self.lengths[slot])] = 0
        self.lengths[slot] = 0

    def _cells(self) -> Any:
        """The memory with the pond's axes. On the host the last is of bytes, so that any type will do for NumPy."""
        if self.buffer.on_host:
            return self.buffer.owner.reshape(*self.pond.shape[:-1], -1)
        return self.buffer.torch()


class AppendedCache(State):
    """Keys or values, as [slots, heads, positions, head width]. Each token keeps a position of its own."""

    can_fork = True
    can_rewind = True
    joining_axis = 2

    @property
    def most_tokens(self) -> int | None:
        return self.pond.shape[2]

    @property
    def level(self) -> int:
        _, heads, _, head_width = self.pond.shape
        return sum(self.lengths) * heads * head_width

    def filled_spec(self) -> Spec:
        _, heads, _, head_width = self.pond.shape
        used = [length for length in self.lengths if length]
        return Spec((len(used), heads, max(used), head_width), self.pond.dtype)

    def filled(self, values: Values) -> list[Values]:
        return [values[slot : slot + 1, :, :length] for slot, length in enumerate(self.lengths) if length]

    def span(self, slot: int, start: int, end: int) -> np.ndarray:
        """Some tokens' memory on the host, as [heads, tokens, bytes]."""
        return np.asarray(self._cells()[slot, :, start:end])

    def _part(self, slot: int, length: int) -> tuple[int | slice, ...]:
        return slot, slice(None), slice(length)


class RingCache(AppendedCache):
    """The keys or values behind a sliding window. A token's place is its position modulo the count of places.

    The places to spare beside the window take a run's new tokens, and let a slot be rewound by about as many.
    """

    def __init__(self, pond: Pond, buffer: Buffer) -> None:
        super().__init__(pond, buffer)
        self.places = pond.shape[2]
        self.window = pond.window or self.places
        self.oldest = [0] * pond.shape[0]  # the first position that each slot still holds

    @property
    def most_tokens(self) -> None:
        return None

    @property
    def level(self) -> int:
        _, heads, _, head_width = self.pond.shape
        return sum(self._held_counts()) * heads * head_width

    def filled_spec(self) -> Spec:
        slots, heads, _, head_width = super().filled_spec().shape
        return Spec((slots, heads, max(self._held_counts()), head_width), self.pond.dtype)

    def filled(self, values: Values) -> list[Values]:
        spans = enumerate(zip(self.oldest, self.lengths, strict=True))
        return [values[slot : slot + 1, :, self._places_of(start, end)] for slot, (start, end) in spans if end]

    def can_resume(self, slot: int, length: int) -> bool:
        return super().can_resume(slot, length) and (not length or self._first_seen(length) >= self.oldest[slot])

    def dropped(self, slot: int) -> int:
        return self.oldest[slot]

    def check_use(self, step: Step, slot: int, start: int, end: int) -> None:
        super().check_use(step, slot, start, end)
        name = self.pond.name
        if not self.can_resume(slot, start):
            raise PlanError(f"{step} goes back to position {start} of pond {name}, whose window there is overwritten.")
        if end - self._first_seen(start) > self.places:
            raise PlanError(f"{step} appends {end - start} tokens to pond {name}, past its capacity of {self.places}.")

    def note_appended(self, slot: int, start: int, end: int) -> None:
        self.oldest[slot] = max(self.oldest[slot] if start else 0, end - self.places)

    def fork(self, source: int, target: int, length: int) -> None:
        super().fork(source, target, length)
        self.oldest[target] = min(self.oldest[source], length)

    def saved(self, slot: int, appended: int) -> tuple[int, Any]:
        """It copies only the places that the new tokens may take."""
        length = self.lengths[slot]
        places = self._places_of(length, length + min(appended, self.places))
        cells = None if self.buffer.owner is None else self._cells()[slot][:, places]
        return length, (self.oldest[slot], places, cells)

    def restore(self, slot: int, length: int, cells: Any) -> None:
        self.oldest[slot], places, overwritten = cells
        if overwritten is not None:
            self._cells()[slot][:, places] = overwritten
        self.lengths[slot] = length

    def empty(self, slot: int) -> None:
        if self.oldest[slot]:
            self.lengths[slot] = self.places  # every place has been written, whatever a rewind has left of the length
        super().empty(slot)
        self.oldest[slot] = 0

    def _first_seen(self, position: int) -> int:
        return max(position - self.window + 1, 0)

    def _places_of(self, start: int, end: int) -> np.ndarray:
        return np.arange(start, end) % self.places

    def _held_counts(self) -> list[int]:
        return [length - oldest for length, oldest in zip(self.lengths, self.oldest, strict=True)]


def ring_places(window: int, longest_run: int) -> int:
    """A run's tokens are all appended before its first one attends."""
    places = window - 1 + longest_run
    return places + -places % RING_GRAIN


class RecurrentState(State):
    """A summary of fixed size, which each token overwrites. What it was before a token cannot be had again."""

    can_fork = True
    can_rewind = False
    joining_axis = 0

    @property
    def most_tokens(self) -> None:
        return None

    @property
    def level(self) -> int:
        return self.filled_spec().level

    def filled_spec(self) -> Spec:
        return Spec((len(self._used_slots()), *self.pond.shape[1:]), self.pond.dtype)

    def filled(self, values: Values) -> list[Values]:
        return [values[slot : slot + 1] for slot in self._used_slots()]

    def _used_slots(self) -> list[int]:
        return [slot for slot, length in enumerate(self.lengths) if length]

    def _part(self, slot: int, length: int) -> tuple[int | slice, ...]:
        return (slot,)


STATE_KINDS: dict[str | None, type[State]] = {"appended": AppendedCache, "ring": RingCache, "recurrent": RecurrentState}
