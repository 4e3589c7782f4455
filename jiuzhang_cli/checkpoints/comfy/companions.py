"""The text encoders and VAEs that go with a transformer's file, turned into the diffusers layout."""

from collections.abc import Sequence

from jiuzhang_cli.checkpoints.formats.spellings import Rule, current_vae_name, respelled, vae_tensors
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
# The publisher keeps these two inside the encoder and the decoder.
KLEIN_VAE_RULES: list[Rule] = [(r"^(?:encoder|decoder)\.(?=(?:post_)?quant_conv\.)", "")]
# Qwen-Image's VAE has the layout of Wan's, the video model's that it descends from.
WAN_VAE_RULES: list[Rule] = [
    (r"^conv1\.", "quant_conv."),
    (r"^conv2\.", "post_quant_conv."),
    (r"coder\.conv1\.", "coder.conv_in."),
    (r"\.head\.0\.", ".norm_out."),
    (r"\.head\.2\.", ".conv_out."),
    (r"\.middle\.0\.", ".mid_block.resnets.0."),
    (r"\.middle\.1\.", ".mid_block.attentions.0."),
    (r"\.middle\.2\.", ".mid_block.resnets.1."),
    (r"\.(up|down)samples\.(\d+)\.\1samples\.\d+\.(?=resample\.|time_conv\.)", r".\1_blocks.\2.\1sampler."),
    (r"\.(up|down)samples\.(\d+)\.\1samples\.", r".\1_blocks.\2.resnets."),
    (r"\.residual\.0\.", ".norm1."),
    (r"\.residual\.2\.", ".conv1."),
    (r"\.residual\.3\.", ".norm2."),
    (r"\.residual\.6\.", ".conv2."),
    (r"\.shortcut\.", ".conv_shortcut."),
]


def qwen3_tensors(stored: Tensors) -> Tensors:
    """Under transformers' names or llama.cpp's. Its converter changes none of Qwen3's values."""
    tensors: Tensors = {}
    for name, tensor in stored.items():
        tensors |= QWEN3_IN_GGUF.original_tensors(name, tensor, Config({}, name))
    return _respelled(tensors, QWEN3_RULES)


def qwen3_vl_tensors(stored: Tensors) -> Tensors:
    return _respelled(qwen3_tensors(stored), QWEN3_VL_RULES)


def klein_vae_tensors(stored: Tensors) -> Tensors:
    return _respelled({current_vae_name(name): tensor for name, tensor in vae_tensors(stored).items()}, KLEIN_VAE_RULES)


def qwen_image_vae_tensors(stored: Tensors) -> Tensors:
    """A convolution may be stored with an axis for time, one frame long."""
    tensors = _respelled(stored, WAN_VAE_RULES)
    for name, tensor in tensors.items():
        shape = tensor.spec.shape
        if len(shape) == 5 and shape[2] == 1:
            tensors[name] = tensor.in_working_type().reshaped((*shape[:2], *shape[3:]))
    return tensors


def _respelled(tensors: Tensors, rules: Sequence[Rule]) -> Tensors:
    return {respelled(name, rules): tensor for name, tensor in tensors.items()}
