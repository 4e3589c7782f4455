"""The settings that a picture records, in the `parameters` text that the AUTOMATIC1111 web UI writes and reads."""

import json
import re
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from jiuzhang_cli import __version__
from jiuzhang_cli.checkpoints.sources.source import ALIASES, public_name
from jiuzhang_cli.declared import Declared, options_of
from jiuzhang_cli.images.prompt_syntax import is_weighted
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.images.settings import Settings, exact_text
from jiuzhang_cli.runtime.options import Options
from jiuzhang_cli.units import Size

NEGATIVE_LINE = "\nNegative prompt: "
SETTINGS_LINE = re.compile(r"Steps: \d+, ")
TEMPLATE_LINES = ("Template:", "Negative Template:")
FIELD = re.compile(r'\s*(?P<name>\w[\w \-/]*): ?(?P<value>"(?:\\.|[^\\"])*"|[^,]*)(?:,|$)')
# The web UI silently takes its default sampler for a name that it does not know.
WEB_UI_SAMPLERS = {
    "ddim": "DDIM",
    "euler": "Euler",
    "euler-a": "Euler a",
    "dpmpp-2m": "DPM++ 2M",
    "dpmpp-2m-sde": "DPM++ 2M SDE",
    "dpmpp-2s": "DPM++ 2S",
    "dpmpp-sde": "DPM++ SDE",
    "unipc": "UniPC",
    "lcm": "LCM",
}
# Each of these is recorded only if it was asked for. They are listed by their fields' names.
REQUEST_FIELDS = {
    "Clip skip": "clip_skip",
    "Timestep spacing": "spacing",
    "Prediction type": "prediction_type",
    "Image size": "image_size",
}
MODEL_FIELDS = {"Variant": "variant", "Revision": "revision", "Quant": "quant", "Dtype": "dtype"}
# A picture may be shared, so it records only the last part of a path.
FILE_FIELDS = {"VAE": "vae", "Text encoder": "text_encoder"}


class Origin(NamedTuple):
    seed: int
    size: Size


class Recorded(NamedTuple):
    prompt: str
    negative: str | None
    fields: dict[str, str]


def describe(request: ImageRequest, settings: Settings, options: Options, model: str, seed: int) -> str:
    """Write a picture's settings as text: the prompt, any negative prompt, and one last line of fields."""
    width, height = settings.size
    fields = {
        "Steps": str(settings.steps),
        **_sampler_fields(settings.sampler),
        "CFG scale": exact_text(settings.guidance),
        "Seed": str(seed),
        "Size": f"{width}x{height}",
        "Model": model_label(model) + (" (random weights)" if options.random_weights else ""),
        **({"Config": model_label(options.config)} if options.config else {}),
        **_changed(options, MODEL_FIELDS),
        **settings.extras,
        **_request_fields(request),
    }
    if NEGATIVE_LINE in f"\n{settings.prompt}":  # a reader would otherwise end the prompt there
        fields["Prompt length"] = str(len(settings.prompt))
    if settings.reasoning:
        fields["Reasoning"] = settings.reasoning
    fields["Version"] = f"jz {__version__}"
    negative = NEGATIVE_LINE + settings.negative if settings.negative else ""
    last_line = ", ".join(f"{name}: {_quoted(value)}" for name, value in fields.items())
    return f"{settings.prompt}{negative}\n{last_line}"


def model_label(model: str) -> str:
    """Name a model for the record. Mark a local one that has an alias's name, to tell it from the published one."""
    name = public_name(model)
    return f"./{name}" if name in ALIASES and name != model else name


def recorded_in(picture: Image.Image) -> Recorded:
    """Read back what `describe` wrote. A picture that records nothing has no fields.

    The web UI's extensions add lines after the settings, such as the template that a prompt was drawn from.
    """
    lines = str(picture.info.get("parameters", "")).rstrip().split("\n")
    last = next((index for index in reversed(range(len(lines))) if SETTINGS_LINE.match(lines[index])), len(lines) - 1)
    texts = "\n".join(lines[:last])
    fields = _fields_of(lines[last])
    for line in takewhile(lambda line: not line.startswith(TEMPLATE_LINES), lines[last + 1 :]):
        fields = _fields_of(line) | fields
    length = fields.get("Prompt length", "")
    if not length and f"\n{texts}".startswith(NEGATIVE_LINE):  # the web UI strips an empty prompt's line
        texts = f"\n{texts}"
    end = texts.find(NEGATIVE_LINE, int(length) if re.fullmatch(r"\d{1,9}", length) else 0)
    if end < 0:
        return Recorded(texts, None, fields)
    return Recorded(texts[:end], texts[end + len(NEGATIVE_LINE) :], fields)


def origin_of(picture: Image.Image) -> Origin | None:
    """Read the seed and size that a picture records, if it records both."""
    fields = recorded_in(picture).fields
    seed = re.fullmatch(r"\d{1,20}", fields.get("Seed", ""))
    size = re.fullmatch(r"(\d{1,9})x(\d{1,9})", fields.get("Size", ""))
    if not (seed and size):
        return None
    return Origin(int(seed[0]), (int(size[1]), int(size[2])))


def _fields_of(line: str) -> dict[str, str]:
    line = line.rstrip()
    fields = {}
    position = 0
    while field := FIELD.match(line, position):
        fields[field["name"]] = _unquoted(field["value"])
        position = field.end()
    return fields


def _sampler_fields(sampler: str) -> dict[str, str]:
    name = WEB_UI_SAMPLERS[sampler.removesuffix("-karras")]
    if sampler.endswith("-karras"):
        # Older versions know only this spelling, and newer ones take the schedule type from its end.
        return {"Sampler": f"{name} Karras"}
    # From version 1.9, a DPM solver's name alone has other sigmas.
    return {"Sampler": name, "Schedule type": "Uniform"} if name.startswith("DPM") else {"Sampler": name}


def _request_fields(request: ImageRequest) -> dict[str, str]:
    fields = _changed(request, REQUEST_FIELDS)
    fields |= {field: Path(path).name for field, path in _changed(request, FILE_FIELDS).items()}
    if request.lora:
        fields["Lora"] = ", ".join(f"{file.stem}:{exact_text(weight)}" for file, weight in request.lora)
    if request.edit:
        fields["Edits"] = json.dumps([edit.without_folders() for edit in request.edit], ensure_ascii=False)
    if request.mask is not None:
        fields |= {"Masked": "True", "Mask cells": "Any pixel"}
    if request.control:
        fields |= {"Control model": model_label(request.control), "Control weight": exact_text(request.control_scale)}
    if request.image:
        fields["References"] = str(len(request.image))
    if request.negative == "":  # some models tell this from none at all
        fields["Empty negative prompt"] = "True"
    if any(is_weighted(text, request.prompt_syntax) for text in request.texts):
        fields["Prompt syntax"] = request.prompt_syntax or "auto"
    return fields


def _changed(values: Declared, names: dict[str, str]) -> dict[str, str]:
    """Spell, by field, each of the options that is not at its default."""
    changed = [name for name, rules in options_of(type(values)).items() if getattr(values, name) != rules.default]
    return {field: str(getattr(values, name)) for field, name in names.items() if name in changed}


def _unquoted(value: str) -> str:
    with suppress(ValueError):
        if value.startswith('"'):
            return str(json.loads(value))
    return value


def _quoted(value: str) -> str:
    """Quote a value, but only if it could be taken for the end of its field."""
    return json.dumps(value, ensure_ascii=False) if re.search(r'[,:\n"]', value) else value
