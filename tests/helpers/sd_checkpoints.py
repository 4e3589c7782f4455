"""Small random Stable Diffusion checkpoints, with the oddities of the published ones."""

import inspect
import json
from math import prod

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import pre_tokenizers

from jiuzhang_cli.families.stable_diffusion.oracle import scheduler_for
from tests.helpers.checkpoints import edit_json, randomised

MERGES = ["l i", "g h", "li gh", "ligh t", "o u", "s e</w>", "a t</w>", "d u", "s k</w>", "! !</w>"]
SCHEDULER = {"_class_name": "PNDMScheduler", "beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
SCHEDULER |= {"set_alpha_to_one": False, "steps_offset": 1, "clip_sample": False, "skip_prk_steps": True}
WEIGHTS = {"unet": "diffusion_pytorch_model", "vae": "diffusion_pytorch_model", "text_encoder": "model"}
SCHEDULER_FILE = "scheduler/scheduler_config.json"
VAE = {"block_out_channels": (32, 32, 64, 64), "layers_per_block": 1}
VAE |= {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
XL_UNET = {"addition_embed_type": "text_time", "use_linear_projection": True}
XL_UNET |= {"down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D")}
XL_UNET |= {"up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D")}
PROMPT = "A lighthouse at dusk!"
OLD_VAE_NAMES = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}


def write_json(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(values))


def weight_file(folder, part):
    return folder / part / f"{WEIGHTS[part.removesuffix('_2')]}.safetensors"


def renamed(weights, names):
    for old, new in names.items():
        weights = {name.replace(old, new): tensor for name, tensor in weights.items()}
    return weights


def write_tokenizer(folder, pad):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [*letters, *(f"{letter}</w>" for letter in letters), *(merge.replace(" ", "") for merge in MERGES)]
    write_json(folder / "vocab.json", {word: n for n, word in enumerate([*words, "<|startoftext|>", "<|endoftext|>"])})
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *MERGES]) + "\n")
    write_json(folder / "tokenizer_config.json", {"model_max_length": 77, "pad_token": "<|endoftext|>"})
    write_json(folder / "special_tokens_map.json", {"pad_token": pad, "eos_token": {"content": "<|endoftext|>"}})
    return len(words) + 2


def stable_diffusion(folder, version=1, **unet_changes):
    torch.manual_seed(0)
    clip = {"vocab_size": write_tokenizer(folder / "tokenizer", "<|endoftext|>" if version == 1 else "!")}
    clip |= {"hidden_size": 128, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2}
    clip |= {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}
    unet = {"block_out_channels": (32, 64, 64), "cross_attention_dim": 128, "sample_size": 8, "layers_per_block": 2}
    unet |= {"down_block_types": ("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D")}
    unet |= {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D")}
    if version == 2:
        clip |= {"hidden_act": "gelu", "num_hidden_layers": 23}
        unet |= {"block_out_channels": (64, 128, 64), "attention_head_dim": (1, 2, 1), "use_linear_projection": True}
    randomised(diffusers.UNet2DConditionModel(**unet | unet_changes)).save_pretrained(folder / "unet")
    (autoencoder := randomised(diffusers.AutoencoderKL(**VAE))).save_pretrained(folder / "vae")
    save_file(renamed(autoencoder.state_dict(), OLD_VAE_NAMES), weight_file(folder, "vae"), {"format": "pt"})
    (encoder := randomised(transformers.CLIPTextModel(transformers.CLIPTextConfig(**clip)))).save_pretrained(
        folder / "text_encoder"
    )
    weights = {
        "text_model." + name.removeprefix("text_model."): tensor for name, tensor in encoder.state_dict().items()
    }
    weights["text_model.embeddings.position_ids"] = torch.arange(77)[None]
    save_file(weights, weight_file(folder, "text_encoder"), {"format": "pt"})
    return with_pipeline_files(folder, version)


def with_pipeline_files(folder, version=1):
    write_json(
        folder / SCHEDULER_FILE,
        SCHEDULER | ({"prediction_type": "v_prediction"} if version == 2 else {}),
    )
    index = {
        "_class_name": "StableDiffusionPipeline",
        "_diffusers_version": "0.6.0",
        "vae": ["diffusers", "AutoencoderKL"],
    }
    index |= {"unet": ["diffusers", "UNet2DConditionModel"], "scheduler": ["diffusers", "PNDMScheduler"]}
    index |= {"text_encoder": ["transformers", "CLIPTextModel"], "tokenizer": ["transformers", "CLIPTokenizer"]}
    write_json(folder / "model_index.json", index)
    return folder


def stable_diffusion_xl(folder, **unet_changes):
    torch.manual_seed(0)
    clip = {"intermediate_size": 48, "num_hidden_layers": 3, "projection_dim": 128, "eos_token_id": 2}
    for suffix, kind, pad, width, activation in (
        ("", transformers.CLIPTextModel, "<|endoftext|>", 64, "quick_gelu"),
        ("_2", transformers.CLIPTextModelWithProjection, "!", 128, "gelu"),
    ):
        sizes = {"vocab_size": write_tokenizer(folder / f"tokenizer{suffix}", pad), "hidden_size": width}
        config = transformers.CLIPTextConfig(**clip, **sizes, num_attention_heads=width // 64, hidden_act=activation)
        config.save_pretrained(folder / f"text_encoder{suffix}")
        weights = randomised(kind(config)).state_dict()
        weights = {name if name.startswith("text_") else f"text_model.{name}": weights[name] for name in weights}
        save_file(weights, weight_file(folder, f"text_encoder{suffix}"), {"format": "pt"})
    unet = XL_UNET | {"block_out_channels": (64, 64, 128), "attention_head_dim": (1, 1, 2), "sample_size": 8}
    unet |= {"cross_attention_dim": 192, "transformer_layers_per_block": (1, 1, 2)}
    unet |= {"addition_time_embed_dim": 8, "projection_class_embeddings_input_dim": 128 + 6 * 8}
    randomised(diffusers.UNet2DConditionModel(**unet | unet_changes)).save_pretrained(folder / "unet")
    (autoencoder := randomised(diffusers.AutoencoderKL(**VAE, scaling_factor=0.13025))).save_pretrained(folder / "vae")
    save_file(renamed(autoencoder.state_dict(), OLD_VAE_NAMES), weight_file(folder, "vae"), {"format": "pt"})
    return with_xl_pipeline_files(folder)


def with_xl_pipeline_files(folder):
    with_pipeline_files(folder)
    edit_json(folder / SCHEDULER_FILE, _class_name="EulerDiscreteScheduler", timestep_spacing="leading")
    index = {"_class_name": "StableDiffusionXLPipeline", "scheduler": ["diffusers", "EulerDiscreteScheduler"]}
    index |= {"text_encoder_2": ["transformers", "CLIPTextModelWithProjection"]}
    edit_json(folder / "model_index.json", **index, tokenizer_2=["transformers", "CLIPTokenizer"])
    return folder


def original_unet(weights, attending_first=False):
    """`attending_first` if the first block on the way up has attention, as SDXL's has."""
    names = {"time_embedding.linear_1.": "time_embed.0.", "time_embedding.linear_2.": "time_embed.2."}
    names |= {"add_embedding.linear_1.": "label_emb.0.0.", "add_embedding.linear_2.": "label_emb.0.2."}
    names |= {"conv_in.": "input_blocks.0.0.", "conv_norm_out.": "out.0.", "conv_out.": "out.2."}
    inner = {"norm1": "in_layers.0", "conv1": "in_layers.2", "norm2": "out_layers.0", "conv2": "out_layers.3"}
    inner |= {"time_emb_proj": "emb_layers.1", "conv_shortcut": "skip_connection"}
    for index in range(3):
        names |= {f"resnets.{index}.{new}.": f"resnets.{index}.{old}." for new, old in inner.items()}
    for level in range(3):
        for index in range(3):
            for slot, kind in enumerate(("resnets", "attentions")):
                names[f"down_blocks.{level}.{kind}.{index}."] = f"input_blocks.{3 * level + index + 1}.{slot}."
                names[f"up_blocks.{level}.{kind}.{index}."] = f"output_blocks.{3 * level + index}.{slot}."
        names[f"down_blocks.{level}.downsamplers.0.conv."] = f"input_blocks.{3 * level + 3}.0.op."
        names[f"up_blocks.{level}.upsamplers.0."] = (
            f"output_blocks.{3 * level + 2}.{2 if level or attending_first else 1}."
        )
    middle = ("resnets.0", "attentions.0", "resnets.1")
    return renamed(weights, names | {f"mid_block.{part}.": f"middle_block.{n}." for n, part in enumerate(middle)})


def controlnet(folder, base, **changes):
    """Write a ControlNet for the model in `base`. Its zero convolutions are not zero."""
    torch.manual_seed(1)
    unet = json.loads((base / "unet/config.json").read_text())
    shared = {key: unet[key] for key in inspect.signature(diffusers.ControlNetModel).parameters if key in unet}
    config = shared | {"in_channels": 4, "conditioning_embedding_out_channels": (8, 12, 16, 24)} | changes
    network = randomised(diffusers.ControlNetModel(**config))
    for weight in network.controlnet_cond_embedding.state_dict().values():  # so that the hint shows in the picture
        weight *= 2 if weight.ndim > 1 else 1
    network.save_pretrained(folder)
    return folder


def original_controlnet(folder, prefix="control_model."):
    names = {"controlnet_cond_embedding.conv_in.": "input_hint_block.0.", "controlnet_mid_block": "middle_block_out.0"}
    names |= {f"controlnet_cond_embedding.blocks.{index}.": f"input_hint_block.{2 * index + 2}." for index in range(6)}
    names |= {f"controlnet_down_blocks.{index}.": f"zero_convs.{index}.0." for index in range(9)}
    names["controlnet_cond_embedding.conv_out."] = "input_hint_block.14."
    weights = original_unet(renamed(load_file(folder / "diffusion_pytorch_model.safetensors"), names))
    return {prefix + name: tensor for name, tensor in weights.items()}


def original_vae(weights):
    names = {f"up_blocks.{level}.": f"up.{3 - level}." for level in range(4)}
    names |= {"mid_block.resnets.0": "mid.block_1", "mid_block.resnets.1": "mid.block_2", "down_blocks": "down"}
    names |= {"mid_block.attentions.0": "mid.attn_1", "resnets": "block", "samplers.0": "sample", "group_norm": "norm"}
    names |= {"conv_shortcut": "nin_shortcut", "conv_norm_out": "norm_out", "proj_attn": "proj_out"}
    weights = renamed(weights, names | {"query": "q", "key": "k", "value": "v"})
    return {name: tensor[..., None, None] if tensor.ndim == 2 else tensor for name, tensor in weights.items()}


def open_clip(weights):
    names = {"text_model.": "", "embeddings.position_embedding.weight": "positional_embedding", "embeddings.": ""}
    names |= {"encoder.layers": "transformer.resblocks", "final_layer_norm": "ln_final", "layer_norm": "ln_"}
    weights = renamed(weights, names | {"fc1": "c_fc", "fc2": "c_proj", "self_attn": "attn"})
    for name in [name for name in weights if ".q_proj." in name]:
        parts = [weights.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        weights[name.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    if "text_projection.weight" in weights:
        weights["text_projection"] = weights.pop("text_projection.weight").T.contiguous()
        return weights | {"logit_scale": torch.tensor(1.0)}
    del weights["position_ids"]
    unused = {name.replace(".0.", ".23."): tensor.clone() for name, tensor in weights.items() if "resblocks.0." in name}
    return weights | unused | {"text_projection": torch.randn(128, 128), "logit_scale": torch.tensor(1.0)}


def single_file(folder, version):
    """Gather the folder's tensors under their original names, with the clutter that real files carry."""
    unet, vae, clip = (load_file(weight_file(folder, part)) for part in WEIGHTS)
    parts = {"model.diffusion_model.": original_unet(unet), "first_stage_model.": original_vae(vae)}
    parts |= {"cond_stage_model.transformer.": clip} if version == 1 else {"cond_stage_model.model.": open_clip(clip)}
    clutter = {"betas": torch.rand(1000), "alphas_cumprod": torch.rand(1000), "model_ema.num_updates": torch.tensor(1)}
    return clutter | {prefix + name: tensor.clone() for prefix, part in parts.items() for name, tensor in part.items()}


def single_xl_file(folder):
    unet, vae, first, second = (load_file(weight_file(folder, part)) for part in (*WEIGHTS, "text_encoder_2"))
    parts = {
        "model.diffusion_model.": original_unet(unet, attending_first=True),
        "first_stage_model.": original_vae(vae),
    }
    parts |= {"conditioner.embedders.0.transformer.": first, "conditioner.embedders.1.model.": open_clip(second)}
    return {prefix + name: tensor.clone() for prefix, part in parts.items() for name, tensor in part.items()}


LORA_LAYERS = {
    "unet": [
        "down_blocks.0.attentions.1.proj_in",
        "down_blocks.0.attentions.1.transformer_blocks.0.attn2.to_k",
        "up_blocks.2.attentions.0.transformer_blocks.0.attn1.to_out.0",
        "up_blocks.2.attentions.0.transformer_blocks.0.ff.net.0.proj",
        "mid_block.resnets.0.conv1",
    ],
    # diffusers recognises kohya's attention keys only where out_proj is among them, as it is in real files.
    "text_encoder": [
        "text_model.encoder.layers.1.self_attn.v_proj",
        "text_model.encoder.layers.1.self_attn.out_proj",
        "text_model.encoder.layers.1.mlp.fc1",
    ],
}


def write_lora(folder, file, style, seed=0, **settings):
    """Write a LoRA for the model in `folder`, and return its tensors. `settings` go in "peft with alpha" metadata."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    recorded = {}
    for part, layers in LORA_LAYERS.items():
        weights = load_file(weight_file(folder, part))
        for layer in layers:
            outputs, *inputs = weights[f"{layer}.weight"].shape
            down = torch.randn(4, *inputs, generator=generator) / prod(inputs) ** 0.5
            up = torch.randn(outputs, 4, *[1] * (len(inputs) - 1), generator=generator)
            if style == "kohya":
                key = f"lora_{'unet' if part == 'unet' else 'te'}_{layer.replace('.', '_')}"
                tensors |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up}
                tensors[f"{key}.alpha"] = torch.tensor(2.0)
            else:
                tensors |= {f"{part}.{layer}.lora_A.weight": down, f"{part}.{layer}.lora_B.weight": up}
        targets = [layer.removeprefix("text_model.") for layer in layers]
        for key, value in ({"r": 4, "lora_alpha": 1, "target_modules": targets} | settings).items():
            if value is not None:
                recorded[f"{part}.{key}"] = value
    metadata = {"lora_adapter_metadata": json.dumps(recorded)} if style == "peft with alpha" else {}
    save_file(tensors, file, {"format": "pt"} | metadata)
    return tensors


def our_picture(jz, model, *options):
    """Draw a quick picture, for tests of how files are read. The kernels have tests of their own."""
    settings = ["--size", "64x64", "--seed", 3, "--steps", 2, "--backend", "reference", "-o", "out.png"]
    assert jz("gen-image", "A light!", "-m", model, *settings, *options).text
    return np.array(Image.open("out.png")).astype(int)


def assert_draws(pipeline, *ours):
    """Assert that diffusers draws the same as each of `our_picture`'s results."""
    pipeline.scheduler = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config)
    pipeline.set_progress_bar_config(disable=True)
    theirs = np.array(pipeline("A light!", 64, 64, 2, generator=torch.manual_seed(3)).images[0])
    assert theirs.std() > 10 and np.abs(np.array(ours) - theirs).max() <= 2


def folder_pipeline(folder):
    unchecked = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    return diffusers.StableDiffusionPipeline.from_pretrained(folder, dtype=torch.float32, **unchecked)


def xl_pipeline(folder):
    return diffusers.StableDiffusionXLPipeline.from_pretrained(folder, dtype=torch.float32)


def reference(pipeline, sampler="ddim", prompt=PROMPT, steps=4, **settings):
    """diffusers' picture. With no `sampler`, the pipeline keeps its own."""
    if sampler:
        pipeline.scheduler = scheduler_for(sampler, pipeline.scheduler.config)
    pipeline.set_progress_bar_config(disable=True)
    return np.array(pipeline(prompt, num_inference_steps=steps, generator=torch.manual_seed(3), **settings).images[0])


def drawn(jz, model, *options, prompt=PROMPT):
    assert jz("gen-image", prompt, "-m", model, "--seed", 3, "--steps", 4, "-o", "out.png", *options).text
    return np.array(Image.open("out.png")).astype(int)


def assert_close(ours, expected):
    assert expected.std() > 10 and ours.shape == expected.shape and np.abs(ours - expected).max() <= 2


def weighted_features(tokenizer, encode, chunks, restores_mean=True):
    """Apply the web UI's rule, "Original" or "No norm", to chunks that are each a list of words with their weights."""
    features = []
    for chunk in chunks:
        weights = [weight for words, weight in chunk for _ in tokenizer.tokenize(words)]
        ids = tokenizer(" ".join(words for words, _ in chunk), padding="max_length", return_tensors="pt").input_ids
        plain = encode(ids)
        weighted = plain.clone()
        weighted[0, 1 : 1 + len(weights)] *= torch.tensor(weights)[:, None]
        features.append(weighted * plain.mean() / weighted.mean() if restores_mean else weighted)
    return torch.cat(features, dim=1)
