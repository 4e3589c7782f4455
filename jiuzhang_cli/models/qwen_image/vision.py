"""Qwen3-VL's vision tower. Patches come in 2x2 groups, and each group leaves as one slot of the language model."""

from dataclasses import dataclass
from math import isqrt

from jiuzhang_cli.engine.builder import Builder, Scope, Value, call
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.models.config import MOST_LAYERS, Config, stored_dtype
from jiuzhang_cli.models.layers import layer_norm, linear, rope_frequencies, split

PATCH = 16
MERGE = 2
FRAMES = 2  # the tower was made for video, and sees a still twice
EPS = 1e-6


@dataclass(frozen=True)
class VisionTower:
    width: int
    inner: int
    depth: int
    head_width: int
    outputs: int
    table_side: int
    theta: float
    deepstack: tuple[int, ...]
    dtype: str

    weights = ("model.visual.*",)

    @classmethod
    def read(cls, config: Config) -> "VisionTower":
        config.insist(patch_size=PATCH, spatial_merge_size=MERGE, temporal_patch_size=FRAMES, in_channels=3)
        config.insist(hidden_act="gelu_pytorch_tanh")
        config.section("rope_parameters").insist(rope_type="axial")
        width, heads, depth = (
            config.size("hidden_size"),
            config.size("num_heads"),
            config.size("depth", most=MOST_LAYERS),
        )
        table, deepstack = (
            config.size("num_position_embeddings"),
            config.items("deepstack_visual_indexes", int, (8, 16, 24)),
        )
        if width % (4 * heads) or isqrt(table) ** 2 != table:
            raise config.fault("the vision tower's heads or position table have an impossible size")
        if list(deepstack) != [layer for layer in range(depth) if layer in deepstack]:
            raise config.fault("deepstack_visual_indexes must be layers of the tower, in order")
        return cls(
            width=width,
            inner=config.size("intermediate_size"),
            depth=depth,
            head_width=width // heads,
            outputs=config.size("out_hidden_size"),
            table_side=isqrt(table),
            theta=config.section("rope_parameters").positive("rope_theta", 1e4),
            deepstack=deepstack,
            dtype=stored_dtype(config),
        )

    def plan(self, patches: int) -> Plan:
        """One picture of up to this many patches. Output `level.0` is the last, and the DeepStack ones follow."""
        plan = Builder("vision", "text_encoder", self.dtype, patches=patches)
        w, stem = plan.root.model.visual, plan.root.model.visual.patch_embed.proj
        pixels = plan.input("patches", 1, "patches", 3 * FRAMES * PATCH**2)
        x = call("linear", pixels, stem.weight(self.width, 3, FRAMES, PATCH, PATCH), stem.bias(self.width), at=stem)
        table = w.pos_embed.weight(self.table_side**2, self.width)
        x = x + call("grid_sample", plan.input("places", 1, "patches", 2), table, at=w.pos_embed)
        frequencies = rope_frequencies(self.theta, self.head_width // 2)
        axes = (0,) * len(frequencies) + (1,) * len(frequencies)
        positions = plan.input("positions", 1, "patches", 2, dtype="int64")
        angles = call("sinusoids", positions, at=w.rotary_emb, frequencies=frequencies * 2, axes=axes)
        early: list[Value] = []
        for layer in range(self.depth):
            x = block(w.blocks[layer], x, angles, self)
            if layer in self.deepstack:
                merger = w.deepstack_merger_list[len(early)]
                early.append(project(merger, layer_norm(merger.norm, grouped(x), EPS), self))
        last = project(w.merger, grouped(layer_norm(w.merger.norm, x, EPS)), self)
        return plan.finish(**{f"level.{index}": value for index, value in enumerate([last, *early])})


def block(w: Scope, x: Value, angles: Value, c: VisionTower) -> Value:
    x = x + attention(w.attn, layer_norm(w.norm1, x, EPS), angles, c)
    return x + mlp(w.mlp, layer_norm(w.norm2, x, EPS), c.inner, c.width, "tanh")


def attention(w: Scope, x: Value, angles: Value, c: VisionTower) -> Value:
    q, k, v = split(linear(w.qkv, x, 3 * c.width, bias=True), 3)
    q, k = call("rope", q, angles, pairing="halves"), call("rope", k, angles, pairing="halves")
    return linear(w.proj, call("attention", q, k, v, at=w, head_width=c.head_width, segments=None), c.width, bias=True)


def mlp(w: Scope, x: Value, inner: int, outputs: int, approximate: str) -> Value:
    x = call("gelu", linear(w.linear_fc1, x, inner, bias=True), approximate=approximate)
    return linear(w.linear_fc2, x, outputs, bias=True)


def grouped(x: Value) -> Value:
    return call("merge_tokens", x, count=MERGE**2)


def project(w: Scope, x: Value, c: VisionTower) -> Value:
    return mlp(w, x, x.width, c.outputs, "none")
