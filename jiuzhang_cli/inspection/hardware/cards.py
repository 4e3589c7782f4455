"""The GPUs that a dry run can plan for. docs/gpu.md gives each figure's source."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from jiuzhang_cli.declared import Declared, option, options_of, suggestion
from jiuzhang_cli.engine.device import GPU_RESERVE_BYTES, Device
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.files import is_stream
from jiuzhang_cli.text_input import read_json

HERE = "here"
# The share of a Mac's memory that its GPU is taken to get.
MAC_SHARE = 2 / 3
# In GB/s, one way, over sixteen lanes.
PCIE_3 = 16
PCIE_4 = 32
PCIE_5 = 64


@dataclass(frozen=True, kw_only=True)
class Card(Declared):
    """Peak figures, as a data sheet gives them. A JSON file has the same fields."""

    memory_gib: float = option("Of a Mac, the whole machine's.", least=0.001, most=1e6)
    gb_per_second: float = option("The memory's bandwidth.", least=0.001, most=1e6)
    tflops_16: float = option("Dense 16-bit products, summed in float32.", least=0.001, most=1e6)
    tflops_32: float = option("Float32 products, without TF32.", least=0.001, most=1e6)
    link_gb_per_second: float = option("From the host, one way.", default=PCIE_4, least=0.001, most=1e6)
    kind: Literal["cuda", "mps"] = option("A card, or a Mac.", default="cuda")
    bfloat16: bool = option("Whether it has that type.", default=True)

    def check(self) -> None:
        if missing := [name for name in options_of(Card) if getattr(self, name) is None]:
            raise UsageError(f"It lacks {', '.join(missing)}.")


def _nvidia(memory: float, bandwidth: float, half: float, single: float, link: float, bfloat16: bool = True) -> Card:
    return Card(
        memory_gib=memory,
        gb_per_second=bandwidth,
        tflops_16=half,
        tflops_32=single,
        link_gb_per_second=link,
        bfloat16=bfloat16,
    )


def _mac(memory: float, bandwidth: float, tflops: float) -> Card:
    return Card(kind="mps", memory_gib=memory, gb_per_second=bandwidth, tflops_16=tflops, tflops_32=tflops)


CARDS = {
    "rtx-3060": _nvidia(12, 360, 25.5, 12.7, PCIE_4),
    "rtx-3090": _nvidia(24, 936, 71.2, 35.6, PCIE_4),
    "rtx-4090": _nvidia(24, 1008, 165.2, 82.6, PCIE_4),
    "rtx-5090": _nvidia(32, 1792, 209.6, 104.8, PCIE_5),
    "t4": _nvidia(16, 300, 65, 8.1, PCIE_3, bfloat16=False),
    "l4": _nvidia(24, 300, 121, 30.3, PCIE_4),
    "l40s": _nvidia(48, 864, 362, 91.6, PCIE_4),
    "a100": _nvidia(80, 1935, 312, 19.5, PCIE_4),
    "h100": _nvidia(80, 3350, 989, 67, PCIE_5),
    "h200": _nvidia(141, 4800, 989, 67, PCIE_5),
    "m1": _mac(16, 68, 2.6),
    "m1-max": _mac(64, 400, 10.4),
    "m4": _mac(16, 120, 3.0),
    "m4-pro": _mac(24, 273, 6.0),
    "m4-max": _mac(36, 410, 13.7),
}


def _plain(name: str) -> str:
    """Normalise a card's name, so that `RTX 4090`, `rtx4090` and `4090` are one."""
    return re.sub(r"[\s_-]", "", name.lower()).removeprefix("rtx")


def card_name(text: str) -> str | None:
    """Find the listed name that the text spells, which may be `here`. None means that it must be a file."""
    return next((name for name in (HERE, *CARDS) if _plain(name) == _plain(text)), None)


def read_card(path: Path) -> Card:
    if not path.is_file() and not is_stream(path) and path.suffix.lower() != ".json":
        near = suggestion(str(path).lower(), list(CARDS))
        raise UsageError(f"`hardware` takes a JSON file, {HERE} or one of {', '.join(CARDS)}, not {str(path)!r}.{near}")
    fields = read_json(path)
    if not isinstance(fields, dict):
        raise UsageError(f"{path} should hold a JSON object, with {', '.join(options_of(Card))}.")
    try:
        return Card.from_keywords(fields)
    except UsageError as error:
        raise UsageError(f"{path} does not describe a card. {error}") from error


class PlannedGpu(Device):
    """What the planner asks of a GPU, answered from its card. Nothing can run on it."""

    is_host = False
    reserve_bytes = GPU_RESERVE_BYTES
    limits_dry_runs = True

    def __init__(self, name: str, card: Card) -> None:
        super().__init__()
        self.card = card
        self.name = card.kind
        self.description = name
        self.is_mac = card.kind == "mps"
        self.fuses_attention = not self.is_mac
        self.shares_arena = not self.is_mac

    def supports(self, dtype: str) -> bool:
        return dtype != "bfloat16" or self.card.bfloat16

    def used_bytes(self) -> int:
        return 0

    def free_bytes(self) -> int:
        return int(self.card.memory_gib * 2**30 * (MAC_SHARE if self.is_mac else 1))
