"""FLUX.2's transformer. The sequence is the text, the picture and any references, and every token sees every other.

Double blocks have one set of weights for the text and another for the pictures. Single blocks treat all alike.
"""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from jiuzhang_cli.engine.builder import Builder, Scope, Value, call, named, with_longhand
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.models.attention_rules import unmasked
from jiuzhang_cli.models.config import LARGEST_SIZE, MOST_LAYERS, WIDEST_HEAD, Config, stored_dtype
from jiuzhang_cli.models.layers import DENOISER_STEP, linear, one_plus, rms_norm, silu, split, times
from jiuzhang_cli.models.picture_layers import TIME_WIDTH, embed_time, read_axis_widths, scaled_norm
from jiuzhang_cli.models.rotary import axial_rotary

POSITION_AXES = 4  # which reference, row, column, and place in the text


class Modulation(NamedTuple):
    """What the timestep does to a sublayer's input and output."""

    shift: Value
    scale: Value
    gate: Value


class Streams(NamedTuple):
    """One value for the text, and one for the pictures."""

    text: Value
    image: Value


@dataclass(frozen=True)
class Transformer:
    channels: int
    feature_width: int  # of the text encoder's output
    double_layers: int
    single_layers: int
    heads: int
    head_width: int
    inner: int  # the width inside an MLP
    rope_widths: tuple[int, ...]  # how much of a head each position axis turns
    rope_theta: float
    eps: float
    dtype: str

    # The klein pipeline never gives its transformer a guidance scale.
    unread = ("time_guidance_embed.guidance_embedder.*",)

    @classmethod
    def read(cls, config: Config) -> "Transformer":
        channels = config.size("in_channels", 128)
        head_width = config.size("attention_head_dim", 128, WIDEST_HEAD)
        config.insist(patch_size=1, out_channels=channels, timestep_guidance_channels=TIME_WIDTH)
        config.insist(quantization_config=None)
        heads = config.size("num_attention_heads", 48)
        inner = int(config.positive("mlp_ratio", 3.0) * (heads * head_width))
        if not 1 <= inner <= LARGEST_SIZE:
            raise config.fault(f"mlp_ratio gives an MLP that is {inner:.3g} wide, outside 1 to {LARGEST_SIZE}")
        return cls(
            channels=channels,
            feature_width=config.size("joint_attention_dim", 15360),
            double_layers=config.size("num_layers", 8, MOST_LAYERS),
            single_layers=config.size("num_single_layers", 48, MOST_LAYERS),
            heads=heads,
            head_width=head_width,
            inner=inner,
            rope_widths=read_axis_widths(config, (32,) * POSITION_AXES, head_width),
            rope_theta=config.positive("rope_theta", 2000.0),
            eps=config.positive("eps", 1e-6),
            dtype=stored_dtype(config, "bfloat16"),
        )

    @property
    def width(self) -> int:
        return self.heads * self.head_width

    def plan(self, text_tokens: int, tokens: int, reference_tokens: int) -> Plan:
        """Plan one denoising step, which gives the velocities of a picture of this many `tokens`."""
        plan = Builder("denoise", "transformer", self.dtype, traits=DENOISER_STEP)
        w = plan.root
        plan.prompt_tokens = text_tokens
        time = embed_time(w.time_guidance_embed, plan.input("time", 1, 1), self.width)
        for_text = modulate(w.double_stream_modulation_txt, time, sublayers=2)
        for_image = modulate(w.double_stream_modulation_img, time, sublayers=2)
        (single_modulation,) = modulate(w.single_stream_modulation, time, sublayers=1)
        positions = plan.input("positions", 1, text_tokens + tokens + reference_tokens, POSITION_AXES, dtype="int64")
        angles = axial_rotary(w.pos_embed, positions, self.rope_widths, self.rope_theta)

        pictures = plan.input("latents", 1, tokens, self.channels)
        if reference_tokens:
            pictures = call("concat", pictures, plan.input("references", 1, reference_tokens, self.channels), axis=1)
        streams = Streams(
            text=linear(w.context_embedder, plan.input("features", 1, text_tokens, self.feature_width), self.width),
            image=linear(w.x_embedder, pictures, self.width),
        )
        for layer in range(self.double_layers):
            streams = double_block(w.transformer_blocks[layer], streams, angles, for_text, for_image, self)
        x = call("concat", *streams, at=w.whole_sequence, axis=1)
        for layer in range(self.single_layers):
            x = single_block(w.single_transformer_blocks[layer], x, angles, single_modulation, self)

        x = call("take", x, axis=1, start=text_tokens, end=None)
        scale, shift = split(linear(w.norm_out.linear, time, 2 * self.width), 2)
        x = call("layer_norm", x, at=w.norm_out.norm, eps=self.eps) * one_plus(scale) + shift
        velocity = linear(w.proj_out, x, self.channels)
        if reference_tokens:
            velocity = call("take", velocity, axis=1, start=0, end=tokens)
        return plan.finish(velocity=velocity)


def modulate(w: Scope, time: Value, sublayers: int) -> list[Modulation]:
    """Turn the time into each sublayer's shift, scale and gate. One projection serves every block of a kind."""
    parts = split(linear(w.linear, time, 3 * sublayers * time.width), 3 * sublayers)
    shifts = parts[0::3]
    scales = parts[1::3]
    gates = parts[2::3]
    return list(map(Modulation, shifts, map(one_plus, scales), gates))


def modulated_norm(w: Scope, x: Value, modulation: Modulation, c: Transformer) -> Value:
    return scaled_norm(w, x, modulation.scale, c.eps) + modulation.shift


def double_block(
    w: Scope, x: Streams, angles: Value, for_text: list[Modulation], for_image: list[Modulation], c: Transformer
) -> Streams:
    normed = Streams(
        text=modulated_norm(w.norm1_context, x.text, for_text[0], c),
        image=modulated_norm(w.norm1, x.image, for_image[0], c),
    )
    mixed = joint_attention(w.attn, normed, angles, c)
    image_attended = for_image[0].gate * mixed.image
    image = x.image + image_attended
    image_fed = for_image[1].gate * mlp(w.ff, modulated_norm(w.norm2, image, for_image[1], c), c)
    image = image + image_fed
    text_attended = for_text[0].gate * mixed.text
    text = x.text + text_attended
    text_fed = for_text[1].gate * mlp(w.ff_context, modulated_norm(w.norm2_context, text, for_text[1], c), c)
    text = text + text_fed
    named("attention_out", text_attended, image_attended)
    named("mlp_out", text_fed, image_fed)
    named("residual", text, image)
    return Streams(text, image)


def joint_attention(w: Scope, x: Streams, angles: Value, c: Transformer) -> Streams:
    text_q = rms_norm(w.norm_added_q, linear(w.add_q_proj, x.text, c.width), c.eps, c.head_width)
    text_k = rms_norm(w.norm_added_k, linear(w.add_k_proj, x.text, c.width), c.eps, c.head_width)
    text_v = linear(w.add_v_proj, x.text, c.width)
    image_q = rms_norm(w.norm_q, linear(w.to_q, x.image, c.width), c.eps, c.head_width)
    image_k = rms_norm(w.norm_k, linear(w.to_k, x.image, c.width), c.eps, c.head_width)
    image_v = linear(w.to_v, x.image, c.width)
    q = call("concat", text_q, image_q, axis=1)
    k = call("concat", text_k, image_k, axis=1)
    v = call("concat", text_v, image_v, axis=1)
    mixed = attend(w, q, k, v, angles, c)
    text_tokens = x.text.shape[1]
    return Streams(
        text=linear(w.to_add_out, call("take", mixed, axis=1, start=0, end=text_tokens), c.width),
        image=linear(w.to_out[0], call("take", mixed, axis=1, start=text_tokens, end=None), c.width),
    )


def attend(w: Scope, q: Value, k: Value, v: Value, angles: Value, c: Transformer) -> Value:
    q = call("rope", q, angles, pairing="neighbours")
    k = call("rope", k, angles, pairing="neighbours")
    return named("heads", unmasked(w, q, k, v, c.head_width), head_width=c.head_width)


def mlp(w: Scope, x: Value, c: Transformer) -> Value:
    gate, up = split(linear(w.linear_in, x, 2 * c.inner), 2)
    return linear(w.linear_out, silu(gate) * up, c.width)


def single_block(w: Scope, x: Value, angles: Value, modulation: Modulation, c: Transformer) -> Value:
    """Run attention and the MLP side by side. One matrix leads into both, and one out of both."""
    normed = modulated_norm(w.norm, x, modulation, c)
    fused = linear(w.attn.to_qkv_mlp_proj, normed, 3 * c.width + 2 * c.inner)
    q, k, v, gate, up = cut(fused, [c.width, c.width, c.width, c.inner, c.inner])
    q = rms_norm(w.attn.norm_q, q, c.eps, c.head_width)
    k = rms_norm(w.attn.norm_k, k, c.eps, c.head_width)
    mixed = attend(w.attn, q, k, v, angles, c)
    hidden = silu(gate) * up

    def added(from_attention: Value, from_mlp: Value) -> Value:
        both = call("concat", from_attention, from_mlp, axis=-1)
        return modulation.gate * linear(w.attn.to_out, both, c.width)

    def one_at_a_time() -> Value:
        attended = named("attention_out", added(mixed, times(hidden, 0.0)))
        return x + attended + named("mlp_out", added(times(mixed, 0.0), hidden))

    return named("residual", with_longhand(x + added(mixed, hidden), one_at_a_time))


def cut(x: Value, widths: list[int]) -> list[Value]:
    """Cut the channels into runs of these widths."""
    return [call("take", x, axis=-1, start=start, end=end) for start, end in pairwise([0, *accumulate(widths)])]
