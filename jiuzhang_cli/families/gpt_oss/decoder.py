"""How gpt-oss varies the shared decoder, and how its folders store the experts.

A folder has each expert's gate and up rows in turn, and its matrices either in MXFP4 or as [inputs, outputs]. As they
are read, they are laid out as the plan takes them. MXFP4 stays packed, in the blocks that GGUF has for it.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from weakref import WeakValueDictionary

import numpy as np

from jiuzhang_cli.checkpoints.formats.stored import StoredTensor, Tensors
from jiuzhang_cli.engine.buffers import WHOLE, Buffer, Piece
from jiuzhang_cli.engine.plan import FLOATS, Spec
from jiuzhang_cli.machines.packing import stored_spec
from jiuzhang_cli.models.config import SLIDING, Config, periodic_kinds, stored_dtype
from jiuzhang_cli.models.decoder import Decoder
from jiuzhang_cli.models.experts import STACKED, STACKED_AND_FUSED, expert_storage, read_experts
from jiuzhang_cli.models.rotary import rope_section

# Those of transformers' config class.
DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "sliding_window": 128,
    "attention_bias": True,
    "num_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    "swiglu_alpha": 1.702,
}
USUAL_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}

GATE_UP = ".experts.gate_up_proj"
DOWN = ".experts.down_proj"
BLOCK_VALUES = 32
BLOCK_BYTES = 16
# So many rows of an expert stay in the processor's cache while they are repacked.
REPACKED_ROWS = 128
LOW_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)


class GptOss(Decoder):
    def for_tensors(self, names: Collection[str]) -> Decoder:
        """Follow the stored names. A GGUF file has the gates apart from the ups, and needs no arranging."""
        decoder = super().for_tensors([name.removesuffix("_blocks") for name in names])
        is_from_gguf = expert_storage(names) == STACKED
        return replace(decoder, storage=decoder.storage._replace(arrange=None)) if is_from_gguf else decoder


def read(config: Config) -> Decoder:
    config = config.with_aliases(num_local_experts="num_experts").over(**DEFAULTS)
    if not rope_section(config).values:
        config = config.with_values(rope_parameters=USUAL_ROPE)
    is_packed = config.section("quantization_config").values.get("quant_method") == "mxfp4"
    decoder = GptOss.read(config.with_values(quantization_config=None) if is_packed else config)
    if is_packed and (decoder.width % BLOCK_VALUES or decoder.inner % BLOCK_VALUES):
        raise config.fault(f"hidden_size and intermediate_size must be multiples of {BLOCK_VALUES} for MXFP4")

    experts = read_experts(config.with_values(moe_intermediate_size=decoder.inner))._replace(
        activation="clamped",
        limit=config.positive("swiglu_limit"),
        gain=config.positive("swiglu_alpha"),
        biased=True,
        router="router",
        storage=STACKED_AND_FUSED,
    )
    kinds = periodic_kinds(config, decoder.layers, period=2, cheaper=SLIDING)
    packed = {f"*{GATE_UP}": "MXFP4", f"*{DOWN}": "MXFP4"} if is_packed else {}
    return replace(
        decoder,
        windows=tuple(config.size("sliding_window") if kind == SLIDING else None for kind in kinds),
        has_sinks=True,
        experts=(experts,) * decoder.layers,
        dtype=stored_dtype(config, "bfloat16"),
        storage=decoder.storage._replace(packed=packed, arrange=arranged),
    )


def arranged(stored: Tensors) -> Tensors:
    """Lay out a folder's experts for the plan. Anything of the wrong form is left for the check against the plan."""
    tensors = dict(stored)
    for name, tensor in stored.items():
        stem = name.removesuffix("_blocks").removesuffix("_bias")
        if not stem.endswith((GATE_UP, DOWN)):
            continue
        halves = 2 if stem.endswith(GATE_UP) else 1
        scales = stored.get(f"{stem}_scales")
        if name == stem and _is_plain(tensor.spec, 3, halves):
            tensors[name] = _plain_stack(tensor.each_transposed(), halves)
        elif name.endswith("_bias") and _is_plain(tensor.spec, 2, halves):
            tensors[name] = _plain_stack(tensor, halves)
        elif stem not in tensors and scales and _are_mxfp4(tensor.spec, scales.spec, halves):
            del tensors[name], tensors[f"{stem}_scales"]
            tensors[stem] = _packed_stack(tensor, scales, halves)
    return tensors


def _is_plain(stack: Spec, axes: int, halves: int) -> bool:
    return stack.dtype in FLOATS and len(stack.shape) == axes and stack.shape[-1] % halves == 0


def _are_mxfp4(blocks: Spec, scales: Spec, halves: int) -> bool:
    are_bytes = blocks.dtype == scales.dtype == "uint8"
    are_matched = len(scales.shape) == 3 and blocks.shape == (*scales.shape, BLOCK_BYTES)
    return are_bytes and are_matched and scales.shape[1] % halves == 0


def _plain_stack(stack: StoredTensor, halves: int) -> StoredTensor:
    """Join the experts' rows into a tall matrix, or their biases into one vector."""
    experts, rows, *columns = stack.spec.shape

    def unshuffled(some: Buffer) -> np.ndarray:
        return np.ascontiguousarray(some.owner.reshape(some.shape[0], rows // halves, halves, -1).swapaxes(1, 2))

    return _made_by_expert(Spec((experts * rows, *columns), stack.spec.dtype), unshuffled, stack)


def _packed_stack(blocks: StoredTensor, scales: StoredTensor, halves: int) -> StoredTensor:
    experts, rows, row_blocks = scales.spec.shape
    spec = stored_spec(experts * rows, row_blocks * BLOCK_VALUES, "MXFP4")
    return _made_by_expert(spec, partial(_repacked, halves), blocks, scales)


def _repacked(halves: int, blocks: Buffer, scales: Buffer) -> np.ndarray:
    """Make GGUF's blocks, each a scale and then its values."""
    experts, rows, row_blocks = scales.shape
    shape = (experts, rows // halves, halves, row_blocks)
    packed = np.empty((experts, halves, rows // halves, row_blocks), [("scale", "u1"), ("values", f"V{BLOCK_BYTES}")])
    packed["scale"] = scales.owner.reshape(shape).swapaxes(1, 2)
    for target, words in zip(packed["values"], blocks.owner.view("<u8").reshape(*shape, 2), strict=True):
        for start in range(0, len(words), REPACKED_ROWS):
            some = slice(start, start + REPACKED_ROWS)
            target[:, some] = _halves_in_nibbles(words[some]).view(target.dtype).swapaxes(0, 1)
    return packed


def _halves_in_nibbles(words: np.ndarray) -> np.ndarray:
    """Put values j and j + 16 of a block in its byte j. Each of its two words had 16 neighbouring values."""
    first, second = (np.ascontiguousarray(words[..., half]) for half in range(2))
    swapped = ((first >> 4) ^ second) & LOW_NIBBLES
    even_bytes = (first ^ (swapped << 4)).view(np.uint8)
    odd_bytes = (second ^ swapped).view(np.uint8)
    pairs: np.ndarray = (odd_bytes.astype("<u2") << 8) | even_bytes
    return pairs


def _made_by_expert(spec: Spec, make: Callable[..., np.ndarray], *sources: StoredTensor) -> StoredTensor:
    """Describe a stack that is made from others, whole or an expert at a time. One that was read ahead is reused."""
    in_use = WeakValueDictionary[Piece, np.ndarray]()

    def load(piece: Piece = WHOLE) -> Buffer:
        made = in_use.get(piece)
        if made is None:
            made = in_use[piece] = make(*(source.piece(piece).buffer() for source in sources)).ravel().view(np.uint8)
        return Buffer(piece.spec(spec), made)

    stored_bytes = sum(source.spec.nbytes + source.cast_from_bytes for source in sources)
    return StoredTensor(spec, load, cast_from_bytes=stored_bytes, load_piece=load)
