"""The `layer_types` of a model in which some layers see every token, and the others are of a cheaper kind."""

from jiuzhang_cli.models.config import Config

FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"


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
