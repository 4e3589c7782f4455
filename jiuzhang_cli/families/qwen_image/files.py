"""How ComfyUI's single files lay out Qwen-Image's transformer and VAE."""

from jiuzhang_cli.checkpoints.comfy.layouts import TransformerLayout, destinations
from jiuzhang_cli.checkpoints.comfy.source import TransformerFiles
from jiuzhang_cli.checkpoints.formats.spellings import Rule, respelled_tensors
from jiuzhang_cli.checkpoints.formats.stored import Tensors
from jiuzhang_cli.families.qwen.encoder_files import qwen3_vl_tensors

LAYOUT = TransformerLayout(
    destinations(r"transformer_blocks.(\d+).img_mlp.", "transformer_blocks.{}.img_mlp.", {"gate_up": "gate_layer proj"})
)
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


def qwen_image_vae_tensors(stored: Tensors) -> Tensors:
    """Name the VAE's tensors as diffusers does, and drop any convolution's axis for time, which is one frame long."""
    tensors = respelled_tensors(stored, WAN_VAE_RULES)
    for name, tensor in tensors.items():
        shape = tensor.spec.shape
        if len(shape) == 5 and shape[2] == 1:
            tensors[name] = tensor.in_working_type().reshaped((*shape[:2], *shape[3:]))
    return tensors


def published_model(name: str, tensors: Tensors) -> str:
    return "qwen-image"


FILES = TransformerFiles("QwenImage21Pipeline", published_model, LAYOUT, qwen3_vl_tensors, qwen_image_vae_tensors)
