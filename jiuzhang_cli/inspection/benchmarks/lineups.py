"""Who takes part in each kind of benchmark."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.inspection.benchmarks.results import OURS
from jiuzhang_cli.inspection.benchmarks.workload import BATCH_ROWS, GGUF_TYPES, Workload


class Entry(NamedTuple):
    label: str
    contender: str  # a module under `contenders`, and any variant after a colon
    has_command: bool = False  # whether a whole run of it can be timed from outside


class Peer(NamedTuple):
    kinds: tuple[str, ...]
    packages: dict[str, str]  # module: what pip calls it


PEERS = {
    "transformers": Peer(("text",), {"transformers": "transformers"}),
    "llama.cpp": Peer(("text", "quality"), {"llama_cpp": "llama-cpp-python", "gguf": "gguf"}),
    "diffusers": Peer(("image",), {"diffusers": "diffusers", "transformers": "transformers"}),
}


def check_peers(names: Sequence[str], workload: Workload) -> None:
    for name in names:
        if name not in PEERS or workload.kind not in PEERS[name].kinds:
            known = ", ".join(known for known, peer in PEERS.items() if workload.kind in peer.kinds) or "none"
            raise UsageError(f"--against {name} is not a peer for {workload.kind}. Its peers: {known}.")
        if not all(map(find_spec, PEERS[name].packages)):
            raise UsageError(f"{name} is not installed. Run: pip install {' '.join(PEERS[name].packages.values())}")
        if (workload.random_weights and name != "llama.cpp") or workload.variant or Path(workload.model).is_file():
            raise UsageError(f"--against {name} needs a model folder's default weights, so that both read the same.")


def check_device(names: Sequence[str], workload: Workload) -> None:
    if "llama.cpp" in names and workload.device != "cpu":
        raise UsageError("--against llama.cpp compares the two on the CPU. Add --device cpu.")


def others(workload: Workload, peers: Sequence[str]) -> list[Entry]:
    """Everyone but our main contender, in the order of a round."""
    entries = []
    if workload.kind == "text" and not workload.context:
        entries += [Entry(OURS, "jz_text:start"), Entry(f"{OURS}, {BATCH_ROWS} prompts together", "jz_text:batch")]
    if workload.images:
        entries.append(Entry(f"{OURS} --no-prefix-cache", "jz_image:uncached"))
    if workload.kind == "attention":
        entries.append(Entry("dense mask", "jz_attention:dense"))
    if "llama.cpp" in peers:
        label = f"llama.cpp {GGUF_TYPES[workload.quant]}"
        entries.append(Entry(label, "llamacpp_text"))
        entries += [Entry(f"{label}, flash attention", "llamacpp_text:flash")] if workload.kind == "text" else []
    whole = {"transformers": "transformers_text", "diffusers": "diffusers_image"}
    return entries + [Entry(name, whole[name], has_command=True) for name in whole if name in peers]
