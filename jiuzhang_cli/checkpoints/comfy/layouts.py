"""How a single file, and the LoRAs that were trained on one, name and join a transformer's layers."""

import re
from collections.abc import Mapping
from typing import NamedTuple

# ComfyUI saves a transformer with this before its names, and loads one with or without it.
PREFIX = "model.diffusion_model."


class Destination(NamedTuple):
    """Where a stored layer's rows go in the diffusers layout."""

    layers: tuple[str, ...]  # each takes an equal share, in order
    swaps_halves: bool = False


class TransformerLayout(NamedTuple):
    # By a pattern for the stored name, in which a dot also matches kohya's underscore. `{}` takes the block's number.
    destinations: Mapping[str, Destination]
    # Learned tokens, which belong to no layer. Each is a matrix of one row, which a GGUF file may store as a vector.
    tokens: tuple[str, ...] = ()

    def destination(self, layer: str) -> Destination:
        """Find where a stored layer goes. One that the table lacks keeps its name."""
        for pattern, destination in self.destinations.items():
            if match := re.fullmatch(pattern, layer):
                return destination._replace(layers=tuple(name.format(*match.groups()) for name in destination.layers))
        return Destination((layer,))


def destinations(stored: str, planned: str, names: Mapping[str, str]) -> dict[str, Destination]:
    """Pair the names under a `stored` prefix with those under a `planned` one. Joined layers have spaces between."""
    return {stored + old: Destination(tuple(planned + name for name in new.split())) for old, new in names.items()}
