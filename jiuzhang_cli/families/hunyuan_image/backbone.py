"""The decoder, as plans over the same blocks: for text, for a picture's prefix, and for one denoising step.

Only the tokens from the target's `<timestep>` on change between steps. So `prefix_plan` caches the keys and values of
all before them, and `step_plan` runs the rest, with one row and cache slot for each guidance branch. Time enters
only where latents become tokens and tokens velocities, and never inside the decoder.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from jiuzhang_cli.attention.rule import Segment
from jiuzhang_cli.engine.builder import Builder, Scope, Value, call
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.families.hunyuan.configs import hunyuan_moe
from jiuzhang_cli.models.attention_rules import AttentionRule, Cached, CachedImage, Prefixed, Segmented
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.decoder import AroundDecoder, Decoder, block, rotary
from jiuzhang_cli.models.experts import ExpertStorage
from jiuzhang_cli.models.layers import (
    DENOISER_PREFIX,
    DENOISER_STEP,
    conv,
    embedding,
    for_each_branch,
    gelu,
    linear,
    one_plus,
    plain_mlp,
    rms_norm,
    silu,
    slot_table,
    split,
    timestep_embedding,
)
from jiuzhang_cli.models.picture_layers import TIME_WIDTH, GroupNorm
from jiuzhang_cli.models.storage import Storage
from jiuzhang_cli.models.text import Sizes, spliced, text_plan, wanted_tokens

# The groups of tensors. All are in one set of files, so each part says which it leaves unread.
LAYERS = ("model.wte.weight", "model.layers.*")
TEXT_HEAD = ("model.ln_f.weight", "lm_head.weight")
LATENTS_IN = ("timestep_emb.*", "time_embed.*", "patch_embed.*")
LATENTS_OUT = ("time_embed_2.*", "final_layer.*")
DISTILLED = ("guidance_emb.*", "timestep_r_emb.*")
TOWER = ("vision_model.embeddings.*", "vision_model.encoder.*", "vision_model.post_layernorm.*", "vision_aligner.*")
VAE_ENCODER = ("vae.encoder.*",)
VAE_DECODER = ("vae.decoder.*",)
NEVER_READ = ("vision_model.head.*",)  # SigLIP2's pooling head

GROUPS = (LAYERS, TEXT_HEAD, LATENTS_IN, LATENTS_OUT, DISTILLED, TOWER, VAE_ENCODER, VAE_DECODER, NEVER_READ)


POSITION_AXES = 2  # y and x
# The publisher's code never reads these keys, which come from the config of its text models.
IGNORED_KEYS = ("rope_scaling", "routed_scaling_factor", "moe_drop_tokens", "vit_type")
FUSED_EXPERTS = ExpertStorage(("gate_and_up_proj", "down_proj"), "up_gate")

LatentShape = tuple[int, int, int]  # height, width, channels

group_norm = GroupNorm(groups=32, eps=1e-5)


def all_but(*read: tuple[str, ...]) -> tuple[str, ...]:
    """List the patterns of every group of tensors but these."""
    return tuple(pattern for group in GROUPS if group not in read for pattern in group)


@dataclass(frozen=True)
class Backbone(AroundDecoder):
    patch_inner: int  # the width between the latents and the tokens
    is_distilled: bool  # whether the guidance is a token, and not a second branch
    uses_meanflow: bool  # whether the next step's time is a token

    storage = Storage(unread=all_but(LAYERS, TEXT_HEAD))

    @classmethod
    def read(cls, config: Config) -> "Backbone":
        config.insist(
            cond_token_attn_type="joint_full", cond_image_type="vae_vit", rope_type="2d", img_proj_type="unet"
        )
        config.insist(patch_size=1, tie_word_embeddings=False, attention_bias=False, mlp_bias=False)
        known = config.with_values(**dict.fromkeys(IGNORED_KEYS))
        decoder = hunyuan_moe(known.with_aliases(attention_head_dim="head_dim"))
        experts = tuple(layer and layer._replace(storage=FUSED_EXPERTS) for layer in decoder.experts)
        return cls(
            decoder=replace(decoder, experts=experts, fused_projections=True),
            patch_inner=config.size("patch_embed_hidden_dim", 1024),
            is_distilled=config.get("cfg_distilled", bool, False),
            uses_meanflow=config.get("use_meanflow", bool, False),
        )

    @property
    def leading_tokens(self) -> dict[str, str]:
        """List the tokens between the target's size and its latents, each with the embedder of its number."""
        tokens = {"timestep": "timestep_emb"}
        if self.is_distilled:
            tokens["guidance"] = "guidance_emb"
        if self.uses_meanflow:
            tokens["timestep_r"] = "timestep_r_emb"
        return tokens

    def for_tensors(self, names: Collection[str]) -> "Backbone":
        return self

    def plan(self, sizes: Sizes) -> Plan:
        """Plan the writing of text. A spliced run is a picture, or the lone timestep token before one."""
        c = self.decoder
        plan, inputs = text_plan(sizes, c.dtype, POSITION_AXES)
        w = plan.root
        x = embedding(w.model.wte, inputs.ids, c.vocabulary, c.width)
        if sizes.is_spliced:
            x = spliced(w.model, x)
        attend = CachedImage(inputs.cache_rows) if sizes.is_spliced else Cached(inputs.cache_rows)
        x = layers(w.model, x, inputs.positions, attend, c)
        x = rms_norm(w.model.ln_f, wanted_tokens(w.model, x, inputs), c.eps)
        return plan.finish(logits=linear(w.lm_head, x, c.vocabulary))

    def prefix_plan(self, tokens: int, pictures: tuple[Segment, ...], slots: int) -> Plan:
        """Plan the filling of one of the cache's `slots`. The plan has no output."""
        c = self.decoder
        plan = Builder("prefix", "text", c.dtype, traits=DENOISER_PREFIX._replace(has_language_weights=True))
        w = plan.root
        table = slot_table(plan, 1, slots, tokens)
        x = embedding(w.model.wte, plan.input("ids", 1, tokens, dtype="int64"), c.vocabulary, c.width)
        if pictures:
            x = spliced(w.model, x)
        positions = plan.input("positions", 1, tokens, POSITION_AXES, dtype="int64")
        layers(w.model, x, positions, Segmented(pictures, table), c)
        return plan.finish()

    def step_plan(self, shape: LatentShape, prefix_tokens: int, slots: int) -> Plan:
        """Plan one denoising step, which gives the velocities after each slot's prefix.

        Each leading token is an input.
        """
        c = self.decoder
        plan = Builder("denoise", "text", c.dtype, traits=DENOISER_STEP._replace(has_language_weights=True))
        w = plan.root
        table = slot_table(plan, slots, slots, prefix_tokens)
        numbers = {token: plan.input(token, 1, 1, 1) for token in self.leading_tokens}
        leading = [embed_time(w[embedder], numbers[token], c.width) for token, embedder in self.leading_tokens.items()]
        picture = to_tokens(w, plan.input("latents", 1, *shape), numbers["timestep"], self.patch_inner, c.width)
        x = for_each_branch(call("concat", *leading, picture, at=w.model.sequence, axis=1), slots)
        positions = plan.input("positions", slots, x.shape[1], POSITION_AXES, dtype="int64")
        x = layers(w.model, x, positions, Prefixed(table, text=len(leading)), c)
        x = call("take", x, at=w.model.target, axis=1, start=len(leading), end=None)
        return plan.finish(velocity=to_velocity(w, x, numbers["timestep"], self.patch_inner, shape))

    def reference_plan(self, shape: LatentShape) -> Plan:
        """Plan the embedding of a reference picture's timestep token and latents. Its `timestep` is 0."""
        width = self.decoder.width
        plan = Builder("reference", "vision", self.decoder.dtype)
        w = plan.root
        time = plan.input("timestep", 1, 1, 1)
        tokens = to_tokens(w, plan.input("latents", 1, *shape), time, self.patch_inner, width)
        return plan.finish(time_token=embed_time(w.timestep_emb, time, width), tokens=tokens)


def layers(w: Scope, x: Value, positions: Value, attend: AttentionRule, c: Decoder) -> Value:
    """Apply the decoder's blocks. RoPE's frequencies turn with y and with x alternately."""
    axes = tuple(index % POSITION_AXES for index in range(len(c.frequencies)))
    angles = rotary(w, positions, c, axes)
    for layer in range(c.layers):
        x = block(w.layers[layer], x, angles, attend, c, layer)
    return x


def embed_time(w: Scope, time: Value, width: int) -> Value:
    return plain_mlp(w.mlp[0], w.mlp[2], timestep_embedding(w.sinusoids, time, TIME_WIDTH), width, width, gelu)


def to_tokens(w: Scope, latents: Value, time: Value, inner: int, width: int) -> Value:
    """Embed latents as a token for each latent pixel, row by row."""
    x = conv(w.patch_embed.model[0], latents, inner)
    x = timed_block(w.patch_embed.model[1], x, embed_time(w.time_embed, time, width), width)
    rows, down, across, _ = x.shape
    return call("reshape", x, shape=(rows, down * across, width))


def to_velocity(w: Scope, tokens: Value, time: Value, inner: int, shape: tuple[int, int, int]) -> Value:
    """Turn the decoder's tokens into velocities. `shape` is that of one picture's latents."""
    down, across, channels = shape
    x = call("reshape", tokens, at=w.final_layer.grid, shape=(tokens.shape[0], down, across, tokens.width))
    x = timed_block(w.final_layer.model[0], x, embed_time(w.time_embed_2, time, tokens.width), inner)
    head = w.final_layer.model[1]
    return conv(head[2], silu(group_norm(head[0], x)), channels)


def timed_block(w: Scope, x: Value, time: Value, channels: int) -> Value:
    """Apply a residual block in which the time scales and shifts each channel between the two convolutions."""
    scale, shift = split(linear(w.emb_layers[1], silu(time), 2 * channels, bias=True), 2)
    y = conv(w.in_layers[2], silu(group_norm(w.in_layers[0], x)), channels)
    y = group_norm(w.out_layers[0], y) * one_plus(scale) + shift
    shortcut = x if x.width == channels else conv(w.skip_connection, x, channels, size=1)
    return shortcut + conv(w.out_layers[3], silu(y), channels)
