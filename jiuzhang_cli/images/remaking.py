"""From the settings that a picture records back to the options that make it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jiuzhang_cli import __version__
from jiuzhang_cli.checkpoints.sources.locate import HUB_NAME
from jiuzhang_cli.checkpoints.sources.source import ALIASES, Source, public_name
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.images.parameters import (
    FILE_FIELDS,
    MODEL_FIELDS,
    REQUEST_FIELDS,
    model_label,
    recorded_in,
)
from jiuzhang_cli.images.prompt_syntax import has_syntax
from jiuzhang_cli.images.request import ImageRequest, sampler_name
from jiuzhang_cli.images.schedules.diffusion_samplers import KARRAS, SAMPLERS, follows_spacing
from jiuzhang_cli.multimodal.reading import OTHER_RECORDS, load_picture

# By field, the options that take its value as it is.
DIRECT_FIELDS = {
    "Steps": "steps",
    "CFG scale": "guidance",
    "Seed": "seed",
    "Size": "size",
    "Prompt syntax": "prompt_syntax",
    "System": "system",
    "Reason": "reason",
    "Temperature": "temperature",
    "Control weight": "control_weight",
    **REQUEST_FIELDS,
}
# By field, the options whose pictures have to be named again.
PICTURE_FIELDS = {
    "Denoising strength": "init",
    "Masked": "mask",
    "References": "image",
    "Control model": "control_image",
}
OTHER_FIELDS = (
    *("Model", "Sampler", "Schedule type", "Lora", "Empty negative prompt", "Prompt length", "Stored schedule"),
    *("Config", "Edits", "Version", "Reasoning", "Model hash", "VAE hash", "Template", "Negative Template"),
)
KNOWN_FIELDS = {*DIRECT_FIELDS, *PICTURE_FIELDS, *MODEL_FIELDS, *FILE_FIELDS, *OTHER_FIELDS}
# The field that shows a feature was used, the field that records today's rule for it, and the feature's name.
CHANGED_RULES = [("Prompt syntax", "Emphasis", "prompt weights"), ("Masked", "Mask cells", "masks")]
LORA_SUFFIXES = (".safetensors", ".bin", ".pt", ".ckpt")


class Remake:
    """The options that the user `typed` override the recorded ones."""

    def __init__(self, path: Path, typed: Mapping[str, Any]) -> None:
        self.path = path
        self.typed = typed
        picture = load_picture(path)
        self.recorded = recorded_in(picture)
        self.fields = self.recorded.fields
        if "Steps" not in self.fields:
            raise _unreadable(path, picture.info)
        self.is_ours = self.fields.get("Version", "").startswith("jz ")
        if any(name.startswith("Hires") for name in self.fields):  # the strength is then that of a second pass
            self.fields.pop("Denoising strength", None)

    @property
    def warnings(self) -> list[str]:
        warnings = []
        if not self.is_ours:
            warnings.append(f"{self.path} was made by another program, whose noise may differ.")
        elif self.fields["Version"] != f"jz {__version__}":
            warnings.append(f"{self.path} was made by another version of jz. The changelog lists results that differ.")
        rules = CHANGED_RULES if self.is_ours else []
        for feature, rule, name in rules:
            if feature in self.fields and rule not in self.fields:
                warnings.append(f"{self.path} was drawn by an earlier rule for {name}, so this picture may differ.")
        known = KNOWN_FIELDS | {rule for _, rule, _ in rules}
        if unknown := [name[:40] for name in self.fields if name not in known]:
            warnings.append(f"These settings of {self.path} are not applied: {', '.join(unknown[:20])}.")
        return warnings

    def model(self, default: str) -> str:
        label = self.fields.get("Model", "")
        return default if label == model_label(default) else self._located(label, "model")

    def model_options(self, model: str, typed: Mapping[str, Any]) -> dict[str, Any]:
        """Return the keywords for `Options`. The recorded ones apply only to the model that is recorded."""
        if self.fields.get("Model", "").removeprefix("./") != public_name(model):
            return dict(typed)
        found = {name: self.fields[field] for field, name in MODEL_FIELDS.items() if field in self.fields}
        if "Config" in self.fields and "config" not in typed:
            found["config"] = self._located(self.fields["Config"], "config")
        return found | dict(typed)

    def keywords(self) -> dict[str, Any]:
        """Return the keywords for an `ImageRequest`."""
        for field, name in PICTURE_FIELDS.items():
            if field in self.fields and name not in self.typed:
                raise UsageError(f"{self.path} was made with `{name}`, which it does not hold. Give that again.")
        found: dict[str, Any] = {name: self.fields.get(field) for field, name in DIRECT_FIELDS.items()}
        found |= {"prompt": self.recorded.prompt, "strength": self.fields.get("Denoising strength")}
        found["negative"] = "" if "Empty negative prompt" in self.fields else self.recorded.negative
        replaced = {*self.typed, *self._without_effect()}
        found = {name: value for name, value in found.items() if value is not None and name not in replaced}
        texts = [found[name] for name in ("prompt", "negative") if name in found]
        if not self.is_ours:
            found.setdefault("prompt_syntax", "a1111" if re.search(r"[(\[]|BREAK", "".join(texts)) else None)
        elif any(map(has_syntax, texts)):
            found.setdefault("prompt_syntax", "plain")
        if "Sampler" in self.fields and "sampler" not in self.typed:
            found["sampler"] = self._sampler()
        if "Lora" in self.fields and "lora" not in self.typed:
            found["lora"] = self._loras()
        if "Control model" in self.fields and "control" not in self.typed:
            found["control"] = self._located(self.fields["Control model"], "control")
        if "Edits" in self.fields and "edit" not in self.typed:
            found["edit"] = self._edits()
        for field, name in FILE_FIELDS.items():
            if field in self.fields and name not in self.typed:
                found[name] = self._nearby(self.fields[field], name)
        return found | dict(self.typed)

    def follows_stored_schedule(self, source: Source) -> bool:
        """Say whether the recorded steps only count the checkpoint's own, which asking for them would replace."""
        if "steps" in self.typed or "Stored schedule" in self.fields:
            return False
        stored = source.config("model_index.json", optional=True).items("sample_sigmas", float, ())
        return str(len(stored)) == self.fields["Steps"]

    @contextmanager
    def refusals_explained(self) -> Iterator[None]:
        """Say where an option came from, if one that the user did not type is refused inside the block."""
        try:
            yield
        except UsageError as error:
            if error.field in self.typed or error.field not in self.keywords():
                raise
            raise UsageError(f"{error} The setting that is refused comes from {self.path}.") from error

    def _without_effect(self) -> Iterator[str]:
        """Name the recorded options that the others leave nothing to do.

        No flag can remove one, so they are dropped.
        """
        if not self._is_guided():
            yield "negative"
        if self.typed.get("reason") == "none":
            yield "temperature"
        sampler = sampler_name(self.typed.get("sampler") or "")
        if sampler in SAMPLERS and not follows_spacing(sampler):
            yield "spacing"

    def _is_guided(self) -> bool:
        given = {"guidance": self.typed.get("guidance", self.fields.get("CFG scale"))}
        guidance = ImageRequest.converted_keywords(given)["guidance"]
        return guidance is None or guidance > 1

    def _sampler(self) -> str:
        """Name the recorded sampler, whose schedule is either the end of its name or a field of its own."""
        recorded = self.fields["Sampler"]
        name = sampler_name(recorded)
        schedule = "Karras" if name.endswith(KARRAS) else self.fields.get("Schedule type", "Uniform")
        if name not in SAMPLERS or schedule not in ("Karras", "Uniform", "Automatic"):
            raise UsageError(
                f"{self.path} was made with {recorded[:40]} ({schedule[:40]}), which jz lacks. Name a `sampler`."
            )
        return name.removesuffix(KARRAS) + KARRAS if schedule == "Karras" else name

    def _loras(self) -> list[str]:
        stems_and_weights = re.findall(r"(.{1,255}?):([-+.\de]{1,30})(?:, |$)", self.fields["Lora"])
        return [f"{self._nearby(stem, 'lora', LORA_SUFFIXES)}:{weight}" for stem, weight in stems_and_weights]

    def _edits(self) -> list[str]:
        from jiuzhang_cli.editing.language import recorded_edits

        edits = recorded_edits(self.fields["Edits"], lambda name: self._nearby(name, "edit"))
        if edits is None:
            raise UsageError(f"{self.path} was made with an `edit` that it does not hold. Give that again.")
        return edits

    def _located(self, label: str, option: str) -> str:
        """Find the model that `model_label` gave this label."""
        if label in ALIASES or (self.is_ours and HUB_NAME.fullmatch(label)):
            return label
        return str(self._nearby(label.removeprefix("./"), option, ("", ".safetensors")))

    def _nearby(self, name: str, option: str, suffixes: tuple[str, ...] = ("",)) -> Path:
        """Look for a file here and beside the picture. A picture is not trusted to name any other place."""
        if re.fullmatch(r"[^/\\\0]+", name) and name.strip(".") and len(name.encode()) < 240:
            for folder in (Path.cwd(), self.path.parent.absolute()):
                for suffix in suffixes:
                    if (folder / f"{name}{suffix}").exists():
                        return folder / f"{name}{suffix}"
        raise UsageError(
            f"{self.path} was made with {name[:80]!r}, which is not here. Say where it is with `{option}`."
        )


def _unreadable(path: Path, info: Mapping[Any, Any]) -> UsageError:
    """Say why a picture with no settings in the web UI's form cannot be remade."""
    programs = [program for chunk, program in OTHER_RECORDS.items() if chunk in info]
    if not (programs or info.get("parameters")):
        return UsageError(f"{path} records no settings, so `from_` cannot remake it. An editor may have removed them.")
    form = f"{programs[0]}'s own form" if programs else "an unknown form"
    return UsageError(
        f"{path} records its settings in {form}, and `from_` reads only those of jz and the AUTOMATIC1111 web UI. "
        "Give the prompt and the settings as options."
    )
