"""How ComfyUI's and the publisher's single files lay out klein's transformer and VAE."""

from jiuzhang_cli.checkpoints.comfy.layouts import Destination, TransformerLayout, destinations
from jiuzhang_cli.checkpoints.comfy.source import TransformerFiles
from jiuzhang_cli.checkpoints.formats.spellings import (
    COMFY_PREFIX,
    Rule,
    current_vae_name,
    respelled_tensors,
    vae_tensors,
)
from jiuzhang_cli.checkpoints.formats.stored import Tensors
from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.families.qwen.encoder_files import qwen3_tensors

ENDS = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "time_in.in_layer": "time_guidance_embed.timestep_embedder.linear_1",
    "time_in.out_layer": "time_guidance_embed.timestep_embedder.linear_2",
    "double_stream_modulation_img.lin": "double_stream_modulation_img.linear",
    "double_stream_modulation_txt.lin": "double_stream_modulation_txt.linear",
    "single_stream_modulation.lin": "single_stream_modulation.linear",
    "final_layer.linear": "proj_out",
}
DOUBLE_BLOCK = {
    "img_attn.qkv": "attn.to_q attn.to_k attn.to_v",
    "img_attn.norm.query_norm": "attn.norm_q",
    "img_attn.norm.key_norm": "attn.norm_k",
    "img_attn.proj": "attn.to_out.0",
    "img_mlp.0": "ff.linear_in",
    "img_mlp.2": "ff.linear_out",
    "txt_attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "txt_attn.norm.query_norm": "attn.norm_added_q",
    "txt_attn.norm.key_norm": "attn.norm_added_k",
    "txt_attn.proj": "attn.to_add_out",
    "txt_mlp.0": "ff_context.linear_in",
    "txt_mlp.2": "ff_context.linear_out",
}
SINGLE_BLOCK = {
    "linear1": "attn.to_qkv_mlp_proj",
    "linear2": "attn.to_out",
    "norm.query_norm": "attn.norm_q",
    "norm.key_norm": "attn.norm_k",
}
LAYOUT = TransformerLayout(
    destinations={
        **destinations("", "", ENDS),
        **destinations(r"double_blocks.(\d+).", "transformer_blocks.{}.", DOUBLE_BLOCK),
        **destinations(r"single_blocks.(\d+).", "single_transformer_blocks.{}.", SINGLE_BLOCK),
        # The publisher has the shift before the scale, and diffusers has it after.
        "final_layer.adaLN_modulation.1": Destination(("norm_out.linear",), swaps_halves=True),
    },
)
# The publisher keeps these two inside the encoder and the decoder.
VAE_RULES: list[Rule] = [(r"^(?:encoder|decoder)\.(?=(?:post_)?quant_conv\.)", "")]
MODULATION = "single_stream_modulation.lin.weight"  # three times as tall as the transformer is wide
MODELS_BY_WIDTH = {3072: "klein", 4096: "black-forest-labs/FLUX.2-klein-9B"}


def published_model(name: str, tensors: Tensors) -> str:
    """Tell the 4B model from the 9B by the transformer's width."""
    modulation = tensors.get(MODULATION) or tensors[COMFY_PREFIX + MODULATION]
    for width, model in MODELS_BY_WIDTH.items():
        if modulation.spec.shape[:1] == (3 * width,):
            return model
    raise ModelError(f"{name} is a FLUX.2 model, but not klein 4B or 9B. If it is a klein, give its `config`.")


def klein_vae_tensors(stored: Tensors) -> Tensors:
    tensors = {current_vae_name(name): tensor for name, tensor in vae_tensors(stored).items()}
    return respelled_tensors(tensors, VAE_RULES)


FILES = TransformerFiles("Flux2KleinPipeline", published_model, LAYOUT, qwen3_tensors, klein_vae_tensors)
