"""Z-Image's networks: Qwen3 as a text encoder, and a transformer with one stream.

The prompt and the picture are each padded with a learned token, and refined by a few blocks of their own. They then
form one sequence, the picture first, in which every token sees every other.
"""

from dataclasses import dataclass
from typing import NamedTuple

from jiuzhang_cli.engine.builder import Builder, Scope, Value, call, named
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.families.qwen.configs import qwen3
from jiuzhang_cli.models import decoder
from jiuzhang_cli.models.attention_rules import Segmented, unmasked
from jiuzhang_cli.models.config import MOST_LAYERS, WIDEST_HEAD, Config, stored_dtype
from jiuzhang_cli.models.layers import (
    DENOISER_PREFIX,
    DENOISER_STEP,
    embedding,
    gated_mlp,
    linear,
    one_plus,
    plain_mlp,
    rms_norm,
    silu,
    split,
    times,
    timestep_embedding,
)
from jiuzhang_cli.models.picture_layers import (
    TIME_WIDTH,
    FoldOrder,
    Grid,
    folded,
    read_axis_widths,
    scaled_norm,
    unfolded,
)
from jiuzhang_cli.models.rotary import axial_rotary

PATCH = 2  # latent pixels along one side of a token
PATCH_ORDER: FoldOrder = "row column channel"
PATCH_KEY = "2-1"  # under which the checkpoint keeps the layers for that size of patch
TOKEN_MULTIPLE = 32  # of the prompt's and the picture's padded lengths
POSITION_AXES = 3  # place in the text, row and column
LAST_TIMESTEP = 1000
TIME_INNER = 1024
QK_EPS = 1e-5
FINAL_EPS = 1e-6

PREFIX = DENOISER_PREFIX._replace(needs_range=True)
STEP = DENOISER_STEP._replace(needs_range=True)


def padded(tokens: int) -> int:
    return tokens + -tokens % TOKEN_MULTIPLE


@dataclass(frozen=True)
class TextEncoder:
    """The language model that reads the prompt. It gives the states before its last layer, with no norm."""

    decoder: decoder.Decoder

    @classmethod
    def read(cls, config: Config) -> "TextEncoder":
        config.insist(model_type="qwen3", use_sliding_window=False)
        encoder = cls(qwen3(config))
        if not encoder.depth:
            raise config.fault("num_hidden_layers must be above 1")
        return encoder

    @property
    def depth(self) -> int:
        return self.decoder.layers - 1

    @property
    def unread(self) -> tuple[str, ...]:
        return (f"model.layers.{self.depth}.*", "model.norm.weight", "lm_head.weight")

    def plan(self, most_tokens: int) -> Plan:
        c = self.decoder
        plan = Builder("text_encoder", "text_encoder", c.dtype, tokens=most_tokens)
        w = plan.root.model
        x = embedding(w.embed_tokens, plan.input("ids", 1, "tokens", dtype="int64"), c.vocabulary, c.width)
        angles = decoder.rotary(w, plan.input("positions", 1, "tokens", 1, dtype="int64"), c)
        for layer in range(self.depth):
            x = decoder.block(w.layers[layer], x, angles, Segmented(), c, layer)
        return plan.finish(features=x)


@dataclass(frozen=True)
class Transformer:
    channels: int  # of a latent pixel
    feature_width: int  # of the text encoder's output
    width: int
    heads: int
    layers: int
    refiner_layers: int  # for the prompt, and as many for the picture
    rope_widths: tuple[int, ...]  # how much of a head each position axis turns
    rope_theta: float
    time_scale: float
    eps: float
    dtype: str

    # Some single files have this from Lumina, the model that Z-Image descends from.
    unread = ("norm_final.weight",)

    @classmethod
    def read(cls, config: Config) -> "Transformer":
        width = config.size("dim", 3840)
        heads = config.size("n_heads", 30)
        if width % heads or width // heads > WIDEST_HEAD:
            raise config.fault(f"n_heads must split dim into equal heads that are at most {WIDEST_HEAD} wide")
        config.insist(all_patch_size=[PATCH], all_f_patch_size=[1], n_kv_heads=heads, qk_norm=True)
        config.insist(siglip_feat_dim=None, quantization_config=None)
        return cls(
            channels=config.size("in_channels", 16),
            feature_width=config.size("cap_feat_dim", 2560),
            width=width,
            heads=heads,
            layers=config.size("n_layers", 30, MOST_LAYERS),
            refiner_layers=config.size("n_refiner_layers", 2, MOST_LAYERS),
            rope_widths=read_axis_widths(config, (32, 48, 48), width // heads, key="axes_dims"),
            rope_theta=config.positive("rope_theta", 256.0),
            time_scale=config.positive("t_scale", 1000.0),
            eps=config.positive("norm_eps", 1e-5),
            dtype=stored_dtype(config),
        )

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    @property
    def inner(self) -> int:
        """Give the width inside an MLP."""
        return int(self.width / 3 * 8)

    def prefix_plan(self, text_tokens: int) -> Plan:
        """Refine a prompt whose padded length is `text_tokens`. The timestep has no part in this, so it runs once."""
        plan = Builder("prefix", "transformer", self.dtype, traits=PREFIX, tokens=text_tokens)
        w = plan.root
        angles = self._angles(w.rope_embedder, plan.input("positions", 1, text_tokens, POSITION_AXES, dtype="int64"))
        x = rms_norm(w.cap_embedder[0], plan.input("features", 1, "tokens", self.feature_width), self.eps)
        x = pad(w.cap_pad_token, linear(w.cap_embedder[1], x, self.width, bias=True))
        for layer in range(self.refiner_layers):
            x = text_block(w.context_refiner[layer], x, angles, self)
        return plan.finish(text=x)

    def step_plan(self, text_tokens: int, grid: Grid) -> Plan:
        """Predict the velocities of a picture that is this `grid` of tokens. Its latents lie a line at a time."""
        plan = Builder("denoise", "transformer", self.dtype, traits=STEP)
        w = plan.root
        rows, columns = grid
        picture_tokens = padded(rows * columns)
        time = self._embedded_time(w.t_embedder, plan.input("time", 1, 1))
        positions = plan.input("positions", 1, picture_tokens + text_tokens, POSITION_AXES, dtype="int64")
        angles = self._angles(w.rope_embedder, positions)
        picture_angles = call("take", angles, axis=1, start=0, end=picture_tokens)

        x = as_patches(plan.input("latents", 1, rows * columns * PATCH**2, self.channels), grid)
        x = pad(w.x_pad_token, linear(w.all_x_embedder[PATCH_KEY], x, self.width, bias=True))
        for layer in range(self.refiner_layers):
            x = block(w.noise_refiner[layer], x, picture_angles, time, self).residual
        x = call("concat", x, plan.input("text", 1, text_tokens, self.width), at=w.whole_sequence, axis=1)
        for layer in range(self.layers):
            x = with_landmarks(block(w.layers[layer], x, angles, time, self), self)

        x = final_layer(w.all_final_layer[PATCH_KEY], x, time, self)
        x = call("take", x, axis=1, start=0, end=rows * columns)
        # The network points from the noise to the picture, and a flow's velocity the other way.
        return plan.finish(velocity=times(as_pixels(x, grid), -1.0))

    def _angles(self, w: Scope, positions: Value) -> Value:
        return axial_rotary(w, positions, self.rope_widths, self.rope_theta)

    def _embedded_time(self, w: Scope, timestep: Value) -> Value:
        """Embed a timestep that runs from 1000 to 0. The network's own time runs up from 0."""
        elapsed = call("affine", timestep, scale=(-self.time_scale / LAST_TIMESTEP,), shift=(self.time_scale,))
        x = timestep_embedding(w.sinusoids, elapsed, TIME_WIDTH)
        return plain_mlp(w.mlp[0], w.mlp[2], x, TIME_INNER, min(self.width, TIME_WIDTH), silu)


class BlockValues(NamedTuple):
    heads: Value
    attention_out: Value
    mlp_out: Value
    residual: Value


def block(w: Scope, x: Value, angles: Value, time: Value, c: Transformer) -> BlockValues:
    """Add attention and then an MLP. The timestep scales what goes into each, and gates what comes out."""
    modulation = linear(w.adaLN_modulation[0], time, 4 * c.width, bias=True)
    attention_scale, attention_gate, mlp_scale, mlp_gate = split(modulation, 4)
    heads = attention(w.attention, rms_norm(w.attention_norm1, x, c.eps) * one_plus(attention_scale), angles, c)
    attended = call("tanh", attention_gate) * attention_output(w, heads, c)
    x = x + attended
    fed = call("tanh", mlp_gate) * mlp(w, rms_norm(w.ffn_norm1, x, c.eps) * one_plus(mlp_scale), c)
    return BlockValues(heads, attended, fed, x + fed)


def text_block(w: Scope, x: Value, angles: Value, c: Transformer) -> Value:
    x = x + attention_output(w, attention(w.attention, rms_norm(w.attention_norm1, x, c.eps), angles, c), c)
    return x + mlp(w, rms_norm(w.ffn_norm1, x, c.eps), c)


def with_landmarks(values: BlockValues, c: Transformer) -> Value:
    """Name a main block's values, and return its residual. Refiners have none, so layer N is the checkpoint's too."""
    named("heads", values.heads, head_width=c.head_width)
    named("attention_out", values.attention_out)
    named("mlp_out", values.mlp_out)
    return named("residual", values.residual)


def attention(w: Scope, x: Value, angles: Value, c: Transformer) -> Value:
    q = rms_norm(w.norm_q, linear(w.to_q, x, c.width), QK_EPS, c.head_width)
    k = rms_norm(w.norm_k, linear(w.to_k, x, c.width), QK_EPS, c.head_width)
    v = linear(w.to_v, x, c.width)
    q = call("rope", q, angles, pairing="neighbours")
    k = call("rope", k, angles, pairing="neighbours")
    return unmasked(w, q, k, v, c.head_width)


def attention_output(w: Scope, heads: Value, c: Transformer) -> Value:
    return rms_norm(w.attention_norm2, linear(w.attention.to_out[0], heads, c.width), c.eps)


def mlp(w: Scope, x: Value, c: Transformer) -> Value:
    fed = gated_mlp(gate=w.feed_forward.w1, up=w.feed_forward.w3, down=w.feed_forward.w2, x=x, inner=c.inner)
    return rms_norm(w.ffn_norm2, fed, c.eps)


def final_layer(w: Scope, x: Value, time: Value, c: Transformer) -> Value:
    scale = one_plus(linear(w.adaLN_modulation[1], silu(time), c.width, bias=True))
    return linear(w.linear, scaled_norm(w.norm_final, x, scale, FINAL_EPS), PATCH**2 * c.channels, bias=True)


def pad(token: Scope, x: Value) -> Value:
    return call("pad_tokens", x, token(1, x.width), multiple=TOKEN_MULTIPLE)


def as_patches(pixels: Value, grid: Grid) -> Value:
    rows, columns = grid
    x = call("reshape", pixels, shape=(1, PATCH * rows, PATCH * columns, pixels.width))
    x = folded(x, PATCH, PATCH_ORDER)
    return call("reshape", x, shape=(1, rows * columns, x.width))


def as_pixels(patches: Value, grid: Grid) -> Value:
    rows, columns = grid
    x = unfolded(call("reshape", patches, shape=(1, rows, columns, patches.width)), PATCH, PATCH_ORDER)
    return call("reshape", x, shape=(1, rows * columns * PATCH**2, x.width))
