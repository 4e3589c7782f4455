"""Who takes part in each kind of benchmark."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from jiuzhang_cli.checkpoints.gguf.source import GgufSource
from jiuzhang_cli.checkpoints.sources.locate import locate
from jiuzhang_cli.checkpoints.sources.single_file import SingleFile
from jiuzhang_cli.errors import UsageError, ignore_note
from jiuzhang_cli.inspection.benchmarks.results import OURS
from jiuzhang_cli.inspection.benchmarks.workload import BATCH_SIZE, Workload

TOGETHER = f", {BATCH_SIZE} prompts together"
UNDRAFTED = f"{OURS} --no-lookahead"
UNCACHED = f"{OURS} --no-prefix-cache"
# The type of llama.cpp's that stands beside each of our `quant` settings.
GGUF_TYPES = {"none": "F16", "q8": "Q8_0", "q4": "Q4_0"}


class Entry(NamedTuple):
    label: str
    contender: str  # a module under `contenders`, a colon, and a class in it
    has_command: bool = False  # whether a whole run of it can be timed from outside


class Peer(NamedTuple):
    kinds: tuple[str, ...]
    packages: dict[str, str]  # what pip calls each module


PEERS = {
    "transformers": Peer(("text",), {"transformers": "transformers"}),
    "llama.cpp": Peer(("text", "quality"), {"llama_cpp": "llama-cpp-python", "gguf": "gguf"}),
    "diffusers": Peer(("image",), {"diffusers": "diffusers", "transformers": "transformers"}),
    "openvino": Peer(("image",), {"openvino": "openvino", "diffusers": "diffusers", "transformers": "transformers"}),
    "onnxruntime": Peer(("embed",), {"onnxruntime": "onnxruntime"}),
    "sentence-transformers": Peer(("embed",), {"sentence_transformers": "sentence-transformers"}),
}
OUR_ENTRIES = {
    "text": Entry(OURS, "jz_text:SinglePrompt"),
    "image": Entry(OURS, "jz_image:Picture"),
    "embed": Entry(OURS, "jz_embed:Embedder"),
    "attention": Entry(OURS, "jz_attention:BySegments"),
    "quality": Entry(OURS, "jz_quality:Quality"),
}


def check_peers(names: Sequence[str], workload: Workload) -> None:
    known = [name for name, peer in PEERS.items() if workload.kind in peer.kinds]
    for name in names:
        if name not in known:
            raise UsageError(
                f"`against` {name} is not a peer for {workload.kind}. Its peers: {', '.join(known) or 'none'}."
            )
        packages = PEERS[name].packages
        if not all(map(find_spec, packages)):
            raise UsageError(f"{name} is not installed. Run: pip install {' '.join(packages.values())}")
        _check_same_weights(name, workload)


def _check_same_weights(peer: str, workload: Workload) -> None:
    options = workload.options
    if options.lora:
        raise UsageError("`against` cannot give `lora` to a peer. Drop one.")
    source = locate(workload.model, options.revision, options.variant, ignore_note, options.config)
    if isinstance(source, GgufSource):
        if peer != "llama.cpp" or options.quant != "none":
            raise UsageError(
                "`against` takes only llama.cpp for a GGUF file, and no `quant`, so that both read the same."
            )
        return
    # llama.cpp is given a conversion of our weights, so those may be random.
    lacks_weights = options.random_weights and peer != "llama.cpp"
    is_one_file = source.named_weight_files() or isinstance(source, SingleFile)
    if lacks_weights or options.variant or is_one_file:
        raise UsageError(f"`against={peer}` needs a model folder's default weights, so that both read the same.")


def check_settled(names: Sequence[str], workload: Workload) -> None:
    """Refuse a peer that cannot match the workload, once its device, arithmetic and folder have been settled."""
    for name in ("llama.cpp", "openvino", "onnxruntime"):
        if name in names and workload.options.device != "cpu":
            raise UsageError(f"`against={name}` compares the two on the CPU. Add `device=cpu`.")
    if names and workload.kind == "image" and not workload.folder:
        raise UsageError(f"`against` has no peer that runs {workload.model}. Leave it out.")
    if "openvino" in names and workload.arithmetic != "float32":
        raise UsageError("`against=openvino` compares the two in float32. Leave `dtype` out.")
    if "openvino" in names and not Path(workload.folder, "unet").exists():
        raise UsageError(f"`against=openvino` takes only a model with a UNet, and {workload.model} has none.")


def other_entries(workload: Workload, peers: Sequence[str]) -> list[Entry]:
    """List everyone but our main contender, in the order of a round."""
    entries = []
    if workload.kind == "text" and not workload.context:
        entries.append(Entry(OURS, "jz_text:ColdStart"))
        entries.append(Entry(OURS + TOGETHER, "jz_text:ManyPrompts"))
    if workload.has_draft:
        entries.append(Entry(OURS, "jz_text:DraftedAnswers"))
        entries.append(Entry(UNDRAFTED, "jz_text:UndraftedAnswers"))
    if workload.images:
        entries.append(Entry(UNCACHED, "jz_image:UncachedPicture"))
    if workload.kind == "attention":
        entries.append(Entry("dense mask", "jz_attention:WithDenseMask"))
    if "llama.cpp" in peers:
        label = "llama.cpp" if workload.gguf_file else f"llama.cpp {GGUF_TYPES[workload.options.quant]}"
        entries.append(Entry(label, "llamacpp_text:LlamaCpp"))
        if workload.kind == "text":
            entries.append(Entry(f"{label}, flash attention", "llamacpp_text:FlashLlamaCpp"))
        if workload.kind == "text" and not workload.context:
            entries.append(Entry(label + TOGETHER, "llamacpp_text:LlamaCppBatch"))
    if "transformers" in peers:
        entries.append(Entry("transformers", "transformers_text:Transformers", has_command=True))
    if "diffusers" in peers:
        entries.append(Entry("diffusers", "diffusers_image:Diffusers", has_command=True))
    if "openvino" in peers:
        entries.append(Entry("openvino", "openvino_image:OpenVino"))
    if "onnxruntime" in peers:
        entries.append(Entry("onnxruntime", "onnxruntime_embed:OnnxRuntime"))
        if workload.options.quant != "none":
            entries.append(Entry("onnxruntime int8", "onnxruntime_embed:QuantisedOnnxRuntime"))
    if "sentence-transformers" in peers:
        entries.append(Entry("sentence-transformers", "sentence_transformers_embed:SentenceTransformers", True))
    return entries


def compared_with(label: str) -> str:
    """Name the entry of ours that this one's ratio is taken to."""
    is_peers_batch = label.endswith(TOGETHER) and not label.startswith(OURS)
    return OURS + TOGETHER if is_peers_batch else OURS
