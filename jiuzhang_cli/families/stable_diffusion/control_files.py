"""Finding a request's ControlNet: a folder, a hub repository, or a single file in diffusers' or the original layout."""

from collections.abc import Callable, Sequence
from glob import escape
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from jiuzhang_cli.checkpoints.formats.spellings import COMFY_PREFIX, Rule, numbers_in, respelled
from jiuzhang_cli.checkpoints.formats.stored import Tensors
from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.checkpoints.sources.locate import locate_network
from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.weight_files import DIFFUSERS_NAME
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.errors import ModelError, Note
from jiuzhang_cli.families.stable_diffusion.controlnet import PLAIN_MIDDLE, ControlNet
from jiuzhang_cli.families.stable_diffusion.inferred_configs import shape_in, way_down
from jiuzhang_cli.families.stable_diffusion.original_layout import layers_per_block
from jiuzhang_cli.families.stable_diffusion.spellings import original_unet_name
from jiuzhang_cli.families.stable_diffusion.unet import Unet
from jiuzhang_cli.models.config import Config

PREFIX = "control_model."
HINT = "controlnet_cond_embedding"
# The starts of tensors' names that mark a kind of file which is not supported.
UNSUPPORTED_MARKS = {
    "task_embedding": "a union ControlNet",
    "lora_controlnet": "a Control-LoRA",
    "lllite_": "a ControlNet-LLLite",
    "difference": "a ControlNet's difference from its base model",
}
# Shapes do not show that a ControlNet averages its residuals. The published one that does has this in its name.
POOLING_NAME = "shuffle"
PUBLISHED_NUMBER_WIDTH = 256  # in SDXL's embedding of a size


class ControlFiles(NamedTuple):
    name: str
    source: Source
    config: Config
    rename: Callable[[str], str] = str
    unread: Sequence[str] = ()

    def part(self, plans: Sequence[Plan]) -> Part:
        return Part(DIFFUSERS_NAME, plans, self.unread, self.rename, source=self.source)


def find_controlnet(name: str, unet: Unet, variant: str | None, note: Note) -> ControlFiles:
    """Find a ControlNet and its config, which for a lone file is inferred from its shapes and from the base `unet`."""
    source = locate_network(name, variant, note)
    named = source.named_weight_files()
    if not named:
        if source.has("model_index.json") and not source.has("config.json"):
            raise ModelError(f"{name} is a whole model, and `control` takes a ControlNet.")
        return ControlFiles(name, source, source.config("config.json"))
    file = PurePosixPath(named[0])
    beside = str(file.with_name("config.json"))
    # Any other file may lie among many, whose config this is not.
    if file.name.startswith(DIFFUSERS_NAME) and source.has(beside):
        return ControlFiles(name, source, source.config(beside))
    source.fetch(named)
    stored = source.open(named[0]).tensors
    rename = _renamer(stored)
    tensors = {rename(stored_name): tensor for stored_name, tensor in stored.items()}
    config = _inferred_config(tensors, unet, name)
    pools = POOLING_NAME in file.name.lower()
    note(_pooling_note(file.name, pools))
    # The first ControlNets were published with their base model in the same file.
    has_prefix = any(stored_name.startswith(PREFIX) for stored_name in stored)
    unread = [escape(rename(other)) for other in stored if has_prefix and not other.startswith(PREFIX)]
    return ControlFiles(name, source, config.with_values(global_pool_conditions=pools), rename, unread)


def _pooling_note(file_name: str, pools: bool) -> str:
    if pools:
        return (
            f"{file_name} has no config. Going by its name, it is the shuffle ControlNet, which averages its outputs."
        )
    return f"{file_name} has no config. If it is the shuffle ControlNet, put '{POOLING_NAME}' in its name."


def fitting_network(files: ControlFiles, unet: Unet, vae_scale: int, model: str) -> ControlNet:
    """Read a ControlNet's config, and refuse one that was not made for this model."""
    network = ControlNet.read(files.config)
    if misfit := network.misfit(unet, vae_scale):
        raise ModelError(f"{files.name} is a ControlNet for another base model than {model}: {misfit}.")
    return network


def _renamer(stored: Tensors) -> Callable[[str], str]:
    """Return what respells this file's names as diffusers has them. Those that are so already stay as they are."""
    names = [name.removeprefix(PREFIX) for name in stored]
    layers = layers_per_block(names)
    # The hint's convolutions have even numbers, with an activation between each two.
    last_hint = max(numbers_in(names, r"input_hint_block\."), default=0)
    rules: list[Rule] = [
        (r"^input_hint_block\.0\.", f"{HINT}.conv_in."),
        (rf"^input_hint_block\.{last_hint}\.", f"{HINT}.conv_out."),
        (r"^input_hint_block\.(\d{1,4})\.", lambda match: f"{HINT}.blocks.{int(match[1]) // 2 - 1}."),
        (r"^zero_convs\.(\d{1,4})\.0\.", r"controlnet_down_blocks.\1."),
        (r"^middle_block_out\.0\.", "controlnet_mid_block."),
    ]
    return lambda name: original_unet_name(respelled(name.removeprefix(PREFIX), rules), layers)


def _inferred_config(tensors: Tensors, unet: Unet, origin: str) -> Config:
    """Work out a config from the shapes. What they do not show is as in the UNet, of which a ControlNet is a copy."""
    for mark, kind in UNSUPPORTED_MARKS.items():
        if any(name.startswith(mark) for name in tensors):
            raise ModelError(f"{origin} is {kind}, which is not supported. Use a plain ControlNet.")
    if not {f"{HINT}.conv_in.weight", "conv_in.weight"} <= tensors.keys():
        if any(name.startswith(COMFY_PREFIX) for name in tensors):
            raise ModelError(f"{origin} is a whole model, and `control` takes a ControlNet.")
        raise ModelError(f"{origin} is not a ControlNet for Stable Diffusion.")
    values: dict[str, Any] = {"cross_attention_dim": unet.context_width} | way_down(tensors, origin)
    halvings = len(numbers_in(tensors, rf"{HINT}\.blocks\.")) // 2
    hint_layers = ["conv_in", *(f"blocks.{2 * level + 1}" for level in range(halvings))]
    hint_shapes = [shape_in(tensors, f"{HINT}.{layer}.weight", origin) for layer in hint_layers]
    widths = tuple(values["block_out_channels"])
    heads = [resolution.heads for resolution in unet.resolutions] if widths == unet.widths else 1
    values |= {
        "conditioning_channels": hint_shapes[0][1],
        "conditioning_embedding_out_channels": [shape[0] for shape in hint_shapes],
        "attention_head_dim": heads,  # with other widths it will be refused
        "norm_num_groups": unet.norm.groups,
        "norm_eps": unet.norm.eps,
    }
    if "mid_block.resnets.1.conv1.weight" not in tensors:
        values["mid_block_type"] = PLAIN_MIDDLE
    if "add_embedding.linear_1.weight" in tensors:
        values |= {
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": unet.added.number_width if unet.added else PUBLISHED_NUMBER_WIDTH,
            "projection_class_embeddings_input_dim": shape_in(tensors, "add_embedding.linear_1.weight", origin)[1],
        }
    return Config(values, origin)
