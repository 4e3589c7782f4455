"""The vision tower, SigLIP2 NaFlex, and the aligner that makes its features as wide as the decoder."""

from dataclasses import dataclass
from math import isqrt

from jiuzhang_cli.engine.builder import Builder, call
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.models.attention_rules import unmasked
from jiuzhang_cli.models.config import MOST_LAYERS, Config, stored_dtype
from jiuzhang_cli.models.layers import gelu, layer_norm, linear, plain_mlp, tanh_gelu
from jiuzhang_cli.models.picture_layers import ClipBlock, clip_block

PATCH = 16  # pixels along one side of a patch
PATCH_VALUES = 3 * PATCH**2


@dataclass(frozen=True)
class VisionTower:
    width: int
    layers: int
    block: ClipBlock
    table_size: int  # the learned positions form a square, which is stretched over each picture
    tokens: int  # that every picture becomes. Those that its patches do not fill are padding.
    output_width: int
    dtype: str

    @classmethod
    def read(cls, config: Config) -> "VisionTower":
        """Read the tower's sections of the whole model's config."""
        tower = config.part("vit")
        tower.insist(patch_size=PATCH, num_channels=3, hidden_act="gelu_pytorch_tanh")
        processor = config.section("vit_processor")
        processor.insist(patch_size=PATCH, do_resize=True, resample=2, do_rescale=True, rescale_factor=1 / 255)
        processor.insist(do_normalize=True, image_mean=[0.5] * 3, image_std=[0.5] * 3)
        config.section("vit_aligner").insist(projector_type="mlp_gelu", depth=2)
        width = tower.size("hidden_size")
        heads = tower.size("num_attention_heads")
        table_size = tower.size("num_patches")
        if width % heads or isqrt(table_size) ** 2 != table_size:
            raise config.fault("vit needs a hidden_size that its heads divide, and a num_patches that is a square")
        eps = tower.positive("layer_norm_eps", 1e-6)
        return cls(
            width=width,
            layers=tower.size("num_hidden_layers", most=MOST_LAYERS),
            block=ClipBlock(tower.size("intermediate_size"), width // heads, tanh_gelu, eps),
            table_size=table_size,
            tokens=processor.size("max_num_patches"),
            output_width=config.size("hidden_size"),
            dtype=stored_dtype(tower),
        )

    def plan(self, down: int, across: int) -> Plan:
        """Plan the features of one picture of this many patches. The padding is never a key, but has features too."""
        plan = Builder("vision", "vision", self.dtype)
        w = plan.root.vision_model
        patches = plan.input("patches", 1, self.tokens, PATCH_VALUES)
        x = linear(w.embeddings.patch_embedding, patches, self.width, bias=True)
        table = w.embeddings.position_embedding.weight(self.table_size, self.width)
        x = x + call("stretch_table", table, height=down, width=across, tokens=self.tokens)
        for layer in range(self.layers):
            x = clip_block(w.encoder.layers[layer], x, unmasked, self.block, unpadded=down * across)
        x = layer_norm(w.post_layernorm, x, self.block.eps)
        aligner = plan.root.vision_aligner.layers
        return plan.finish(features=plain_mlp(aligner[0], aligner[2], x, self.output_width, self.output_width, gelu))
