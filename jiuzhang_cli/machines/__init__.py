"""The primitives. Importing this package registers them.

Activations are float32 with channels last, pictures included. Weights may be 16-bit, and are widened as they are used.
"""

from jiuzhang_cli.machines import attention, elementwise, experts, logistics, norms, positions, products, samplers

__all__ = ["attention", "elementwise", "experts", "logistics", "norms", "positions", "products", "samplers"]
