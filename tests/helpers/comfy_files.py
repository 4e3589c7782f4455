"""Writing a diffusers folder's parts as the single files that ComfyUI reads."""

import json
import re
from functools import reduce

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file

HADAMARD = np.array([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]]) / 2

KLEIN_NAMES = {
    "x_embedder": "img_in",
    "context_embedder": "txt_in",
    "time_guidance_embed.timestep_embedder.linear_1": "time_in.in_layer",
    "time_guidance_embed.timestep_embedder.linear_2": "time_in.out_layer",
    r"(modulation\w*)\.linear": r"\1.lin",
    "proj_out": "final_layer.linear",
    "norm_out.linear": "final_layer.adaLN_modulation.1",
    r"single_transformer_blocks(.\d+).attn": r"single_blocks\1",
    "transformer_blocks": "double_blocks",
    "to_qkv_mlp_proj": "linear1",
    "attn.to_out.0": "img_attn.proj",
    "attn.to_add_out": "txt_attn.proj",
    "to_out": "linear2",
    "attn.to_q": "img_attn.qkv",
    "attn.add_q_proj": "txt_attn.qkv",
    "attn.norm_added_": "txt_attn.norm_",
    r"\.attn.norm_": ".img_attn.norm_",
    "norm_q.weight": "norm.query_norm.scale",
    "norm_k.weight": "norm.key_norm.scale",
    "ff_context": "txt_mlp",
    r"\.ff\.": ".img_mlp.",
    "linear_in": "0",
    "linear_out": "2",
}
WAN_NAMES = {
    r"resnets\.(\d)\.norm1": r"resnets.\1.residual.0",
    r"resnets\.(\d)\.conv1": r"resnets.\1.residual.2",
    r"resnets\.(\d)\.norm2": r"resnets.\1.residual.3",
    r"resnets\.(\d)\.conv2": r"resnets.\1.residual.6",
    "conv_shortcut": "shortcut",
    "mid_block.resnets.0": "middle.0",
    "mid_block.attentions.0": "middle.1",
    "mid_block.resnets.1": "middle.2",
    r"(up|down)_blocks\.(\d)\.resnets": r"\1samples.\2.\1samples",
    r"down_blocks\.(\d)\.downsampler": r"downsamples.\1.downsamples.2",
    r"up_blocks\.(\d)\.upsampler": r"upsamples.\1.upsamples.3",
    "conv_in": "conv1",
    "norm_out": "head.0",
    "conv_out": "head.2",
    "post_quant_conv": "conv2",
    "quant_conv": "conv1",
}


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def renamed(tensors, rules):
    return {reduce(lambda name, rule: re.sub(*rule, name), rules.items(), name): t for name, t in tensors.items()}


def joined(tensors, *layers):
    """Put the layers' rows end to end, under the first one's name."""
    tensors = dict(tensors)
    for name in [name for name in tensors if f".{layers[0]}." in name]:
        tensors[name] = torch.cat([tensors.pop(name.replace(layers[0], layer)) for layer in layers])
    return tensors


def klein_transformer(tensors):
    tensors = joined(joined(tensors, "to_q", "to_k", "to_v"), "add_q_proj", "add_k_proj", "add_v_proj")
    tensors["norm_out.linear.weight"] = torch.cat(tensors["norm_out.linear.weight"].chunk(2)[::-1])
    return renamed(tensors, KLEIN_NAMES)


def qwen_transformer(tensors):
    return renamed(joined(tensors, "img_mlp.gate_layer", "img_mlp.proj"), {"gate_layer": "gate_up"})


def wan_vae(tensors):
    """All its convolutions have an axis for time, but those that resample or attend."""
    flat = ("resample", "attentions")
    timed = {n: t[:, :, None] for n, t in tensors.items() if t.ndim == 4 and n.endswith("weight")}
    return renamed(tensors | {n: t for n, t in timed.items() if not any(word in n for word in flat)}, WAN_NAMES)


def described(**settings):
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


def in_nvfp4(matrix):
    """Return a layer's tensors, and the matrix that they stand for. The scales lie in cuBLAS's tiles."""
    rows, columns = matrix.shape
    groups = matrix.view(rows, -1, 16)
    whole = matrix.abs().max() / (6 * 448)
    scales = (groups.abs().amax(-1) / 6 / whole).to(torch.float8_e4m3fn)
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    choices = (whole * scales.float())[..., None, None] * torch.cat([levels, -levels])
    codes = (groups[..., None] - choices).abs().argmin(-1)
    meant = choices.squeeze(-2).gather(-1, codes).view(rows, columns)
    codes = codes.view(rows, columns).to(torch.uint8)

    tiles_across = -(-columns // 64)
    tiled = torch.zeros(-(-rows // 128) * 128, 4 * tiles_across, dtype=torch.uint8)
    row, group = torch.arange(rows)[:, None], torch.arange(columns // 16)
    in_tile = row % 32 * 16 + row % 128 // 32 * 4 + group % 4
    tiled.view(-1)[512 * (row // 128 * tiles_across + group // 4) + in_tile] = scales.view(torch.uint8)
    return {
        "weight": codes[:, ::2] << 4 | codes[:, 1::2],
        "weight_scale": tiled.view(torch.float8_e4m3fn),
        "weight_scale_2": whole,
        "input_scale": torch.tensor(0.5),
        "comfy_quant": described(format="nvfp4"),
    }, meant


def quantised(tensors, kind, group=16):
    """Give the file's tensors, and the float32 ones that they stand for."""
    stored = dict(tensors)
    meant = {name: tensor.float() for name, tensor in tensors.items()}
    rotation = torch.tensor(reduce(np.kron, [HADAMARD] * (group.bit_length() // 2))).float()
    for name, matrix in list(meant.items()):
        layer = name.removesuffix(".weight")
        if matrix.ndim != 2 or matrix.shape[1] % group:
            continue
        if kind == "int8":
            rotated = (matrix.view(-1, group) @ rotation).view_as(matrix)
            scale = rotated.abs().amax(1, keepdim=True) / 127
            stored[name] = (rotated / scale).round().to(torch.int8)
            stored[f"{layer}.weight_scale"] = scale if "attn" in name else scale[:, 0]
            stored[f"{layer}.comfy_quant"] = described(format="int8_tensorwise", convrot=True, convrot_groupsize=group)
            meant[name] = ((stored[name] * scale).view(-1, group) @ rotation).view_as(matrix)
        elif kind == "nvfp4":
            parts, meant[name] = in_nvfp4(matrix)
            stored |= {f"{layer}.{part}": tensor for part, tensor in parts.items()}
        else:
            scale = matrix.abs().max() / 448 if kind == "scaled fp8" else 1
            stored[name] = (matrix / scale).to(torch.float8_e4m3fn)
            if kind == "scaled fp8":
                stored |= {f"{layer}.weight_scale": scale, f"{layer}.input_scale": torch.tensor(0.5)}
            meant[name] = stored[name].float() * scale
    return stored, meant


def write_gguf(path, tensors, kind=gguf.GGMLQuantizationType.Q8_0, refolded=()):
    """With every tensor quantised that can be. Gives the float32 tensors that the file stands for.

    The only metadata is the true shapes of those that are `refolded` into rows of 256.
    """
    writer = gguf.GGUFWriter(path, "")
    writer.kv_data[0].clear()
    meant = {}
    for name, tensor in tensors.items():
        shape = tensor.shape
        if name in refolded:
            writer.add_array(f"comfy.gguf.orig_shape.{name}", list(shape))
            tensor = tensor.reshape(-1, 256)
        stored_type = gguf.GGMLQuantizationType.F32 if tensor.shape[-1] % 32 else kind
        blocks = gguf.quantize(tensor.float().numpy(), stored_type)
        writer.add_tensor(name, blocks, raw_dtype=stored_type)
        meant[name] = torch.from_numpy(gguf.dequantize(blocks, stored_type)).reshape(shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return meant


def lora_for(tensors, pattern, down="lora_A", up="lora_B", spell=lambda layer: f"diffusion_model.{layer}", alpha=None):
    """Write a LoRA of rank 4 for the matrices that match, and return the tensors with half of it merged in."""
    torch.manual_seed(1)
    lora = {}
    merged = {name: tensor.float() for name, tensor in tensors.items()}
    for name, matrix in merged.items():
        if matrix.ndim == 2 and re.search(pattern, name):
            layer = spell(name.removesuffix(".weight"))
            lora[f"{layer}.{down}.weight"] = 0.15 * torch.randn(4, matrix.shape[1])
            lora[f"{layer}.{up}.weight"] = 0.15 * torch.randn(len(matrix), 4)
            lora |= {f"{layer}.alpha": torch.tensor(alpha)} if alpha else {}
            update = lora[f"{layer}.{up}.weight"] @ lora[f"{layer}.{down}.weight"]
            merged[name] = matrix + 0.5 * (alpha or 4) / 4 * update
    save_file(lora, "style.safetensors")
    return merged


def kohya_name(layer):
    return f"lora_unet_{layer.replace('.', '_')}"
