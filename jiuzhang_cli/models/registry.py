"""Which architecture a text model's config asks for."""

from collections.abc import Callable
from typing import Protocol

from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.models import families
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.decoder import Decoder


class TextArchitecture(Protocol):
    @property
    def vocabulary(self) -> int: ...

    @property
    def context(self) -> int: ...

    @property
    def unread(self) -> tuple[str, ...]: ...

    def plan(self, tokens: int, positions: int, rows: int = 1, slots: int = 1) -> Plan:
        """Inputs `ids`, `positions` and `rows`; output `logits`."""


TEXT_ARCHITECTURES: dict[str, Callable[[Config], TextArchitecture]] = {
    "llama": Decoder.read,
    "mistral": families.mistral,
    "qwen2": families.qwen2,
    "qwen3": families.qwen3,
    "hunyuan": families.hunyuan,
    "hunyuan_v1_dense": families.hunyuan,
    "hunyuan_v1_moe": families.hunyuan,
}


def text_architecture(config: Config) -> TextArchitecture:
    kind = config.get("model_type", str)
    if kind not in TEXT_ARCHITECTURES:
        raise config.fault(f"the architecture {kind!r} is not supported. Supported: {', '.join(TEXT_ARCHITECTURES)}")
    return TEXT_ARCHITECTURES[kind](config)
