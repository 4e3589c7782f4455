"""Qwen3 and Qwen3-VL as a picture model's text encoder, in a file of their own."""

from jiuzhang_cli.checkpoints.formats.spellings import Rule, respelled_tensors
from jiuzhang_cli.checkpoints.formats.stored import Tensors
from jiuzhang_cli.checkpoints.gguf.conversion import QK_NORM_NAMES, Conversion
from jiuzhang_cli.models.config import Config

QWEN3_IN_GGUF = Conversion(fixed={}, keys={}, names=QK_NORM_NAMES)
QWEN3_RULES: list[Rule] = [
    (r"^model\.lm_head\.", "lm_head."),
    (r"^(?=embed_tokens\.|layers\.|norm\.)", "model."),
]
QWEN3_VL_RULES: list[Rule] = [
    (r"^model\.(?=embed_tokens\.|layers\.|norm\.)", "model.language_model."),
    (r"^(?=visual\.|language_model\.)", "model."),
]


def qwen3_tensors(stored: Tensors) -> Tensors:
    """Respell transformers' or llama.cpp's names as a folder has them. The converter changes none of the values."""
    tensors: Tensors = {}
    for name, tensor in stored.items():
        tensors |= QWEN3_IN_GGUF.original_tensors(name, tensor, Config({}, name))
    return respelled_tensors(tensors, QWEN3_RULES)


def qwen3_vl_tensors(stored: Tensors) -> Tensors:
    return respelled_tensors(qwen3_tensors(stored), QWEN3_VL_RULES)
