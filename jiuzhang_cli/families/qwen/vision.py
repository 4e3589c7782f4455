"""Qwen3-VL's vision tower, which Qwen3.5 has too.

Patches come in 2x2 groups, and each group leaves as one token of the language model.
"""

from dataclasses import dataclass
from math import isqrt

from jiuzhang_cli.engine.builder import Builder, Scope, Value, call, named
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.models.attention_rules import unmasked
from jiuzhang_cli.models.config import MOST_LAYERS, Config, stored_dtype
from jiuzhang_cli.models.layers import gelu, layer_norm, linear, plain_mlp, split, tanh_gelu
from jiuzhang_cli.models.rotary import axial_rotary, rope_section, rope_theta

PATCH = 16  # pixels along one side of a patch
MERGE = 2  # patches along one side of a group
FRAMES = 2  # the tower was made for video, and sees a still twice
EPS = 1e-6


@dataclass(frozen=True)
class VisionTower:
    width: int
    inner: int  # the width inside the MLP
    layers: int
    head_width: int
    output_width: int
    table_side: int  # the learned positions form a square, which is stretched over each picture
    theta: float
    deepstack: tuple[int, ...]  # the layers whose features also go to the language model
    dtype: str

    weights = ("model.visual.*",)

    @classmethod
    def read(cls, config: Config) -> "VisionTower":
        config.insist(patch_size=PATCH, spatial_merge_size=MERGE, temporal_patch_size=FRAMES, in_channels=3)
        config.insist(hidden_act="gelu_pytorch_tanh")
        config.insist(num_attention_heads=None, num_hidden_layers=None)  # transformers' other names for two keys below
        rope_section(config).insist(rope_type="axial", type="axial")
        width = config.size("hidden_size", 1152)
        heads = config.size("num_heads", 16)
        layers = config.size("depth", 27, MOST_LAYERS)
        table_size = config.size("num_position_embeddings", 2304)
        deepstack = config.items("deepstack_visual_indexes", int, (8, 16, 24))
        if width % (4 * heads):
            raise config.fault("the vision tower's hidden_size must be a multiple of 4 times its num_heads")
        if isqrt(table_size) ** 2 != table_size:
            raise config.fault("num_position_embeddings must be a square")
        if list(deepstack) != [layer for layer in range(layers) if layer in deepstack]:
            raise config.fault("deepstack_visual_indexes must be layers of the tower, in order")
        return cls(
            width=width,
            inner=config.size("intermediate_size", 4304),
            layers=layers,
            head_width=width // heads,
            output_width=config.size("out_hidden_size", 3584),
            table_side=isqrt(table_size),
            theta=rope_theta(config),
            deepstack=deepstack,
            dtype=stored_dtype(config),
        )

    def plan(self, patches: int) -> Plan:
        """Build the plan for one picture of up to this many patches.

        Output `level.0` is the final one, and the DeepStack ones follow.
        """
        plan = Builder("vision", "text_encoder", self.dtype, patches=patches)
        w = plan.root.model.visual
        x = embed_patches(w.patch_embed.proj, plan.input("patches", 1, "patches", 3 * FRAMES * PATCH**2), self)
        table = w.pos_embed.weight(self.table_side**2, self.width)
        x = x + call("grid_sample", plan.input("places", 1, "patches", 2), table, at=w.pos_embed)
        angles = rotary(w.rotary_emb, plan.input("positions", 1, "patches", 2, dtype="int64"), self)
        early: list[Value] = []
        for layer in range(self.layers):
            x = block(w.blocks[layer], x, angles, self)
            if layer in self.deepstack:
                merger = w.deepstack_merger_list[len(early)]
                early.append(project(merger, layer_norm(merger.norm, grouped(x), EPS), self))
        final = project(w.merger, grouped(layer_norm(w.merger.norm, x, EPS)), self)
        return plan.finish(**{f"level.{index}": features for index, features in enumerate([final, *early])})


def embed_patches(w: Scope, pixels: Value, c: VisionTower) -> Value:
    """Embed each patch with one product, which is what the checkpoint's strided convolution comes to."""
    return call("linear", pixels, w.weight(c.width, 3, FRAMES, PATCH, PATCH), w.bias(c.width), at=w)


def rotary(w: Scope, positions: Value, c: VisionTower) -> Value:
    """Compute RoPE's cosines and sines. A patch's row turns half of each head, and its column the other half."""
    return axial_rotary(w, positions, (c.head_width // 2, c.head_width // 2), c.theta)


def block(w: Scope, x: Value, angles: Value, c: VisionTower) -> Value:
    x = x + named("attention_out", attention(w.attn, layer_norm(w.norm1, x, EPS), angles, c))
    fed = plain_mlp(w.mlp.linear_fc1, w.mlp.linear_fc2, layer_norm(w.norm2, x, EPS), c.inner, c.width, tanh_gelu)
    return named("residual", x + named("mlp_out", fed))


def attention(w: Scope, x: Value, angles: Value, c: VisionTower) -> Value:
    q, k, v = split(linear(w.qkv, x, 3 * c.width, bias=True), 3)
    q = call("rope", q, angles, pairing="halves")
    k = call("rope", k, angles, pairing="halves")
    mixed = named("heads", unmasked(w, q, k, v, c.head_width), head_width=c.head_width)
    return linear(w.proj, mixed, c.width, bias=True)


def grouped(x: Value) -> Value:
    return call("merge_tokens", x, count=MERGE**2)


def project(w: Scope, x: Value, c: VisionTower) -> Value:
    """Turn a group of patches into one token of the language model."""
    return plain_mlp(w.linear_fc1, w.linear_fc2, x, x.width, c.output_width, gelu)
