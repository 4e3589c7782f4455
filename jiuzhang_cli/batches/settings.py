"""What a batch's results depend on. It is stored beside them, so that a resume cannot mix two different batches."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from jiuzhang_cli.checkpoints.lora.option import Lora, read_lora
from jiuzhang_cli.checkpoints.lora.settings import settings_file
from jiuzhang_cli.checkpoints.sources.identity import digest_of
from jiuzhang_cli.checkpoints.sources.locate import locate_network
from jiuzhang_cli.checkpoints.weight_files import DIFFUSERS_NAME, weight_files
from jiuzhang_cli.declared import Declared, Option, converted, options_of
from jiuzhang_cli.errors import UsageError, ignore_note
from jiuzhang_cli.files import is_file, write_whole
from jiuzhang_cli.runtime.options import Options
from jiuzhang_cli.text.request import DEFAULT_MAX_TOKENS
from jiuzhang_cli.text_input import is_inline_json

FORMAT = 1
# The model's options that change results. Its revision and config are part of its identity.
MODEL_OPTIONS = ("variant", "random_weights", "backend", "quant", "dtype")
# Flags that a resume may add. They let refused rows run, and change no result that was kept.
MAY_BE_ADDED = ("--truncate",)


@dataclass(frozen=True)
class Settings:
    command: str
    input: str  # a hash of the rows
    rows: int
    model: str  # its identity
    options: dict[str, Any]  # by flag. Those at their defaults are left out, so a new option does not stop a resume.
    seed: int | None  # None takes the stored one

    def write(self, path: Path) -> None:
        text = json.dumps({"format": FORMAT} | asdict(self), indent=1)
        write_whole(path, text.encode() + b"\n", alone=True)

    @classmethod
    def read(cls, path: Path) -> "Settings":
        try:
            stored = json.loads(path.read_bytes())
            version = stored.pop("format")
            if version != FORMAT:
                raise UsageError(f"{path} is in format {version}, and this jz reads {FORMAT}. Upgrade jz.")
            settings = cls(**stored)
            return replace(settings, seed=int(stored["seed"]), options=dict(settings.options))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise UsageError(f"Cannot resume: {path} is missing or damaged. Name another -o.") from error

    def changes_from(self, stored: "Settings", request_type: type[Declared]) -> list[str]:
        """List what differs from the stored settings, as a user would call it."""
        changes = [
            f"the {name}" for name in ("command", "input", "model") if getattr(self, name) != getattr(stored, name)
        ]
        if self.seed not in (None, stored.seed):
            changes.append("--seed")
        declared = {rules.flag: rules for rules in options_of(request_type).values()}
        for flag in sorted(self.options | stored.options):
            if flag in MAY_BE_ADDED and flag not in stored.options:
                continue
            rules = declared.get(flag)
            if _meaning(rules, self.options.get(flag)) != _meaning(rules, stored.options.get(flag)):
                changes.append(flag)
        return changes


def stored_options(given: Mapping[str, Any], request_type: type[Declared], options: Options) -> dict[str, Any]:
    """Give the options to store: those that every row inherits, as `given` by the user, and the model's."""
    stored: dict[str, Any] = {}
    for name, value in given.items():
        rules = options_of(request_type)[name]
        if name == "no_lookahead":  # it changes no result
            continue
        if name == "max_tokens" and converted(rules, value) == DEFAULT_MAX_TOKENS:
            continue
        if name == "edit":  # a file may move, but its values may not change
            stored[rules.flag] = [[edit.written_place, edit.operation, edit.digest] for edit in converted(rules, value)]
        elif name == "control":  # a lone file's name, or a config beside it, can change how it is run
            network = locate_network(converted(rules, value), options.variant, ignore_note)
            stored[rules.flag] = [network.identity(weight_files(network, DIFFUSERS_NAME))]
        elif rules.names_files and rules.repeatable:
            stored[rules.flag] = [_by_content(rules, file) for file in value]
        elif rules.names_files and not is_inline_json(value):
            stored[rules.flag] = _by_content(rules, value)
        else:
            stored[rules.flag] = converted(rules, value)
    for name in MODEL_OPTIONS:
        rules = options_of(Options)[name]
        if getattr(options, name) != rules.default:
            stored[rules.flag] = getattr(options, name)
    for name, rules in options_of(Options).items():
        if isinstance(file := getattr(options, name), Path):
            stored[rules.flag] = _by_content(rules, file)
    if options.lora:
        stored["--lora"] = [_lora_by_content(lora) for lora in options.lora]
    return dict(json.loads(json.dumps(stored)))  # as they will be read back, with lists for tuples


def _by_content(rules: Option, name: Any) -> list[Any]:
    """Record a file by its hash, so that it may move but not change. A LoRA's weight follows."""
    if rules.name == "lora":
        path, weight = read_lora(name)
        return [digest_of(path), weight]
    if not is_file(Path(name)):
        raise UsageError(f"With `batch`, `{rules.name}` must name a file, and {name} is not one.")
    return [digest_of(Path(name))]


def _lora_by_content(lora: Lora) -> list[Any]:
    """Record a text model's LoRA as its file's hash, its weight, and the hash of any settings beside it."""
    path, weight = lora
    settings = settings_file(path)
    return [digest_of(path), weight, settings and digest_of(settings)]


def _meaning(rules: Option | None, value: Any) -> Any:
    """Give a value in the form that all its spellings share, such as 512x512 and [512, 512]."""
    if rules is None or rules.names_files:
        return value
    try:
        return converted(rules, value)
    except UsageError:
        return value
