"""How Ministral 3 is spelled in GGUF files. Its tokens and its calls are those of the earlier Mistral models."""

from typing import Any

from jiuzhang_cli.families.llama import formats
from jiuzhang_cli.models.config import Config


def _rope(settings: Config) -> dict[str, Any]:
    """Read what the file adds to YaRN. The converter drops `mscale`, and llama.cpp takes that to be 1."""
    rope = {
        "mscale": 1.0,
        "mscale_all_dim": settings.get("rope.scaling.yarn_log_multiplier", float, 0.0),
        "llama_4_scaling_beta": settings.get("attention.temperature_scale", float, 0.0),
    }
    return {"rope_parameters": rope}


GGUF = formats.GGUF._replace(
    fixed={"model_type": "ministral3"},
    derive=_rope,
    derived_from=("rope.scaling.yarn_log_multiplier", "attention.temperature_scale"),
    also_made_from=("mistral3",),
    has_reference=False,
)
