"""OpenVINO in float32. It runs the UNet and the VAE's decoder, inside diffusers' pipeline."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from jiuzhang_cli.errors import Note
from jiuzhang_cli.inspection.benchmarks.contenders.diffusers_image import Diffusers
from jiuzhang_cli.inspection.benchmarks.workload import Workload

# Left to itself, OpenVINO computes in 16 bits where the processor can, and rounds some activations to 8.
EXACT_FLOAT32 = {"EXECUTION_MODE_HINT": "ACCURACY", "INFERENCE_PRECISION_HINT": "f32"}


def silent_openvino() -> Any:
    """Import OpenVINO with its telemetry package hidden, so that it does not report to Intel.

    The user's own choice, which OpenVINO keeps in a file, is not touched.
    """
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino


class TensorsOnly(torch.nn.Module):
    """One call of a network's method, as a module that takes just the call's tensors. That is what can be traced."""

    def __init__(self, network: torch.nn.Module, method: Callable[..., Any], call: Any) -> None:
        super().__init__()
        self.network = network  # so that the tracer knows its weights
        self.method = method
        self.call = call

    def forward(self, *tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        arguments, keywords = tree_map_only(torch.Tensor, lambda _: next(given), self.call)
        return self.method(*arguments, **keywords)


class Converted:
    """Stands in for a method that gives a tuple of tensors. The first call converts it, for that call's shapes."""

    def __init__(self, network: torch.nn.Module, method: Callable[..., Any], threads: int) -> None:
        self.network = network
        self.method = method
        self.settings = EXACT_FLOAT32 | {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
        self.compiled: Any = None

    def __call__(self, *arguments: Any, **keywords: Any) -> tuple[torch.Tensor, ...]:
        call = (arguments, keywords)
        tensors = tuple(leaf for leaf in tree_leaves(call) if isinstance(leaf, torch.Tensor))
        if self.compiled is None:
            openvino = silent_openvino()
            shapes = [openvino.PartialShape(list(tensor.shape)) for tensor in tensors]
            module = TensorsOnly(self.network, self.method, call)
            model = openvino.convert_model(module, example_input=tensors, input=shapes)
            self.compiled = openvino.compile_model(model, "CPU", self.settings)
        results = self.compiled([tensor.numpy() for tensor in tensors])
        return tuple(map(torch.from_numpy, results.values()))


class OpenVino(Diffusers):
    """The text encoder stays on Torch. It is under 1% of a picture's time."""

    label = "openvino"
    counts_memory = False  # the peak would be that of converting

    def __init__(self, workload: Workload, note: Note) -> None:
        super().__init__(workload, note)
        unet = self.pipeline.unet
        vae = self.pipeline.vae
        unet.forward = Converted(unet, unet.forward, workload.threads)
        vae.decode = Converted(vae, vae.decode, workload.threads)
