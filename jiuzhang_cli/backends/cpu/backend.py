"""Chooses a kernel for each step of a lowered plan. The same choice gives the memory budget and the binding."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property, partial

import numpy as np

from jiuzhang_cli.backends.cpu.compiled.sizes import converts_float16
from jiuzhang_cli.backends.cpu.kernels import (
    attention,
    convolution,
    encoder_products,
    experts,
    norms,
    products,
    recurrence,
    rowwise,
    strassen,
    with_torch,
)
from jiuzhang_cli.backends.cpu.kernels.kernel import Kernel, Operands, Workspace
from jiuzhang_cli.backends.cpu.launches import BoundStep, launches_of
from jiuzhang_cli.backends.cpu.processor import target_processor
from jiuzhang_cli.backends.cpu.team import OwnTeam, Team, TorchTeam, openmp_parallel
from jiuzhang_cli.backends.passes.rewrites import drop_unread, fuse, hoist, rewritten, share_rows, widen_vectors
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.machine import MACHINES
from jiuzhang_cli.engine.plan import TURNED, Attributes, Plan, Spec, Step
from jiuzhang_cli.engine.scheduler import Bind, Launch
from jiuzhang_cli.machines.fused import USUAL_FUSIONS

# Compiling kernels takes seconds the first time. A plan earns that back if it decodes text, or is this heavy.
HEAVY_FLOPS = 2e10
# Only Torch has a kernel for the one that is left out.
FUSIONS_FOR_TEXT = tuple(name for name in USUAL_FUSIONS if name != "gated_add")

# A step goes to the first kernel that accepts it, or else to its machine's plain compute.
COMPILED_KERNELS: tuple[type[Kernel], ...] = (
    encoder_products.PairedProduct,
    encoder_products.EncoderProduct,
    encoder_products.EncoderQ8Product,
    products.IntegerProduct,
    products.NarrowProduct,
    products.OrderedProduct,
    strassen.StrassenProduct,
    products.WideProduct,
    products.UnpackingProduct,
    products.PartialProduct,
    rowwise.Concat,
    attention.PagedAttention,
    attention.UpdateCache,
    attention.PackedAttention,
    attention.UnmaskedAttention,
    experts.MixtureOfExperts,
    convolution.Winograd,
    convolution.Strided,
    norms.RmsNorm,
    norms.BareRmsNorm,
    norms.LayerNorm,
    norms.GroupNorm,
    recurrence.ShortConvolution,
    recurrence.LogDecay,
    recurrence.DeltaRule,
    rowwise.SigmoidGate,
    rowwise.Swiglu,
    rowwise.Embedding,
    rowwise.Sinusoids,
    rowwise.Rope,
    rowwise.TakeTokens,
    rowwise.Take,
    rowwise.Elementwise,
    rowwise.Scaling,
    rowwise.Edit,
)
TORCH_KERNELS: tuple[type[Kernel], ...] = (
    with_torch.RepeatedProduct,
    with_torch.PlainProduct,
    with_torch.GatedProduct,
    with_torch.StridedConvolution,
    with_torch.RmsNorm,
    with_torch.NeighbourRope,
    with_torch.SmallPrefixedAttention,
    with_torch.InPlace,
)
# For a plan that would not earn back compiling. Integer products stay, so that `quant` means one thing.
LIGHT_KERNELS: tuple[type[Kernel], ...] = (products.IntegerProduct, *TORCH_KERNELS)


def total_flops(plan: Plan, specs: Mapping[str, Spec]) -> int:
    """Count the FLOPs at this run's shapes, so that its kernels do not depend on the room left in the plan."""

    @cache  # a model's layers repeat
    def flops(machine: str, attributes: Attributes, *out_and_reads: Spec) -> int:
        return MACHINES[machine].flops(*out_and_reads, **dict(attributes))

    return sum(
        flops(step.machine, step.attributes, specs[step.write], *[specs[name] for name in step.reads])
        for step in plan.steps
    )


def narrow_caches(plan: Plan) -> Plan:
    """Hold a quantised text model's keys and values in float16, which loses far less than its products do.

    With a long context, they are as many bytes to read for each token as the weights.
    """
    if not plan.traits.by_token or not any(pond.spec.is_packed for pond in plan.having("weight")):
        return plan
    attended = {name for step in plan.steps if MACHINES[step.machine].kind == "attention" for name in step.reads}
    caches = [pond.name for pond in plan.having("cache") if pond.name in attended]
    return plan.with_dtypes(dict.fromkeys(caches, "float16")) if converts_float16(target_processor().features) else plan


def turn_keys(plan: Plan) -> Plan:
    """Lay each page of a text model's keys out as [channel, position], which is how attention multiplies them."""
    keys = {step.reads[1] for step in plan.steps if step.machine in ("cached_attention", "cached_image_attention")}
    return plan.with_specs({name: plan.specs[name]._replace(format=TURNED) for name in keys})


def choose(candidates: Iterable[type[Kernel]], operands: Operands) -> Kernel:
    for candidate in candidates:
        if operands.step.machine in candidate.machines and (kernel := candidate(operands)).accepts():
            return kernel
    return with_torch.Plain(operands)


class CpuBackend:
    """The tuned backend for a CPU. Its threads and its workspace are its own, so two backends can run at once."""

    def __init__(self, threads: int, note: Callable[[str], None]) -> None:
        self.threads = threads
        self.note = note
        self.workspace = Workspace()

    @cached_property
    def own_team(self) -> Team:
        return OwnTeam(self.threads)

    @cached_property
    def team_beside_torch(self) -> Team:
        return TorchTeam(self.threads) if openmp_parallel() else self.own_team

    def lower(self, plan: Plan) -> Plan:
        only = FUSIONS_FOR_TEXT if plan.traits.by_token else USUAL_FUSIONS
        fusions = (partial(fuse, only=only), encoder_products.fuse_activations)
        return rewritten(plan, drop_unread, share_rows, *fusions, widen_vectors, narrow_caches, turn_keys, hoist)

    def kernels(self, plan: Plan, steps: Iterable[Step], specs: Mapping[str, Spec]) -> dict[Step, Kernel]:
        """Choose each step's kernel. Steps that differ only in their ponds' names, as layers do, share one."""
        is_compiled = plan.traits.by_token or total_flops(plan, specs) >= HEAVY_FLOPS
        candidates = COMPILED_KERNELS + TORCH_KERNELS if is_compiled else LIGHT_KERNELS
        shared: dict[object, Kernel] = {}
        kernels = {}
        for step in steps:
            reads = tuple([specs[name] for name in step.reads])
            sort = (step.machine, step.attributes, reads, plan.specs[step.reads[0]])
            kernel = shared.get(sort)
            if kernel is None:
                operands = Operands(plan, step, specs[step.write], reads, self.threads)
                kernel = shared[sort] = choose(candidates, operands)
            kernels[step] = kernel
        return kernels

    def spare_bytes(self, plan: Plan) -> int:
        spares = [kernel.spare_bytes() for kernel in self.kernels(plan, plan.distinct_steps, plan.specs).values()]
        return max(spare.workspace for spare in spares) + max(spare.temporary for spare in spares)

    def binder(self, plan: Plan, specs: Mapping[str, Spec], rows: Mapping[str, np.ndarray]) -> Bind:
        return partial(self.launches, self.kernels(plan, plan.steps, specs))

    def launches(
        self, kernels: Mapping[Step, Kernel], steps: Sequence[Step], buffers: Mapping[str, Buffer], stepwise: bool
    ) -> list[Launch]:
        """Bind these steps, which may be only a part of their plan, to their kernels and buffers."""
        distinct = set(kernels.values())
        team = self.team_beside_torch if any(kernel.uses_torch for kernel in distinct) else self.own_team
        workspace = self.workspace.at_least(max(kernel.regions.nbytes for kernel in distinct))
        bound = []
        for step in steps:
            kernel = kernels[step]
            out = buffers[step.write]
            reads = [buffers[name] for name in step.reads]
            changing = [buffers[name] for name in step.reads if kernel.operands.plan.pond[name].role != "weight"]
            bound.append(BoundStep(kernel.bind(out, reads, workspace), out, changing, owners=(reads, workspace)))
        return launches_of(bound, team, self.note, stepwise)
