"""Which architecture the config of a text model or an encoder asks for."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.heads import ASSISTANTS
from jiuzhang_cli.models.text import TextArchitecture

if TYPE_CHECKING:
    from jiuzhang_cli.models.encoders.encoder import Encoder

# For each model_type, the function in this package that reads its config. Only the one that is needed is imported.
TEXT_ARCHITECTURES = {
    "llama": "families:llama",
    "mistral": "families:mistral",
    "qwen2": "families:qwen2",
    "qwen3": "families:qwen3",
    "qwen3_moe": "families:qwen3_moe",
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), "qwen3_vl:Qwen3Vl.read"),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), "qwen3_5:Qwen35.read"),
    "hunyuan": "families:hunyuan",
    "hunyuan_v1_dense": "families:hunyuan_dense",
    "hunyuan_v1_moe": "families:hunyuan_moe",
    "hunyuan_image_3_moe": "families.hunyuan_image.backbone:Backbone.read",
    **dict.fromkeys(("gemma3", "gemma3_text"), "gemma.configs:gemma3"),
    **dict.fromkeys(("gemma4", "gemma4_text"), "gemma.configs:gemma4"),
    **dict.fromkeys(("gemma4_unified", "gemma4_unified_text"), "gemma.configs:gemma4_unified"),
    "gpt2": "gpt2:Gpt2.read",
}
ENCODERS = {
    "bert": "encoders.bert:Bert.read",
    "xlm-roberta": "encoders.bert:Bert.read_roberta",
    "nomic_bert": "encoders.nomic:NomicBert.read",
    "qwen3": "encoders.causal:CausalEncoder.read_qwen3",
}


def text_architecture(config: Config) -> TextArchitecture:
    if config.get("model_type", str) in ASSISTANTS:
        raise config.fault("this is an assistant, which only guesses ahead. Give it as the `draft` of its Gemma 4")
    architecture: TextArchitecture = _read(config, TEXT_ARCHITECTURES)
    return architecture


def encoder_architecture(config: Config) -> "Encoder":
    architecture: Encoder = _read(config, ENCODERS)
    return architecture


def _read(config: Config, readers: Mapping[str, str]) -> Any:
    kind = config.get("model_type", str)
    if kind not in readers:
        raise config.fault(f"the architecture {kind!r} is not supported. Supported: {', '.join(readers)}")
    package = "jiuzhang_cli" if readers[kind].startswith("families.") else __package__
    return resolve_name(f"{package}.{readers[kind]}")(config)
