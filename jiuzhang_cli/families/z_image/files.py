"""How ComfyUI's single files, and the LoRAs that were trained on them, lay out Z-Image's transformer."""

from jiuzhang_cli.checkpoints.comfy.layouts import TransformerLayout, destinations
from jiuzhang_cli.checkpoints.comfy.source import TransformerFiles
from jiuzhang_cli.checkpoints.formats.spellings import vae_tensors
from jiuzhang_cli.checkpoints.formats.stored import Tensors
from jiuzhang_cli.families.qwen.encoder_files import qwen3_tensors
from jiuzhang_cli.families.z_image.plans import PATCH_KEY

ENDS = {
    "x_embedder": f"all_x_embedder.{PATCH_KEY}",
    "final_layer.linear": f"all_final_layer.{PATCH_KEY}.linear",
    "final_layer.adaLN_modulation.1": f"all_final_layer.{PATCH_KEY}.adaLN_modulation.1",
}
ATTENTION = {"qkv": "to_q to_k to_v", "out": "to_out.0", "q_norm": "norm_q", "k_norm": "norm_k"}
LAYOUT = TransformerLayout(
    destinations={
        **destinations("", "", ENDS),
        **destinations(r"(layers|noise_refiner|context_refiner).(\d+).attention.", "{}.{}.attention.", ATTENTION),
    },
    tokens=("x_pad_token", "cap_pad_token"),
)


def published_model(name: str, tensors: Tensors) -> str:
    return "z-image"


FILES = TransformerFiles("ZImagePipeline", published_model, LAYOUT, qwen3_tensors, vae_tensors)
