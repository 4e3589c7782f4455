"""The form that a part's weights take in memory: the type that it computes in, and which matrices are packed."""

from collections import Counter
from collections.abc import Mapping
from functools import cached_property

from jiuzhang_cli.backends.cpu.compiled.sizes import INTEGER_ROWS
from jiuzhang_cli.backends.cpu.packer import Packer
from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.checkpoints.quantised import QuantisedWeights, packed_specs, tiled_specs
from jiuzhang_cli.checkpoints.weights import cast_sources, manifest
from jiuzhang_cli.engine.device import Device
from jiuzhang_cli.engine.plan import FLOAT8, Spec
from jiuzhang_cli.engine.weights import Weights
from jiuzhang_cli.errors import Note
from jiuzhang_cli.machines.blocks import KEPT_BLOCKS
from jiuzhang_cli.runtime.options import Options

# Copying a file's matrices into tiles costs about as much as tiles save on so many passes. It is fewer where fresh
# memory is cheap, and several times more in some virtual machines.
PASSES_THAT_REPAY_TILES = 32


class WeightForms:
    def __init__(self, options: Options, device: Device, note: Note) -> None:
        self.options = options
        self.device = device
        self.note = note
        self._packed: dict[str, QuantisedWeights] = {}  # by domain
        self._is_brief = False

    def expect_only(self, passes: int, prompt_tokens: int) -> None:
        """Prepare for a model that reads one prompt and makes so many passes. For few, matrices stay in their file.

        A mapped matrix is tiled again for each group of a prompt's rows, just as for a pass.
        """
        self._is_brief = passes + prompt_tokens // INTEGER_ROWS < PASSES_THAT_REPAY_TILES

    def arithmetic(self, part: Part, weights: Weights) -> str:
        """Choose the type to compute in: by default float32 on a CPU, and on a GPU the part's commonest type."""
        dtype: str = self.options.dtype
        if dtype == "auto":
            is_gpu_backend = not self.device.is_host and self.options.backend == "tuned"
            dtype = _commonest_type(part, weights) if is_gpu_backend else "float32"
        if part.traits.needs_range and dtype == "float16":
            dtype = "bfloat16"
        overflows = part.traits.needs_precision and dtype == "float16"
        return "float32" if overflows or not self.device.supports(dtype) else dtype

    def packed_specs(self, part: Part, weights: Weights) -> Mapping[str, Spec]:
        """Find the weights that are packed as they load: for `quant`, and into the tiles that CPU kernels read."""
        is_tiled = part.traits.has_language_weights and not self._is_brief
        tiled = self._tiled_specs(part, weights) if is_tiled else {}
        return {**self.quant_specs(part, weights), **tiled}

    def _tiled_specs(self, part: Part, weights: Weights) -> Mapping[str, Spec]:
        has_integer_kernels = self.device.is_host and self.options.backend == "tuned" and not self.options.is_16_bit
        return tiled_specs(part.plans, weights) if has_integer_kernels else {}

    def quant_specs(self, part: Part, weights: Weights) -> Mapping[str, Spec]:
        """Find the weights that `quant` changes.

        A picture model's GGUF blocks keep their values, and go to the integer kernels.
        """
        if self.options.quant == "none" or part.traits.needs_precision:
            return {}
        read = manifest(part.plans)
        packable = packed_specs(part.unadapted or part.plans, self.options.quant)  # so a LoRA's weights stay exact
        specs = {name: spec for name, spec in packable.items() if name in read}
        repacked = {name: spec for name, spec in specs.items() if weights.spec(name).format not in KEPT_BLOCKS}
        return repacked if part.traits.has_language_weights else {**repacked, **self._tiled_specs(part, weights)}

    @cached_property
    def _packer(self) -> Packer:
        return Packer(self.device.threads, self.note)

    def packed(self, weights: Weights, part: Part) -> Weights:
        """Wrap the weights so that they are packed as they are read.

        Each request gets the same object, by which the scheduler knows the weights that it already holds.
        """
        specs = self.packed_specs(part, weights)
        if not specs:
            return weights
        if part.domain not in self._packed or self._packed[part.domain].base is not weights:
            self._packed[part.domain] = QuantisedWeights(weights, self._packer.pack)
        self._packed[part.domain].specs |= specs
        return self._packed[part.domain]


def _commonest_type(part: Part, weights: Weights) -> str:
    """Count quantised weights as bfloat16 where float16 may overflow.

    That is in any text model, since a GGUF file does not say what it was trained in, and in a picture model whose
    config says bfloat16.
    """
    quantised = cast_sources(weights)
    elements = Counter[str]()
    for name, planned in manifest(part.plans).items():
        spec = weights.spec(name)
        dtype = "float16" if spec.is_packed else spec.dtype
        if part.traits.has_language_weights:
            dtype = "bfloat16" if spec.is_packed or dtype == FLOAT8 else dtype
        elif (spec.is_packed or name in quantised) and planned.dtype == "bfloat16":
            dtype = planned.dtype
        elements[dtype] += spec.level
    return elements.most_common(1)[0][0]
