"""Which of a model's files hold a part's weights."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path, PurePosixPath

from jiuzhang_cli.checkpoints.formats.tensor_files import PICKLE_SUFFIXES
from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.errors import ModelError

DIFFUSERS_NAME = "diffusion_pytorch_model"
# A part is known by its stem: the path of its file, less the extension.
TEXT = "model"
TEXT_ENCODER = "text_encoder/model"
TEXT_ENCODER_2 = "text_encoder_2/model"
UNET = f"unet/{DIFFUSERS_NAME}"
TRANSFORMER = f"transformer/{DIFFUSERS_NAME}"
VAE = f"vae/{DIFFUSERS_NAME}"
STEMS = (TEXT, TEXT_ENCODER, UNET, TRANSFORMER, VAE, TEXT_ENCODER_2)


def weight_files(source: Source, stem: str) -> list[str]:
    """List the files that hold a part. If there are none, give the usual name, for the message that says so."""
    if stem.lower().endswith(".gguf"):  # a vision tower, which is known by its file's whole name
        return [stem]
    if named := source.named_weight_files():
        return named
    pickle_stem = re.sub(r"\bmodel$", "pytorch_model", stem)
    for base, suffix in ((stem, ".safetensors"), (pickle_stem, ".bin")):
        candidates = _candidates(base, suffix, source.variant)
        # Those on this machine are tried first, which spares a cached model any question to the hub.
        file = next(chain(filter(source.holds, candidates), filter(source.has, candidates)), None)
        if file is not None:
            return _shards(source, file) if file.endswith(".json") else [file]
    return [f"{stem}{_infix(source.variant)}.safetensors"]


def _infix(variant: str | None) -> str:
    return f".{variant}" if variant else ""


def _candidates(base: str, suffix: str, variant: str | None) -> list[str]:
    """List a whole file and a shard index, in the order in which the part's own library looks for them."""
    whole = f"{base}{_infix(variant)}{suffix}"
    index = f"{base}{suffix}.index{_infix(variant)}.json"
    if not base.endswith(DIFFUSERS_NAME):
        return [whole, index]
    older_index = f"{base}{suffix}{_infix(variant)}.index.json"
    return [index, older_index, whole]


def check_no_adapter(source: Source, stem: str) -> None:
    """Refuse a PEFT adapter beside a part's weights. transformers would apply it, so to ignore it is wrong."""
    if stem.endswith(DIFFUSERS_NAME) or source.named_weight_files():
        return
    config = str(PurePosixPath(stem).with_name("adapter_config.json"))
    # The hub is asked only when the weights have to be downloaded anyway.
    exists = source.holds if is_at_hand(source, stem) else source.has
    if exists(config):
        raise ModelError(
            f"{source.name}/{config} describes a PEFT adapter, which is not supported there. "
            "Merge the adapter into the weights, or move it to another folder and give that as `lora`."
        )


def _shards(source: Source, index: str) -> list[str]:
    """List an index's shards. It says nothing else that matters: every tensor in each is read, as the references do."""
    weight_map = source.config(index).section("weight_map")
    names = sorted({weight_map.get(tensor, str) for tensor in weight_map.values})
    if not names or any(Path(name).name != name or "\\" in name for name in names):
        raise weight_map.fault("the shards must be files in the same folder")
    return [str(PurePosixPath(index).with_name(name)) for name in names]


def every_weight_file(source: Source) -> Iterator[str]:
    """Yield the weight files of every kind of part, so some will not exist."""
    for stem in STEMS:
        yield from weight_files(source, stem)


def model_files(source: Source) -> list[Path]:
    """List the files on this machine that the model consists of. Nothing is downloaded."""
    return source.files(every_weight_file(source))


def loaded_checksum(source: Source) -> bytes:
    """Sum the files that the model was loaded from, whatever their paths lead to now."""
    from xxhash import xxh3_128

    checksum = xxh3_128()
    for _, chunks in source.loaded_bytes(every_weight_file(source)):
        of_file = xxh3_128()
        for chunk in chunks:
            of_file.update(chunk)
        checksum.update(of_file.digest())
    return checksum.digest()


def is_at_hand(source: Source, stem: str) -> bool:
    """Tell whether the part can be opened with no download."""
    return source.embedded_part(stem) is not None or all(map(source.holds, weight_files(source, stem)))


def is_pickled(source: Source, stem: str) -> bool:
    embedded = source.embedded_part(stem)
    path = embedded.file.path if embedded else Path(weight_files(source, stem)[0])
    return path.suffix.lower() in PICKLE_SUFFIXES
