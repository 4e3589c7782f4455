"""Weights for one domain: memory-mapped from safetensors and checked strictly against the plans, or random."""

import zlib
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from jiuzhang_cli.checkpoints.source import Source
from jiuzhang_cli.engine.plan import Plan, Spec
from jiuzhang_cli.errors import ModelError

STORED_TYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


def manifest(plans: Iterable[Plan]) -> dict[str, Spec]:
    return {pond.name: pond.spec for plan in plans for pond in plan.having("weight")}


def weight_files(source: Source, stem: str) -> list[str]:
    """`stem` is the path less its extension, such as `vae/diffusion_pytorch_model`."""
    if source.checkpoint:
        return [source.checkpoint.name]
    variant = f".{source.variant}" if source.variant else ""
    single, index = f"{stem}{variant}.safetensors", f"{stem}.safetensors.index{variant}.json"
    if source.has(single) or not source.find(index):
        return [single]
    shards = source.config(index).section("weight_map")
    names = sorted({shards.get(tensor, str) for tensor in shards.values})
    if not names or any(Path(name).name != name or "\\" in name for name in names):
        raise shards.fault("the shards must be files in the same folder")
    return [str(PurePosixPath(stem).with_name(name)) for name in names]


class StoredWeights:
    def __init__(self, domain: str, origin: str, paths: Sequence[Path]) -> None:
        self.domain, self.origin = domain, origin
        self.files: dict[str, Any] = {}
        self.loaded: dict[tuple[str, str], Tensor] = {}
        for path in paths:
            file = _opened(path)
            self._refuse("are in two shards", [name for name in file.keys() if name in self.files])  # noqa: SIM118
            self.files |= dict.fromkeys(file.keys(), file)

    def spec(self, name: str) -> Spec:
        stored = self.files[name].get_slice(name)
        if stored.get_dtype() not in STORED_TYPES:
            raise ModelError(f"{self.origin}: {name} is {stored.get_dtype()}. Only F32, BF16 and F16 are supported.")
        return Spec(tuple(stored.get_shape()), STORED_TYPES[stored.get_dtype()])

    def tensor(self, name: str, dtype: str) -> Tensor:
        if (name, dtype) not in self.loaded:
            self.loaded[name, dtype] = self.files[name].get_tensor(name).to(getattr(torch, dtype))
        return self.loaded[name, dtype]

    def check(self, wanted: dict[str, Spec], unread: Sequence[str]) -> None:
        self._refuse("are missing", [name for name in wanted if name not in self.files])
        extra = (name for name in self.files if name not in wanted)
        self._refuse("are unknown", [name for name in extra if not any(fnmatchcase(name, p) for p in unread)])
        shapes = ((name, list(self.spec(name).shape), list(spec.shape)) for name, spec in wanted.items())
        self._refuse("are misshapen", [f"{name} is {got}, not {want}" for name, got, want in shapes if got != want])

    def _refuse(self, problem: str, names: list[str]) -> None:
        if names:
            listed = "; ".join(names[:3]) + (f"; and {len(names) - 3} more" if len(names) > 3 else "")
            raise ModelError(f"{self.origin}: the weights do not match the config. These {problem}: {listed}.")


def _opened(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise ModelError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.") from error
        raise ModelError(f"{path} is damaged or cut short ({error}). Fetch it again.") from error
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error}.") from error


class RandomWeights:
    """The same for a given name on every run, and scaled so that activations stay near one."""

    def __init__(self, domain: str, wanted: dict[str, Spec]) -> None:
        self.domain, self.wanted = domain, wanted
        self.loaded: dict[tuple[str, str], Tensor] = {}

    def spec(self, name: str) -> Spec:
        return self.wanted[name]

    def tensor(self, name: str, dtype: str) -> Tensor:
        if (name, dtype) not in self.loaded:
            spec = self.wanted[name]
            fan_in = spec.level // spec.shape[0]
            centre = 1.0 if fan_in == 1 and not name.endswith("bias") else 0.0
            reach = 0.1 if fan_in == 1 else (3 / fan_in) ** 0.5
            values = torch.empty(spec.shape, dtype=getattr(torch, spec.dtype))
            values.uniform_(
                centre - reach, centre + reach, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))
            )
            self.loaded[name, dtype] = values.to(getattr(torch, dtype))
        return self.loaded[name, dtype]
