"""The KL autoencoder, whose latents are then folded 2x2 into channels and standardised."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from jiuzhang_cli.engine.builder import Builder, Scope, Value, call
from jiuzhang_cli.engine.plan import Plan, Shape
from jiuzhang_cli.models.autoencoder import Vae, decode, encode
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.layers import VAE
from jiuzhang_cli.models.picture_layers import RGB, FoldOrder, folded, unfolded

FOLD = 2
FOLD_ORDER: FoldOrder = "channel row column"


@dataclass(frozen=True)
class FoldedVae:
    encoder: Vae
    decoder: Vae  # which may be narrower
    eps: float

    unread = ("bn.num_batches_tracked",)

    @classmethod
    def read(cls, config: Config) -> "FoldedVae":
        config.insist(_class_name="AutoencoderKLFlux2", patch_size=[FOLD, FOLD])
        config = config.over(block_out_channels=[128, 256, 512, 512], latent_channels=32, layers_per_block=2)
        plain = config.with_values(_class_name=None)
        encoder = Vae.read(plain)
        decoder = Vae.read(plain.with_aliases(decoder_block_out_channels="block_out_channels"))
        return cls(encoder, decoder, config.positive("batch_norm_eps", 1e-4))

    def with_widths_of(self, shapes: Mapping[str, Shape]) -> "FoldedVae":
        """Take each block's width from the tensors of a file, whose decoder may be narrower than the config's."""

        def sized(vae: Vae, blocks: list[str]) -> Vae:
            stored = [shapes.get(f"{block}.resnets.0.conv1.weight", ()) for block in blocks]
            widths = [shape[0] if shape else width for shape, width in zip(stored, vae.widths, strict=True)]
            is_usable = all(width > 0 and width % vae.norm.groups == 0 for width in widths)
            return replace(vae, widths=tuple(widths)) if is_usable else vae  # and the loader names what does not fit

        encoder_blocks = [f"encoder.down_blocks.{depth}" for depth in range(len(self.encoder.widths))]
        decoder_blocks = [f"decoder.up_blocks.{depth}" for depth in reversed(range(len(self.decoder.widths)))]
        return replace(self, encoder=sized(self.encoder, encoder_blocks), decoder=sized(self.decoder, decoder_blocks))

    @property
    def channels(self) -> int:
        return FOLD**2 * self.encoder.channels

    @property
    def scale(self) -> int:
        """Count the picture's pixels along one side of a token."""
        return FOLD * self.encoder.scale

    def encode_plan(self, height: int, width: int) -> Plan:
        """Plan the way from pixels in [-1, 1] to the posterior's mean."""
        plan = Builder("vae_encode", "vae", traits=VAE)
        moments = encode(plan.root, plan.input("image", 1, height, width, RGB), self.encoder)
        mean = call("take", moments, axis=-1, start=0, end=self.encoder.channels)
        return plan.finish(latents=self._standardise(plan.root.bn, folded(mean, FOLD, FOLD_ORDER), inverse=False))

    def decode_plan(self, height: int, width: int) -> Plan:
        """Plan the way from a grid of tokens of this height and width to pixels in about [-1, 1]."""
        plan = Builder("vae_decode", "vae", traits=VAE)
        x = self._standardise(plan.root.bn, plan.input("latents", 1, height, width, self.channels), inverse=True)
        return plan.finish(image=decode(plan.root, unfolded(x, FOLD, FOLD_ORDER), self.decoder))

    def _standardise(self, w: Scope, x: Value, inverse: bool) -> Value:
        return call("standardise", x, w.running_mean(x.width), w.running_var(x.width), eps=self.eps, inverse=inverse)
