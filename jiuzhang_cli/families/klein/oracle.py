"""klein in diffusers."""

from typing import Any

from torch import Tensor

from jiuzhang_cli.families.klein.files import FILES
from jiuzhang_cli.images.oracle import TransformerOracle


class KleinOracle(TransformerOracle):
    files = FILES
    text_encoder = "Qwen3ForCausalLM"
    transformer = "Flux2Transformer2DModel"
    vae = "AutoencoderKLFlux2"
    inpainting = "Flux2KleinInpaintPipeline"

    def vae_config(self, config: dict[str, Any], values: dict[str, Tensor]) -> dict[str, Any]:
        """Take the decoder's widths from the file, where it may be narrower."""
        depths = reversed(range(len(config["block_out_channels"])))
        widths = [len(values[f"decoder.up_blocks.{depth}.resnets.0.conv1.weight"]) for depth in depths]
        return config | {"decoder_block_out_channels": widths}
