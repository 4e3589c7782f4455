"""The primitives. Importing this package registers them, and does not import Torch: each compute does that itself.

Activations have channels last, pictures included. They are float32 unless a backend narrows them. Weights may be
16-bit, and take the type of the activations as they are used.
"""

from jiuzhang_cli.machines import (
    attention,
    caches,
    convolutions,
    elementwise,
    experts,
    fused,
    lookups,
    moves,
    norms,
    positions,
    products,
    recurrence,
    resizing,
    samplers,
)

__all__ = [
    "attention",
    "caches",
    "convolutions",
    "elementwise",
    "experts",
    "fused",
    "lookups",
    "moves",
    "norms",
    "positions",
    "products",
    "recurrence",
    "resizing",
    "samplers",
]
