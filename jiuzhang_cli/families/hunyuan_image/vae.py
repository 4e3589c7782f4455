"""The autoencoder. It was made for video, so it takes a picture as four equal frames, and gives four back.

The frames lie one below the other in one pond. `frames` says how many there are.
"""

from dataclasses import dataclass

from jiuzhang_cli.engine.builder import Builder, Scope, Value, call
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.models.attention_rules import unmasked
from jiuzhang_cli.models.config import Config, stored_dtype
from jiuzhang_cli.models.layers import VAE, silu, split, times
from jiuzhang_cli.models.picture_layers import RGB, FoldOrder, GroupNorm, folded, unfolded

SCALE = 16  # image pixels along one side of a latent pixel
# At each level of the encoder. The decoder has them in reverse.
FRAMES = (4, 4, 4, 2, 1)
MOST_BLOCKS = 16
FOLD_ORDER: FoldOrder = "row column channel"
group_norm = GroupNorm(groups=32, eps=1e-6)


@dataclass(frozen=True)
class Vae:
    channels: int
    widths: tuple[int, ...]  # at each level of the encoder
    blocks: int  # at each level of the encoder. The decoder has one more.
    scaling: float  # brings the latents to about unit variance
    dtype: str

    @classmethod
    def read(cls, config: Config) -> "Vae":
        """Read the VAE's section of the whole model's config."""
        config.insist(vae_downsample_factor=[SCALE, SCALE])
        vae = config.section("vae")
        vae.insist(_class_name="AutoencoderKLConv3D", in_channels=RGB, out_channels=RGB, shift_factor=0)
        vae.insist(ffactor_spatial=SCALE, ffactor_temporal=FRAMES[0])
        vae.insist(downsample_match_channel=True, upsample_match_channel=True)
        widths = vae.items("block_out_channels", int)
        if len(widths) != len(FRAMES) or any(width < 1 or width % group_norm.groups for width in widths):
            raise vae.fault(f"block_out_channels must hold {len(FRAMES)} multiples of {group_norm.groups}")
        return cls(
            channels=vae.size("latent_channels"),
            widths=widths,
            blocks=vae.size("layers_per_block", most=MOST_BLOCKS),
            scaling=vae.positive("scaling_factor"),
            dtype=stored_dtype(config.with_aliases(vae_dtype="dtype")),
        )

    def encode_plan(self, height: int, width: int) -> Plan:
        """Plan the way from pixels in [-1, 1] to a draw from the posterior."""
        plan = Builder("vae_encode", "vae", self.dtype, traits=VAE)
        w = plan.root.vae.encoder
        image = plan.input("image", 1, height, width, RGB)
        x = conv(w.conv_in, call("concat", *[image] * FRAMES[0], axis=1), self.widths[0], FRAMES[0])
        for level, frames in enumerate(FRAMES):
            for index in range(self.blocks):
                x = block(w.down[level].block[index], x, frames)
            if level + 1 < len(FRAMES):
                x = downsample(w.down[level].downsample, x, self.widths[level + 1], frames, FRAMES[level + 1])
        x = middle(w.mid, x)
        moments = conv(w.conv_out, silu(group_norm(w.norm_out, x)), 2 * self.channels, frames=1)
        moments = moments + averaged(x, moments.width)
        x = call("gaussian", moments, plan.input("draw", 1, height // SCALE, width // SCALE, self.channels))
        return plan.finish(latents=times(x, self.scaling))

    def decode_plan(self, height: int, width: int) -> Plan:
        """Plan the way from latents of this height and width to the last frame's pixels, in about [-1, 1]."""
        plan = Builder("vae_decode", "vae", self.dtype, traits=VAE)
        w = plan.root.vae.decoder
        widths = self.widths[::-1]
        frame_counts = FRAMES[::-1]
        latents = plan.input("latents", 1, height, width, self.channels)
        x = times(latents, 1 / self.scaling)
        x = middle(w.mid, repeated(x, widths[0]) + conv(w.conv_in, x, widths[0], frames=1))
        for level, frames in enumerate(frame_counts):
            for index in range(self.blocks + 1):
                x = block(w.up[level].block[index], x, frames)
            if level + 1 < len(FRAMES):
                x = upsample(w.up[level].upsample, x, widths[level + 1], frames, frame_counts[level + 1])
        x = conv(w.conv_out, silu(group_norm(w.norm_out, x)), RGB, FRAMES[0])
        return plan.finish(image=call("take", x, axis=1, start=-height * SCALE, end=None))


def conv(w: Scope, x: Value, outputs: int, frames: int) -> Value:
    return call("conv3d", x, w.weight(outputs, x.width, 3, 3, 3), w.bias(outputs), at=w, frames=frames)


def block(w: Scope, x: Value, frames: int) -> Value:
    y = conv(w.conv1, silu(group_norm(w.norm1, x)), x.width, frames)
    return x + conv(w.conv2, silu(group_norm(w.norm2, y)), x.width, frames)


def middle(w: Scope, x: Value) -> Value:
    x = block(w.block_1, x, frames=1)
    x = x + attention(w.attn_1, x)
    return block(w.block_2, x, frames=1)


def attention(w: Scope, x: Value) -> Value:
    """Attend with one head, in which every pixel sees every other."""
    x = group_norm(w.norm, x)
    q, k, v = (pointwise(w[name], x) for name in "qkv")
    return pointwise(w.proj_out, unmasked(w, q, k, v, head_width=x.width))


def pointwise(w: Scope, x: Value) -> Value:
    return call("linear", x, w.weight(x.width, x.width, 1, 1, 1), w.bias(x.width), at=w)


def downsample(w: Scope, x: Value, channels: int, frames: int, next_frames: int) -> Value:
    """Halve the sides, and perhaps the frames."""
    places = 4 * frames // next_frames
    shortcut = averaged(into_channels(x, frames, next_frames), channels)
    return shortcut + into_channels(conv(w.conv, x, channels // places, frames), frames, next_frames)


def upsample(w: Scope, x: Value, channels: int, frames: int, next_frames: int) -> Value:
    """Double the sides, and perhaps the frames."""
    folded_width = channels * 4 * next_frames // frames
    return out_of_channels(repeated(x, folded_width) + conv(w.conv, x, folded_width, frames), frames, next_frames)


def into_channels(x: Value, frames: int, next_frames: int) -> Value:
    """Move each 2x2 square of pixels into the channels, and then each pair of frames if they are to halve."""
    x = folded(x, 2, FOLD_ORDER)
    if next_frames == frames:
        return x
    each = frames_of(x, frames)
    pairs = [call("concat", *each[first : first + 2], axis=-1) for first in range(0, frames, 2)]
    return call("concat", *pairs, axis=1)


def out_of_channels(x: Value, frames: int, next_frames: int) -> Value:
    """Undo `into_channels`."""
    if next_frames != frames:
        x = call("concat", *[half for frame in frames_of(x, frames) for half in split(frame, 2)], axis=1)
    return unfolded(x, 2, FOLD_ORDER)


def frames_of(x: Value, frames: int) -> list[Value]:
    height = x.shape[1] // frames
    return [call("take", x, axis=1, start=top, end=top + height) for top in range(0, x.shape[1], height)]


def averaged(x: Value, channels: int) -> Value:
    """Narrow `x` by averaging neighbouring channels."""
    return call("pool", x, factor=1, sources=tuple(range(x.width)), channels=channels)


def repeated(x: Value, channels: int) -> Value:
    """Widen `x` by copies of each channel, side by side."""
    return call("spread", x, factor=1, sources=tuple(index * x.width // channels for index in range(channels)))
