"""A ControlNet: a copy of the UNet's way down, which also sees a hint, and whose outputs are added to the UNet's."""

from dataclasses import dataclass

from jiuzhang_cli.engine.builder import Builder, call
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.families.stable_diffusion.unet import Unet, conditions_of, down, middle
from jiuzhang_cli.families.stable_diffusion.unet_config import MOST_RESOLUTIONS
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.layers import DENOISER_PREFIX, DENOISER_STEP, conv, for_each_branch, silu
from jiuzhang_cli.models.picture_layers import RGB, resnet

DOMAIN = "controlnet"
# A middle block of one residual block, and no attention.
PLAIN_MIDDLE = "UNetMidBlock2D"
DOWN_BLOCKS = ("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D")


@dataclass(frozen=True)
class ControlNet:
    body: Unet  # of which it has the embeddings, the way down and the middle
    hint_widths: tuple[int, ...]  # the hint's channels at each size, as it is halved
    takes_bgr: bool
    has_plain_middle: bool
    pools: bool  # whether each residual is averaged over the picture

    @classmethod
    def read(cls, config: Config) -> "ControlNet":
        kind = config.get("_class_name", str, "ControlNetModel")
        if "num_control_type" in config or kind == "ControlNetUnionModel":
            raise config.fault("a union ControlNet is not supported. Use one that takes a single kind of hint")
        if kind != "ControlNetModel" or "model_type" in config:
            kind = config.get("model_type", str, kind)
            raise config.fault(f"{kind[:60]} is not a ControlNet for Stable Diffusion")
        config.insist(conditioning_channels=RGB)
        hint_widths = config.items("conditioning_embedding_out_channels", int, (16, 32, 96, 256))
        if not 0 < len(hint_widths) <= MOST_RESOLUTIONS or min(hint_widths) < 1:
            raise config.unsupported("conditioning_embedding_out_channels")
        order = config.get("controlnet_conditioning_channel_order", str, "rgb")
        if order not in ("rgb", "bgr"):
            raise config.unsupported("controlnet_conditioning_channel_order")
        return cls(
            body=Unet.read(_as_unet(config)),
            hint_widths=hint_widths,
            takes_bgr=order == "bgr",
            has_plain_middle=config.get("mid_block_type", str, "") == PLAIN_MIDDLE,
            pools=config.get("global_pool_conditions", bool, False),
        )

    @property
    def scale(self) -> int:
        """Count the hint's pixels along one side of a latent pixel."""
        return 1 << (len(self.hint_widths) - 1)

    def misfit(self, unet: Unet, vae_scale: int) -> str | None:
        """Say how the ControlNet differs from a base model that it was not made for."""
        body = self.body
        pairs = {
            "the width of its prompt": (body.context_width, unet.context_width),
            "the width of its blocks": (body.widths, unet.widths),
            "its count of layers in a block": (body.layers, unet.layers),
            "its count of latent channels": (body.latent_channels, unet.latent_channels),
            "the width of its pooled prompt": (body.pooled_width, unet.pooled_width),
            "the scale of its latents": (self.scale, vae_scale),
        }
        return next((f"{name} is {own}, not {base}" for name, (own, base) in pairs.items() if own != base), None)

    def hint_plan(self, height: int, width: int) -> Plan:
        """Build the plan that shrinks a hint, with pixels from 0 to 1, to the size of the latents. It runs once."""
        plan = Builder("control_hint", DOMAIN, self.body.dtype, traits=DENOISER_PREFIX._replace(assists=True))
        w = plan.root.controlnet_cond_embedding
        x = silu(conv(w.conv_in, plan.input("image", 1, height, width, RGB), self.hint_widths[0]))
        for level, channels in enumerate(self.hint_widths[1:]):
            x = silu(conv(w.blocks[2 * level], x, x.width))
            x = silu(conv(w.blocks[2 * level + 1], x, channels, stride=2))
        return plan.finish(hint=conv(w.conv_out, x, self.body.widths[0]))

    def plan(self, height: int, width: int, branches: int, tokens: int, prompt_widths: tuple[int, ...]) -> Plan:
        """Build one step, which gives a residual for each of the UNet's skips, and a last one for its middle.

        It takes the UNet's own inputs, the shrunk `hint`, and a `weight` for each guidance branch.
        """
        body = self.body
        plan = Builder("control", DOMAIN, body.dtype, traits=DENOISER_STEP._replace(assists=True))
        w = plan.root
        conditions = conditions_of(plan, body, branches, tokens, prompt_widths)
        latents = plan.input("latents", 1, height, width, body.latent_channels)
        x = conv(w.conv_in, for_each_branch(latents, branches), body.widths[0])
        x = x + plan.input("hint", 1, height, width, x.width)
        skips = down(w.down_blocks, x, conditions, body)
        if self.has_plain_middle:
            x = resnet(w.mid_block.resnets[0], skips[-1], body.widths[-1], body.norm, conditions.time)
        else:
            x = middle(w.mid_block, skips[-1], conditions, body)
        layers = [*(w.controlnet_down_blocks[index] for index in range(len(skips))), w.controlnet_mid_block]
        residuals = [conv(layer, each, each.width, size=1) for layer, each in zip(layers, [*skips, x], strict=True)]
        if self.pools:
            residuals = [call("mean_of_pixels", residual) for residual in residuals]
        weight = plan.input("weight", branches, 1, 1, 1)
        return plan.finish(**{f"residuals.{index}": residual * weight for index, residual in enumerate(residuals)})

    def branch_weights(self, weight: float, branches: int) -> list[float]:
        """List the weight for each guidance branch. A ControlNet that pools steers only the prompt's."""
        return [weight, 0.0 if self.pools else weight][:branches]


def _as_unet(config: Config) -> Config:
    """Respell a ControlNet's config as that of the UNet whose first half it is."""
    down_blocks = config.items("down_block_types", str, DOWN_BLOCKS)
    middle_block = config.get("mid_block_type", str, PLAIN_MIDDLE)
    return config.with_aliases(num_attention_heads="attention_head_dim").with_values(
        num_attention_heads=None,
        down_block_types=list(down_blocks),
        up_block_types=["UpBlock2D"] * len(down_blocks),
        mid_block_type=None if middle_block == PLAIN_MIDDLE else middle_block,
        out_channels=config.size("in_channels", 4),
    )
