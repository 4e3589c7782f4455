"""What llama.cpp's converter does to Qwen's models, and to their vision tower."""

import re
from functools import partial
from typing import Any, ClassVar

import numpy as np

from jiuzhang_cli.checkpoints.formats.stored import StoredTensor, Tensors
from jiuzhang_cli.checkpoints.gguf.conversion import (
    BIASES,
    DECODER_KEYS,
    DECODER_NAMES,
    EXPERT_NAMES,
    POOLING,
    QK_NORM_NAMES,
    Conversion,
    Restore,
    in_layers,
    keys_under,
    stack_of_experts,
)
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.models.config import MOST_LAYERS, Config
from jiuzhang_cli.models.delta_net import DeltaNet

EXPERT_KEYS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
ROUTED_NAMES = EXPERT_NAMES | in_layers("model.layers", ffn_gate_inp="mlp.gate")
ROUTED_RESTORE: dict[str, Restore] = dict.fromkeys(EXPERT_NAMES, stack_of_experts)

QWEN35_KEYS = DECODER_KEYS | {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
QWEN35_MOE_KEYS = {stored: key for stored, key in QWEN35_KEYS.items() if stored != "feed_forward_length"}
QWEN35_MOE_KEYS |= EXPERT_KEYS | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}
QWEN35_DERIVED_FROM = (
    *("ssm.inner_size", "full_attention_interval", "attention.recurrent_layers", "nextn_predict_layers"),
    *("rope.dimension_count", "rope.dimension_sections", "feed_forward_length"),
)
QWEN35_NAMES = QK_NORM_NAMES | in_layers(
    "model.layers",
    post_attention_norm="post_attention_layernorm",
    attn_qkv="linear_attn.in_proj_qkv",
    attn_gate="linear_attn.in_proj_z",
    attn_qkv_gate="linear_attn.in_proj_qkv",
    ssm_beta="linear_attn.in_proj_b",
    ssm_alpha="linear_attn.in_proj_a",
    ssm_beta_alpha="linear_attn.in_proj_b",
    ssm_conv1d="linear_attn.conv1d",
    ssm_a="linear_attn.A_log",
    ssm_dt="linear_attn.dt",
    ssm_norm="linear_attn.norm",
    ssm_out="linear_attn.out_proj",
    ffn_gate_shexp="mlp.shared_expert.gate_proj",
    ffn_up_shexp="mlp.shared_expert.up_proj",
    ffn_down_shexp="mlp.shared_expert.down_proj",
    ffn_gate_inp_shexp="mlp.shared_expert_gate",
)
HEAD_NORMS = {
    "blk.{}.nextn.enorm": "mtp.pre_fc_norm_embedding",
    "blk.{}.nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "blk.{}.nextn.shared_head_norm": "mtp.norm",
}
QWEN35_NAMES |= HEAD_NORMS | {"blk.{}.nextn.eh_proj": "mtp.fc"}


def position_axes(settings: Config) -> dict[str, Any]:
    """Read each axis's share of the frequencies. The converter adds a fourth axis, with none."""
    shares = settings.items("rope.dimension_sections", int)
    if any(shares[3:]):
        raise settings.unsupported("rope.dimension_sections")
    return {"rope_parameters": {"mrope_section": list(shares[:3])}}


def qwen3_vl_config(settings: Config) -> dict[str, Any]:
    """Read the axes, and count the DeepStack features. The tower's own file says which layers give them."""
    count = min(settings.get("n_deepstack_layers", int, 0), MOST_LAYERS)
    return position_axes(settings) | {"vision_config": {"deepstack_visual_indexes": list(range(count))}}


def qwen35_config(settings: Config) -> dict[str, Any]:
    """Derive the keys of Qwen3.5's config. The last blocks may be those of the head that drafts several tokens.

    The converter puts the DeltaNet's heads in another order, even among the columns of a quantised matrix. That cannot
    be undone exactly, so the plan takes them as they are.
    """
    blocks = settings.size("block_count", most=MOST_LAYERS)
    layers = blocks - settings.get("nextn_predict_layers", int, 0)
    config = position_axes(settings) | {
        "num_hidden_layers": layers,
        "drafting_layers": list(range(max(layers, 0), blocks)),
        "mtp_num_hidden_layers": blocks - layers,
        "linear_value_head_dim": settings.size("ssm.inner_size") // settings.size("ssm.time_step_rank"),
        "partial_rotary_factor": settings.size("rope.dimension_count") / settings.size("attention.key_length"),
        "full_attention_interval": settings.size("full_attention_interval", 4),
    }
    if are_recurrent := settings.items("attention.recurrent_layers", bool, ())[:layers]:
        config["layer_types"] = ["linear_attention" if recurrent else "full_attention" for recurrent in are_recurrent]
    return config


def less_one(name: str, tensor: StoredTensor, config: Config) -> Tensors:
    """Subtract the one that the converter added to a norm's weight, since the plan adds it."""
    return {name: tensor.with_values(lambda gains: gains - 1)}


def log_of_rates(name: str, tensor: StoredTensor, config: Config) -> Tensors:
    """Restore A_log, which the converter stores as -exp(A_log)."""
    return {name: tensor.with_values(lambda negated: np.log(-negated))}


def decay_bias(name: str, tensor: StoredTensor, config: Config) -> Tensors:
    return {name.replace("dt.bias", "dt_bias"): tensor}


def with_lone_axis(name: str, tensor: StoredTensor, config: Config) -> Tensors:
    """Restore the axis of length one that the converter drops from before a tensor's last."""
    if tensor.spec.is_packed or tensor.spec.shape[-2:-1] == (1,):
        return {name: tensor}
    *outer_axes, last_axis = tensor.spec.shape
    return {name: tensor.reshaped((*outer_axes, 1, last_axis))}


def apart(name: str, other_name: str, tensor: StoredTensor, first_rows: int) -> Tensors:
    """Split two matrices that have the same input, which newer files join."""
    rows = tensor.spec.shape[0]
    if rows <= first_rows:  # the check against the plan will refuse it
        return {name: tensor}
    return {name: tensor.rows_between(0, first_rows), other_name: tensor.rows_between(first_rows, rows)}


def qkv_and_gate(name: str, tensor: StoredTensor, config: Config) -> Tensors:
    return apart(name, name.replace("in_proj_qkv", "in_proj_z"), tensor, DeltaNet.read(config).sizes.channels)


def strength_and_decay(name: str, tensor: StoredTensor, config: Config) -> Tensors:
    return apart(name, name.replace("in_proj_b", "in_proj_a"), tensor, DeltaNet.read(config).sizes.heads)


OFFSET_NORMS = ("attn_norm", "post_attention_norm", "attn_q_norm", "attn_k_norm")
QWEN35_RESTORE: dict[str, Restore] = {
    "output_norm": less_one,
    **{f"blk.{{}}.{norm}": less_one for norm in OFFSET_NORMS},
    **dict.fromkeys(HEAD_NORMS, less_one),
    "blk.{}.ssm_a": log_of_rates,
    "blk.{}.ssm_dt": decay_bias,
    "blk.{}.ssm_conv1d": with_lone_axis,
    "blk.{}.ffn_gate_inp_shexp": with_lone_axis,
    "blk.{}.attn_qkv_gate": qkv_and_gate,
    "blk.{}.ssm_beta_alpha": strength_and_decay,
}

# The file has no limits on a picture's pixels. These are those of the published checkpoints.
PIXELS = {"shortest_edge": 256 * 256, "longest_edge": 4096 * 4096}
TOWER_KEYS = {
    "projection_dim": "out_hidden_size",
    "patch_size": "patch_size",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "depth",
    "attention.head_count": "num_heads",
    "spatial_merge_size": "spatial_merge_size",
}
TOWER_NAMES = {
    "v.patch_embd": "patch_embed.proj",
    "v.position_embd": "pos_embed",
    "v.blk.{}.ln1": "blocks.{}.norm1",
    "v.blk.{}.attn_qkv": "blocks.{}.attn.qkv",
    "v.blk.{}.attn_out": "blocks.{}.attn.proj",
    "v.blk.{}.ln2": "blocks.{}.norm2",
    "v.blk.{}.ffn_up": "blocks.{}.mlp.linear_fc1",
    "v.blk.{}.ffn_down": "blocks.{}.mlp.linear_fc2",
    "v.deepstack.{}.norm": "deepstack_merger_list.{}.norm",
    "v.deepstack.{}.fc1": "deepstack_merger_list.{}.linear_fc1",
    "v.deepstack.{}.fc2": "deepstack_merger_list.{}.linear_fc2",
    "v.post_ln": "merger.norm",
    "mm.0": "merger.linear_fc1",
    "mm.2": "merger.linear_fc2",
}
TOWER_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
# The converter cuts the patches' convolution into one for each of its two frames.
FRAMES = ("v.patch_embd.weight", "v.patch_embd.weight.1")


class Tower:
    """The file with `mmproj` in its name, presented as the configs and the tensors that it was made from."""

    projector: ClassVar[str] = "qwen3vl_merger"

    def __init__(self, metadata: Config) -> None:
        self.settings = keys_under(metadata, "clip.vision")
        marks = self.settings.items("is_deepstack_layers", bool, ())
        self.deepstack = [layer for layer, is_marked in enumerate(marks) if is_marked]

    def config(self) -> Config:
        values: dict[str, Any] = {key: self.settings.size(stored) for stored, key in TOWER_KEYS.items()}
        values["num_position_embeddings"] = (self.settings.size("image_size") // values["patch_size"]) ** 2
        return Config(values | {"deepstack_visual_indexes": self.deepstack, "dtype": "float16"}, self.settings.origin)

    def preprocessor_config(self) -> Config:
        colours = {key: self.settings.get(key, list) for key in ("image_mean", "image_std")}
        return Config(colours | {"size": PIXELS}, self.settings.origin)

    def original_tensors(self, stored: Tensors) -> Tensors:
        tensors = dict(stored)
        first, second = (tensors.get(name) for name in FRAMES)
        if first and second and first.spec == second.spec and len(first.spec.shape) == 4:
            outputs, colours, height, width = first.spec.shape
            spec = Spec((outputs, colours, len(FRAMES), height, width), first.spec.dtype)
            tensors[FRAMES[0]] = StoredTensor(spec, partial(_both_frames, first, second, spec))
            del tensors[FRAMES[1]]
        return {self._original_name(name): tensor for name, tensor in tensors.items()}

    def _original_name(self, stored_name: str) -> str:
        """Restore a tensor's name. One that the table lacks is kept, for the check against the plan to report."""
        module, _, kind = stored_name.rpartition(".")
        layers = [int(number) for number in TOWER_LAYER_NUMBER.findall(module)]
        if module.startswith("v.deepstack."):  # the file numbers these by their layers, and the original in turn
            layers = [self.deepstack.index(layer) if layer in self.deepstack else -1 for layer in layers]
        pattern = TOWER_NAMES.get(TOWER_LAYER_NUMBER.sub("{}", module), module)
        return f"model.visual.{pattern.format(*layers) if pattern != module else module}.{kind}"


def _both_frames(first: StoredTensor, second: StoredTensor, spec: Spec) -> Buffer:
    planes = spec.shape[0] * spec.shape[1]
    frames = [frame.buffer().owner.reshape(planes, -1) for frame in (first, second)]
    return Buffer(spec, np.stack(frames, axis=1).reshape(-1))


QWEN2 = Conversion({"model_type": "qwen2"}, DECODER_KEYS, DECODER_NAMES)
QWEN3 = Conversion({"model_type": "qwen3"}, DECODER_KEYS, QK_NORM_NAMES, switches=BIASES, derived_from=(POOLING,))
# llama.cpp always renormalises the shares, as every published model does, and the file does not say.
QWEN3_MOE = Conversion(
    {"model_type": "qwen3_moe", "norm_topk_prob": True},
    DECODER_KEYS | EXPERT_KEYS,
    QK_NORM_NAMES | ROUTED_NAMES,
    ROUTED_RESTORE,
    BIASES,
)
QWEN3_VL = Conversion(
    {"model_type": "qwen3_vl"},
    DECODER_KEYS,
    QK_NORM_NAMES,
    switches=BIASES,
    derive=qwen3_vl_config,
    derived_from=("rope.dimension_sections", "n_deepstack_layers"),
    tower=Tower,
)
QWEN3_VL_MOE = QWEN3_VL._replace(
    fixed={"model_type": "qwen3_vl_moe"}, keys=QWEN3_MOE.keys, names=QWEN3_MOE.names, restore=ROUTED_RESTORE
)
QWEN35 = Conversion(
    {"model_type": "qwen3_5", "tiled_value_heads": True},
    QWEN35_KEYS,
    QWEN35_NAMES,
    QWEN35_RESTORE,
    derive=qwen35_config,
    derived_from=QWEN35_DERIVED_FROM,
    tower=Tower,
)
QWEN35_MOE = QWEN35._replace(
    fixed={**QWEN35.fixed, "model_type": "qwen3_5_moe"},
    keys=QWEN35_MOE_KEYS,
    names=QWEN35_NAMES | ROUTED_NAMES,
    restore=QWEN35_RESTORE | ROUTED_RESTORE,
)
