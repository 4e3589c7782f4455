"""The configs of a single-file Stable Diffusion model, which has none, worked out from its tensors."""

import re
from typing import Any

from jiuzhang_cli.checkpoints.formats.spellings import numbers_in
from jiuzhang_cli.checkpoints.formats.stored import TensorFile, Tensors
from jiuzhang_cli.engine.plan import Shape
from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.families.stable_diffusion.clip import WRONG_END_TOKEN
from jiuzhang_cli.families.stable_diffusion.original_layout import TOKEN_EMBEDDING, DiffusionParts
from jiuzhang_cli.families.stable_diffusion.unet_config import SIZE_NUMBERS

# Shapes do not show how attention is divided into heads, so these are the published models' values.
HEAD_WIDTH = 64  # of every text encoder, and of the UNets of SD 2 and SDXL
SD1_UNET_HEADS = 8
# Nor do they show these, which are as SDXL was published.
XL_UNET = {"addition_embed_type": "text_time", "sample_size": 128}
XL_VAE = {"scaling_factor": 0.13025}
XL_SCHEDULER = {"_class_name": "EulerDiscreteScheduler", "timestep_spacing": "leading", "steps_offset": 1}


class InferredConfigs:
    """Works out a single file's configs from its tensors. `origin` names the file in messages."""

    def __init__(self, stored: TensorFile, parts: DiffusionParts, origin: str) -> None:
        self.stored = stored
        self.parts = parts
        self.origin = origin
        self.is_xl = bool(parts.text_encoder_2)
        # What a diffusers folder would hold in each file.
        self.by_file = {
            "model_index.json": self._pipeline,
            "unet/config.json": self._unet,
            "vae/config.json": self._vae,
            "text_encoder/config.json": self._text_encoder,
            "scheduler/scheduler_config.json": self._scheduler,
            "tokenizer/special_tokens_map.json": self._special_tokens,
        }
        if self.is_xl:
            self.by_file["text_encoder_2/config.json"] = self._text_encoder_2
            self.by_file["tokenizer_2/special_tokens_map.json"] = lambda: {"pad_token": "!"}

    def _pipeline(self) -> dict[str, Any]:
        name = "StableDiffusionXLPipeline" if self.is_xl else "StableDiffusionPipeline"
        return {"_class_name": name, "text_encoder": ["transformers", "CLIPTextModel"]}

    def _unet(self) -> dict[str, Any]:
        unet = self.parts.unet
        down = way_down(unet, self.origin)
        widths = down["block_out_channels"]
        has_mid_block = any(name.startswith("mid_block.") for name in unet)
        has_narrow_heads = self.parts.is_sd2 or self.is_xl
        return {
            **down,
            "out_channels": self._shape(unet, "conv_out.weight")[0],
            "up_block_types": [_block_type(unet, f"up_blocks.{block}", "UpBlock2D") for block in range(len(widths))],
            "mid_block_type": "UNetMidBlock2DCrossAttn" if has_mid_block else None,
            # Despite its name, this key holds the number of heads.
            "attention_head_dim": [width // HEAD_WIDTH for width in widths] if has_narrow_heads else SD1_UNET_HEADS,
            **(self._xl_unet() if self.is_xl else {}),
        }

    def _xl_unet(self) -> dict[str, Any]:
        added_width = self._shape(self.parts.unet, "add_embedding.linear_1.weight")[1]
        sizes_width = added_width - self._text_encoder_2()["projection_dim"]
        widths = {
            "projection_class_embeddings_input_dim": added_width,
            "addition_time_embed_dim": sizes_width // SIZE_NUMBERS,
        }
        return XL_UNET | widths

    def _vae(self) -> dict[str, Any]:
        vae = self.parts.vae
        blocks = range(len(numbers_in(vae, r"decoder\.up_blocks\.")))
        widths = [self._shape(vae, f"decoder.up_blocks.{block}.resnets.0.conv1.weight")[0] for block in blocks]
        # The config describes the encoder. The decoder mirrors it, with one more layer in each block.
        return {
            "latent_channels": self._shape(vae, "decoder.conv_in.weight")[1],
            "block_out_channels": widths[::-1],
            "layers_per_block": len(numbers_in(vae, r"decoder\.up_blocks\.0\.resnets\.")) - 1,
            **(XL_VAE if self.is_xl else {}),
        }

    def _text_encoder(self) -> dict[str, Any]:
        return self._clip(self.parts.text_encoder, "gelu" if self.parts.is_sd2 else "quick_gelu")

    def _text_encoder_2(self) -> dict[str, Any]:
        encoder = self.parts.text_encoder_2
        pooling = {"projection_dim": self._shape(encoder, "text_projection.weight")[0], "eos_token_id": WRONG_END_TOKEN}
        return self._clip(encoder, "gelu") | pooling

    def _clip(self, encoder: Tensors, activation: str) -> dict[str, Any]:
        vocabulary, width = self._shape(encoder, TOKEN_EMBEDDING)[:2]
        if width % HEAD_WIDTH:
            raise ModelError(
                f"{self.origin} has a text encoder of no known size, so its heads cannot be told. Pass `config`."
            )
        return {
            "vocab_size": vocabulary,
            "hidden_size": width,
            "intermediate_size": self._shape(encoder, "text_model.encoder.layers.0.mlp.fc1.weight")[0],
            "num_hidden_layers": len(numbers_in(encoder, r"text_model\.encoder\.layers\.")),
            "num_attention_heads": width // HEAD_WIDTH,
            "hidden_act": activation,
        }

    def _scheduler(self) -> dict[str, Any]:
        return {
            "beta_schedule": "scaled_linear",
            "beta_start": 0.00085,
            "beta_end": 0.012,
            "set_alpha_to_one": False,
            "prediction_type": self._prediction_type(),
            "larger_if_v_prediction": self.parts.is_sd2,
            **(XL_SCHEDULER if self.is_xl else {}),
        }

    def _prediction_type(self) -> str:
        """Read what the UNet predicts from the file's marks, since shapes cannot tell it.

        SD 1 and SDXL predict noise unless marked otherwise, but SD 2 came in both kinds.
        """
        recorded = self.stored.metadata.get("modelspec.prediction_type")
        if recorded == "v" or "v_pred" in self.stored.tensors:
            return "v_prediction"
        return recorded or ("unknown" if self.parts.is_sd2 else "epsilon")

    def _special_tokens(self) -> dict[str, Any]:
        return {"pad_token": "!"} if self.parts.is_sd2 else {}

    def _shape(self, tensors: Tensors, name: str) -> Shape:
        return shape_in(tensors, name, self.origin)


def way_down(tensors: Tensors, origin: str) -> dict[str, Any]:
    """Infer the config's keys for the first half of a UNet, which a ControlNet has too."""
    blocks = [f"down_blocks.{block}" for block in range(len(numbers_in(tensors, r"down_blocks\.")))]
    attending = [block for block in [*blocks, "mid_block"] if f"{block}.attentions.0.norm.weight" in tensors]
    # The smaller ControlNets for SDXL have transformers of no depth, which are only a norm and two projections.
    layers = {block: f"{block}.attentions.0.transformer_blocks." for block in attending}
    depths = {block: len(numbers_in(tensors, re.escape(start))) for block, start in layers.items()}
    if blocks and "mid_block" in depths:  # a config gives one depth for the last block and the middle
        depths.setdefault(blocks[-1], depths["mid_block"])
    values = {
        "in_channels": shape_in(tensors, "conv_in.weight", origin)[1],
        "block_out_channels": [shape_in(tensors, f"{block}.resnets.0.conv1.weight", origin)[0] for block in blocks],
        "layers_per_block": len(numbers_in(tensors, r"down_blocks\.0\.resnets\.")),
        "down_block_types": [_block_type(tensors, block, "DownBlock2D") for block in blocks],
        "transformer_layers_per_block": [depths.get(block, 1) for block in blocks],
    }
    if attending:
        projection = shape_in(tensors, f"{attending[0]}.attentions.0.proj_in.weight", origin)
        values["use_linear_projection"] = len(projection) == 2
    if deep := [block for block in attending if depths[block]]:
        values["cross_attention_dim"] = shape_in(tensors, f"{layers[deep[0]]}0.attn2.to_k.weight", origin)[1]
    return values


def shape_in(tensors: Tensors, name: str, origin: str) -> Shape:
    """Return the shape of a matrix or a convolution, and refuse a file that lacks it."""
    if name not in tensors:
        raise ModelError(f"{origin} is not a whole model. It lacks the tensor that diffusers calls {name}.")
    shape = tensors[name].spec.shape
    if len(shape) < 2:
        raise ModelError(f"{origin}: the tensor that diffusers calls {name} is misshapen, as {list(shape)}.")
    return shape


def _block_type(tensors: Tensors, block: str, plain_type: str) -> str:
    has_attention = f"{block}.attentions.0.norm.weight" in tensors
    return f"CrossAttn{plain_type}" if has_attention else plain_type
