"""PEFT's settings for a LoRA, kept outside the tensors. Each is honoured, known to be harmless, or refused."""

import json
import re
from collections.abc import Collection
from pathlib import Path

from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.models.config import Config

METADATA_KEY = "lora_adapter_metadata"
DEFAULT_ALPHA = 8.0
HONOURED = {"lora_alpha", "alpha_pattern", "use_rslora"}
HARMLESS = {
    # The tensors themselves show which layers are adapted, and at what rank.
    "r",
    "rank_pattern",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    # These describe the adapter.
    "auto_mapping",
    "base_model_name_or_path",
    "peft_version",
    "revision",
    "task_type",
    # These matter only in training, or change nothing in the tensors that are saved.
    "astra_config",
    "corda_config",
    "ensure_weight_tying",
    "eva_config",
    "fan_in_fan_out",
    "inference_mode",
    "loftq_config",
    "lora_dropout",
    "lora_ga_config",
    "megatron_config",
    "megatron_core",
    "qalora_group_size",
    "runtime_config",
}
# Other ways to initialise, such as PiSSA, change the base model's weights too.
HARMLESS_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
# A pattern with more than a few repeats or choices, or with a repeated group, could take hours to match.
MOST_PATTERN_OPERATORS = 4


def settings_file(lora: Path) -> Path | None:
    """Find the config that PEFT saves beside its adapter_model file."""
    config = lora.with_name("adapter_config.json")
    return config if lora.stem == "adapter_model" and config.is_file() else None


class LoraSettings:
    """The settings that apply to one domain's layers. A file that has none gives each update a scale of one."""

    def __init__(self, lora: Path, metadata: dict[str, str], domain: str, honoured: Collection[str] = ()) -> None:
        """Read the settings, and refuse any unknown one. `honoured` are further settings that the caller sees to."""
        self.config = _for_domain(_read(lora, metadata), domain)
        # The kind of adapter comes first, as it would explain any other setting that is unknown.
        for key, value in sorted(self.config.values.items(), key=lambda setting: setting[0] != "peft_type"):
            is_allowed = key in (*HONOURED, *honoured, *HARMLESS) or value in HARMLESS_VALUES.get(key, ())
            if value and not is_allowed:
                raise self.config.fault(f"{key} = {str(value)[:40]} is not supported")
        patterns = self.config.section("alpha_pattern")
        self._alphas = {self._compiled(pattern): patterns.get(pattern, float) for pattern in patterns.values}

    def scale(self, layer: str, rank: int) -> float:
        if not self.config.values:
            return 1.0
        divisor = rank**0.5 if self.config.get("use_rslora", bool, False) else rank
        return float(self._alpha(layer) / divisor)

    def _alpha(self, layer: str) -> float:
        for pattern, alpha in self._alphas.items():
            if pattern.match(layer) or pattern.match(layer.removeprefix("text_model.")):
                return alpha
        return self.config.get("lora_alpha", float, DEFAULT_ALPHA)

    def _compiled(self, pattern: str) -> re.Pattern[str]:
        """Compile a key as PEFT does, as a regular expression that must match the end of a layer's name."""
        if len(re.findall(r"[*+?{|]", pattern)) > MOST_PATTERN_OPERATORS or re.search(r"\)[*+{]", pattern):
            raise self.config.fault(f"alpha_pattern has a key that is too intricate: {pattern[:40]!r}")
        try:
            return re.compile(rf"(.*\.)?({pattern})$")
        except (re.error, OverflowError, RecursionError) as error:
            raise self.config.fault(f"alpha_pattern has a key that is no pattern: {pattern[:40]!r}") from error


def _read(lora: Path, metadata: dict[str, str]) -> Config:
    if METADATA_KEY in metadata:
        try:
            return Config(dict(json.loads(metadata[METADATA_KEY])), str(lora))
        except (ValueError, TypeError, RecursionError) as error:
            raise ModelError(f"{lora} has damaged LoRA metadata.") from error
    if config := settings_file(lora):
        return Source(str(config.parent), config.parent).config(config.name)
    return Config({}, str(lora))


def _for_domain(config: Config, domain: str) -> Config:
    """Keep one domain's settings.

    A pipeline's LoRA has keys such as `unet.lora_alpha`, and a lone model's no prefix.
    """
    values = {}
    for key, value in config.values.items():
        prefix, _, name = str(key).rpartition(".")
        if prefix in ("", domain):
            values[name] = value
    return Config(values, config.origin)
