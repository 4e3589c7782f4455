"""Checkpoints at the real models' dimensions, with random weights, written a shard at a time and with no network.

python -m tests.helpers.full_size llama-8b|sd15|sdxl|qwen-image FOLDER

A folder that already has the model's configs keeps them.
"""

import json
import sys
from pathlib import Path

import diffusers
import torch
import transformers
from safetensors.torch import save_file

from tests.helpers import checkpoints, sd_checkpoints

SHARD_BYTES = 2 << 30
EIGHT_B = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}


def llama_configs(folder):
    sizes = {"vocab_size": 128256, "intermediate_size": 14336, "num_hidden_layers": 32, "max_position_embeddings": 8192}
    transformers.LlamaConfig(**EIGHT_B, **sizes, dtype="bfloat16").save_pretrained(folder)


def sd_configs(folder):
    sd_checkpoints.write_tokenizer(folder / "tokenizer", "<|endoftext|>")
    clip = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "eos_token_id": 2}
    transformers.CLIPTextConfig(**clip).save_pretrained(folder / "text_encoder")
    diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768).save_config(folder / "unet")
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    vae = diffusers.AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks)
    vae.save_config(folder / "vae")
    sd_checkpoints.with_pipeline_files(folder)


def sdxl_configs(folder):
    sd_configs(folder)
    sd_checkpoints.write_tokenizer(folder / "tokenizer_2", "!")
    clip = {"hidden_size": 1280, "intermediate_size": 5120, "num_attention_heads": 20, "num_hidden_layers": 32}
    config = transformers.CLIPTextConfig(**clip, hidden_act="gelu", projection_dim=1280, eos_token_id=2)
    config.save_pretrained(folder / "text_encoder_2")
    unet = sd_checkpoints.XL_UNET | {"block_out_channels": (320, 640, 1280), "attention_head_dim": (5, 10, 20)}
    unet |= {"transformer_layers_per_block": (1, 2, 10), "cross_attention_dim": 2048, "sample_size": 128}
    unet |= {"addition_time_embed_dim": 256, "projection_class_embeddings_input_dim": 2816}
    diffusers.UNet2DConditionModel(**unet).save_config(folder / "unet")
    sd_checkpoints.with_xl_pipeline_files(folder)


def qwen_configs(folder):
    text = EIGHT_B | {"vocab_size": 151936, "intermediate_size": 12288, "num_hidden_layers": 36, "rope_theta": 5e6}
    text |= {"rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]}}
    config = transformers.Qwen3VLConfig(
        text_config=text, vision_config={"out_hidden_size": 4096}, dtype="bfloat16", **checkpoints.VISION_IDS
    )
    config.save_pretrained(folder / "text_encoder")
    diffusers.QwenImage21Transformer2DModel().save_config(folder / "transformer")
    diffusers.AutoencoderKLQwenImage21().save_config(folder / "vae")
    checkpoints.with_qwen_extras(folder)


# For each kind: what writes its configs, and each part's folder, class and stored type.
KINDS = {
    "llama-8b": (llama_configs, [(".", transformers.LlamaForCausalLM, torch.bfloat16)]),
    "sd15": (
        sd_configs,
        [
            ("text_encoder", transformers.CLIPTextModel, torch.float32),
            ("unet", diffusers.UNet2DConditionModel, torch.float32),
            ("vae", diffusers.AutoencoderKL, torch.float32),
        ],
    ),
    "sdxl": (
        sdxl_configs,
        [
            ("text_encoder", transformers.CLIPTextModel, torch.float16),
            ("text_encoder_2", transformers.CLIPTextModelWithProjection, torch.float16),
            ("unet", diffusers.UNet2DConditionModel, torch.float16),
            ("vae", diffusers.AutoencoderKL, torch.float16),
        ],
    ),
    "qwen-image": (
        qwen_configs,
        [
            ("text_encoder", transformers.Qwen3VLForConditionalGeneration, torch.bfloat16),
            ("transformer", diffusers.QwenImage21Transformer2DModel, torch.bfloat16),
            ("vae", diffusers.AutoencoderKLQwenImage21, torch.float32),
        ],
    ),
}


def drawn(name, shape, dtype):
    """Scaled so that activations stay near one. A card draws them many times faster."""
    fan_in = shape.numel() // shape[0]
    centre, reach = (float("bias" not in name), 0.1) if fan_in == 1 else (0.0, (3 / fan_in) ** 0.5)
    values = torch.empty(shape, dtype=dtype, device="cuda" if torch.cuda.is_available() else "cpu")
    return values.uniform_(centre - reach, centre + reach).cpu()


def write_weights(folder, kind, dtype):
    is_diffusers = issubclass(kind, diffusers.ModelMixin)
    with torch.device("meta"):
        model = (
            kind.from_config(kind.load_config(folder))
            if is_diffusers
            else kind(kind.config_class.from_pretrained(folder))
        )
    stem, files, shard = "diffusion_pytorch_model" if is_diffusers else "model", {}, {}
    weights = list(model.state_dict().items())
    for count, (name, weight) in enumerate(weights, 1):
        shard[name] = drawn(name, weight.shape, dtype)
        if count == len(weights) or sum(tensor.nbytes for tensor in shard.values()) >= SHARD_BYTES:
            file = f"{stem}-{len(set(files.values())) + 1:05}.safetensors"
            save_file(shard, folder / file, {"format": "pt"})
            files, shard = files | dict.fromkeys(shard, file), {}
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def full_size(kind, folder):
    torch.manual_seed(0)
    write_configs, parts = KINDS[kind]
    if not (folder / parts[0][0] / "config.json").exists():
        with torch.device("meta"):
            write_configs(folder)
    for part, model, dtype in parts:
        write_weights(folder / part, model, dtype)
    return folder


def controlnet(folder):
    """Write a ControlNet for Stable Diffusion 1.5."""
    with torch.device("meta"):
        diffusers.ControlNetModel(cross_attention_dim=768).save_config(folder)
    write_weights(folder, diffusers.ControlNetModel, torch.float32)


if __name__ == "__main__":
    full_size(sys.argv[1], Path(sys.argv[2]))
