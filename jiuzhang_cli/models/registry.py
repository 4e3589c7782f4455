"""Which architecture a text model's config asks for."""

from pkgutil import resolve_name

from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.text import TextArchitecture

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
    "hunyuan_image_3_moe": "hunyuan_image.backbone:Backbone.read",
    **dict.fromkeys(("gemma3", "gemma3_text"), "gemma.configs:gemma3"),
    **dict.fromkeys(("gemma4", "gemma4_text"), "gemma.configs:gemma4"),
    **dict.fromkeys(("gemma4_unified", "gemma4_unified_text"), "gemma.configs:gemma4_unified"),
    "gpt2": "gpt2:Gpt2.read",
}


def text_architecture(config: Config) -> TextArchitecture:
    kind = config.get("model_type", str)
    if kind not in TEXT_ARCHITECTURES:
        raise config.fault(f"the architecture {kind!r} is not supported. Supported: {', '.join(TEXT_ARCHITECTURES)}")
    read = resolve_name(f"{__package__}.{TEXT_ARCHITECTURES[kind]}")
    architecture: TextArchitecture = read(config)
    return architecture
