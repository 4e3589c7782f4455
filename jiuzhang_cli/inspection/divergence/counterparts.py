"""What a recording would call each pond of a trace. It follows from the steps alone, so no model has a table.

A pond named after a layer is that module's output. A pond that a layer reads is that module's input, which is how the
results of attention, of residual sums and of fused steps are found.
"""

from collections import defaultdict
from typing import NamedTuple

from jiuzhang_cli.inspection.tracing.folding import NUMBERED_LAYER
from jiuzhang_cli.inspection.tracing.log_format import INPUT_SUFFIX, ROOT_OUTPUT
from jiuzhang_cli.inspection.tracing.log_reading import LoggedStep, TraceLog

# Every library lays out its tables of positions in another way. What is computed from them is compared.
PRIVATE_LAYOUTS = ("sinusoids", "grid_sample")

PondKey = tuple[str, str]  # a stage, and a name in it


class Counterparts(NamedTuple):
    names: list[str]  # the first that a recording has is used
    is_expected: bool  # whether any module with these weights must have one of them


def counterparts(log: TraceLog) -> dict[PondKey, Counterparts]:
    steps = {(step.stage, step.pond): step for step in reversed(log.steps)}
    if log.is_recording:
        return {pond: Counterparts([step.pond], True) for pond, step in steps.items()}

    layers = {pond: layer for pond, step in steps.items() if (layer := _layer_of(step, steps))}
    containers = {(stage, parent) for (stage, _), layer in layers.items() for parent in _parents(layer)}
    inputs = defaultdict(list)
    read_by_layers = set()
    for pond, step in reversed(steps.items()):
        name = _first_name(step)
        if (step.stage, name) not in containers:
            inputs[step.stage, step.reads[0]].append(name + INPUT_SUFFIX)
        if layers.get(pond) == name:
            read_by_layers.add((step.stage, step.reads[0]))

    # What a last layer gives is no module's input, if only some tokens go on or the plan ends there.
    for step in steps.values():
        if step.machine == "take_tokens" and (last := NUMBERED_LAYER.match(step.reads[0])):
            inputs[step.stage, step.reads[0]].append(last[0])
        elif step.is_output and step.machine.endswith("add") and (last := NUMBERED_LAYER.match(_last_term(step))):
            inputs[step.stage, step.pond].append(last[0])

    found = {}
    for pond, step in steps.items():
        # The attention that is named `self_attn` comes before `self_attn.o_proj`, and that module's output after it.
        has_own_name = pond not in containers and step.machine not in PRIVATE_LAYOUTS
        outputs = [step.pond] if has_own_name else []
        if step.pond == "logits":  # what the model returns comes first, as it may be changed after `lm_head`
            outputs += [ROOT_OUTPUT, "lm_head"] if pond in layers else [ROOT_OUTPUT]
        elif step.is_output and pond in layers and not step.replaces:
            outputs.append(layers[pond])
        is_expected = pond in read_by_layers or layers.get(pond) in outputs or step.pond == "logits"
        found[pond] = Counterparts(outputs + inputs[pond], is_expected)
    return found


def _first_name(step: LoggedStep) -> str:
    """Name the step that reads this one's input: the first that it stands for, if it is fused."""
    return step.replaces[0] if step.replaces else step.pond


def _last_term(step: LoggedStep) -> str:
    """Name what a sum adds to the stream."""
    return step.replaces[0] if step.replaces else step.reads[-1]


def _layer_of(step: LoggedStep, written: dict[PondKey, LoggedStep]) -> str:
    """Return the path of the first weight that the step reads, or nothing.

    Weights are the ponds that no step writes.
    """
    if step.machine == "cached_attention":  # its sinks belong to the module around it
        return ""
    for name in step.reads[1:]:
        if (step.stage, name) not in written and "." in name and not name.endswith("_cache"):
            return name.rpartition(".")[0]
    return ""


def _parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts))]
