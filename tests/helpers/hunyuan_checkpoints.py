"""A small random-weight HunyuanImage checkpoint in the published layout.

Its decoder and its vision tower are transformers' own, renamed. No library has the other parts.
"""

import json
from typing import NamedTuple

import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.weights import RandomWeights, manifest
from jiuzhang_cli.families.hunyuan_image.pipeline import HunyuanImage
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.multimodal.runner import plans_of
from tests.helpers import checkpoints

TOKENS = [
    *("|startoftext|", "boi", "eoi", "img", "cfg", "timestep", "guidance", "timestep_r", "joint_img_sep"),
    *("think", "/think", "recaption", "/recaption", "answer", "img_size_256"),
    *(f"img_ratio_{index}" for index in range(37)),
]
DECODER = {"vocab_size": 384, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
DECODER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 4, "moe_topk": 2, "rope_theta": 1e4}
DECODER |= {"max_position_embeddings": 1200}
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_patches": 36,
}
VAE = {"block_out_channels": [32] * 5, "latent_channels": 8, "layers_per_block": 1, "scaling_factor": 0.56}
CONFIG = DECODER | {"model_type": "hunyuan_image_3_moe", "image_base_size": 256, "patch_embed_hidden_dim": 32}
CONFIG |= {"vit": TOWER, "vit_processor": {"max_num_patches": 24}, "vae": VAE, "rope_scaling": {"type": "custom"}}
GENERATION = {"sequence_template": "instruct", "bot_task": "think_recaption", "max_new_tokens": 6, "do_sample": True}
GENERATION |= {"diff_infer_steps": 2, "diff_guidance_scale": 2.5, "flow_shift": 3.0, "use_system_prompt": "None"}

# The published dimensions of Distil.
FULL_SIZE = CONFIG | {"vocab_size": 133120, "hidden_size": 4096, "intermediate_size": 3072, "num_hidden_layers": 32}
FULL_SIZE |= {"head_dim": 128, "num_attention_heads": 32, "num_key_value_heads": 8, "num_experts": 64, "moe_topk": 8}
FULL_SIZE |= {"image_base_size": 1024, "patch_embed_hidden_dim": 1024, "max_position_embeddings": 22800}
FULL_SIZE |= {"cfg_distilled": True, "use_meanflow": True, "dtype": "bfloat16", "vae_dtype": "float32"}
FULL_SIZE["vae"] = VAE | {
    "block_out_channels": [128, 256, 512, 1024, 1024],
    "latent_channels": 32,
    "layers_per_block": 2,
}


class Checkpoint(NamedTuple):
    folder: object
    decoder: object  # transformers' models of the same weights
    tower: object


def hunyuan_image(folder):
    decoder_folder = checkpoints.llama(folder / "decoder", torch.float32, kind="hunyuan_v1_moe", **DECODER)
    tower = checkpoints.randomised(transformers.Siglip2VisionModel(transformers.Siglip2VisionConfig(**TOWER)))
    folder = folder / "model"
    write_small_files(folder)

    family = HunyuanImage(Source("model", folder))
    edit = family.job(ImageRequest(prompt="a", image=Image.new("RGB", (8, 8))))
    invented = RandomWeights("text", manifest(plans_of(family.parts(edit))))
    borrowed = ("model.", "vision_model.")
    weights = {name: invented.buffer(name).torch() for name in invented.specs if not name.startswith(borrowed)}
    weights |= as_published(load_file(decoder_folder / "model.safetensors"))
    weights |= {
        "vision_model." + name.removeprefix("vision_model."): value for name, value in tower.state_dict().items()
    }
    save_file(weights, folder / "model.safetensors")
    return Checkpoint(folder, transformers.AutoModelForCausalLM.from_pretrained(decoder_folder).eval(), tower)


def write_small_files(folder, more_tokens=()):
    checkpoints.write_tokenizer(folder)
    (folder / "chat_template.jinja").unlink()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([f"<{name}>" for name in (*TOKENS, *more_tokens)])
    tokenizer.save(str(folder / "tokenizer.json"))
    checkpoints.edit_json(folder / "tokenizer_config.json", clean_up_tokenization_spaces=True)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "generation_config.json").write_text(json.dumps(GENERATION))


def as_published(weights):
    """q, k and v are one matrix, grouped by KV head. Each MLP's up and gate are one, in that order."""
    weights["model.wte.weight"] = weights.pop("model.embed_tokens.weight")
    weights["model.ln_f.weight"] = weights.pop("model.norm.weight")
    for name in list(weights):
        if name.endswith("q_proj.weight"):
            parts = [weights.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
            groups = [part.unflatten(0, (DECODER["num_key_value_heads"], -1)) for part in parts]
            weights[name.replace("q_proj", "qkv_proj")] = torch.cat(groups, dim=1).flatten(0, 1)
        elif name.endswith("gate_proj.weight"):
            parts = [weights.pop(name.replace("gate_proj", "up_proj")), weights.pop(name)]
            weights[name.replace("gate_proj", "gate_and_up_proj")] = torch.cat(parts)
    return weights
