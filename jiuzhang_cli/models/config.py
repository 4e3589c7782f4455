"""Typed reading of a publisher's JSON, in which every fault names its file and key."""

import math
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from jiuzhang_cli.errors import ModelError

T = TypeVar("T")

LARGEST_SIZE = 1 << 24
MOST_LAYERS = 1024
WIDEST_HEAD = 4096
# Plans compute in float32, which holds these with room for a few products.
SMALLEST_NUMBER = 1e-30
LARGEST_NUMBER = 1e30
# The `layer_types` of a model in which some layers see every token, and the others are of a cheaper kind.
FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"


@dataclass(frozen=True)
class Config:
    """One JSON object. A null counts as absent, and an absent key with no default is an error."""

    values: Mapping[str, Any]
    origin: str  # the file, as messages name it

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self.values[key] if key in self else default
        if value is None:
            raise self.fault(f"{key} is missing")
        return self._checked(key, kind, value)

    def items(self, key: str, kind: type[T], default: tuple[T, ...] | None = None) -> tuple[T, ...]:
        """Read a list, or a lone value as a list of one."""
        if key in self and not isinstance(self.values[key], list):
            return (self.get(key, kind),)
        values = self.get(key, list, None if default is None else list(default))
        return tuple(self._checked(key, kind, value) for value in values)

    def size(self, key: str, default: int | None = None, most: int = LARGEST_SIZE) -> int:
        """Read a whole number from 1 to `most`."""
        value = self.get(key, int, default)
        if not 1 <= value <= most:
            raise self.fault(f"{key} is {value}, outside 1 to {most}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, float, default)
        if value <= 0:
            raise self.fault(f"{key} is {value}, and must be above 0")
        if not SMALLEST_NUMBER <= value <= LARGEST_NUMBER:
            raise self.fault(f"{key} is {value:g}, outside {SMALLEST_NUMBER:g} to {LARGEST_NUMBER:g}")
        return value

    def section(self, key: str) -> "Config":
        """Return the object under `key`, or an empty one."""
        return Config(self.get(key, dict, {}), self.origin)

    def part(self, key: str) -> "Config":
        """Return a sub-model's section. Its weights have the whole model's type unless it names its own."""
        section = self.section(key)
        return section.with_values(dtype=stored_dtype(section, default=stored_dtype(self)))

    def with_values(self, /, **values: Any) -> "Config":
        """Return a copy in which these keys are set, whatever the file says."""
        return Config({**self.values, **values}, self.origin)

    def over(self, /, **defaults: Any) -> "Config":
        """Lay this config over `defaults`. As in transformers, a key that is there and null takes no default."""
        return Config({**defaults, **self.values}, self.origin)

    def with_aliases(self, **keys: str) -> "Config":
        """Accept other spellings of keys, given as `spelling=key`. A spelling that is set wins over its key."""
        aliased = {key: self.values[alias] for alias, key in keys.items() if alias in self}
        return self.with_values(**aliased)

    def insist(self, **supported: Any) -> None:
        """Refuse any of these keys that is set to another value, rather than give a wrong answer."""
        for key, value in supported.items():
            if key in self and self.values[key] != value:
                raise self.unsupported(key)

    def refuse_unknown(
        self, honoured: Collection[str], harmless: Collection[str] = (), neutral: Mapping[str, Any] | None = None
    ) -> None:
        """Refuse every key that is set and is not known to be safe, so that none is ignored unnoticed.

        The caller applies the `honoured` keys. The `harmless` keys never change the answer, and nor do notes such as
        `_name_or_path`, which start with an underscore. A `neutral` key changes nothing at the value given for it.
        """
        neutral = neutral or {}
        for key, value in self.values.items():
            if value is None or key in honoured or key in harmless or key.startswith("_"):
                continue
            if key not in neutral or value != neutral[key]:
                raise self.unsupported(key)

    def fault(self, problem: str) -> ModelError:
        return ModelError(f"{self.origin}: {problem}.")

    def unsupported(self, key: str) -> ModelError:
        brief = reprlib.Repr()
        brief.maxstring = 80
        return self.fault(f"{key} = {brief.repr(self.values[key])} is not supported")

    def _checked(self, key: str, kind: type[T], value: Any) -> T:
        if kind is float and type(value) is int and abs(value) < 1e308:
            value = float(value)
        is_finite = not isinstance(value, float) or math.isfinite(value)
        if type(value) is not kind or not is_finite:
            raise self.fault(f"{key} should hold {kind.__name__}, not {str(value)[:40]!r}")
        return value


def stored_dtype(config: Config, default: str = "float32") -> str:
    """Read the type that the config claims for its weights, for sizing. The files themselves have the last word."""
    claimed = config.get("dtype", str, config.get("torch_dtype", str, default))
    return claimed if claimed in ("bfloat16", "float16", "float32") else default


def layer_kinds(config: Config, usual: tuple[str, ...], cheaper: str) -> tuple[str, ...]:
    """Read each layer's kind. The `usual` kinds apply if the config does not list them."""
    kinds = config.items("layer_types", str, usual)
    if len(kinds) != len(usual) or not set(kinds) <= {FULL, cheaper}:
        raise config.fault(f"layer_types must name {FULL} or {cheaper} for each layer")
    return kinds


def periodic_kinds(config: Config, layers: int, period: int, cheaper: str) -> tuple[str, ...]:
    """Read each layer's kind. By default, only the last layer of each `period` sees every token."""
    usual = tuple(cheaper if (layer + 1) % period else FULL for layer in range(layers))
    return layer_kinds(config, usual, cheaper)


def sliding_windows(config: Config, layers: int, first_sliding_layer: int) -> tuple[int | None, ...]:
    """Return each layer's window, or None for a layer that sees every token."""
    window = config.size("sliding_window") if "sliding_window" in config else None
    usual = tuple(SLIDING if layer >= first_sliding_layer else FULL for layer in range(layers))
    return tuple(window if kind == SLIDING else None for kind in layer_kinds(config, usual, SLIDING))
