"""How the tensors in a text model's files differ from the weights of its plan."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

from jiuzhang_cli.engine.plan import FLOAT8, Plan, Pond, Spec, Step

HEAD = "lm_head.weight"
# What the names of a decoder start with in a checkpoint that also has a tower. Releases of transformers differ.
NESTED = re.compile(r"^(language_model\.model|model\.language_model|language_model)\.")


class Storage(NamedTuple):
    """How a checkpoint's tensors differ from a plan's weights. The patterns are globs over the plan's names."""

    unread: tuple[str, ...] = ()  # shipped, and knowingly left alone
    transposed: tuple[str, ...] = ()  # matrices stored as [inputs, outputs]
    prefix: str = ""  # which some checkpoints put before the names
    renamed: Mapping[str, str] = MappingProxyType({})  # from a stored name to the plan's
    is_nested: bool = False  # whether the names may start as NESTED does
    scaled: frozenset[str] = frozenset()  # the matrices stored in 8-bit floats, each with a `weight_scale_inv`
    packed: Mapping[str, str] = MappingProxyType({})  # by pattern, the type of block that the config says they are in
    arrange: Callable[[dict[str, Any]], dict[str, Any]] | None = None  # makes the plan's tensors from the stored ones

    def plan_name(self, stored_name: str) -> str:
        name = unnested(stored_name) if self.is_nested else stored_name.removeprefix(self.prefix)
        return self.renamed.get(stored_name, name)


def unnested(name: str) -> str:
    """Give the name that a decoder's tensor would have in a checkpoint with no tower."""
    return HEAD if name.endswith(HEAD) else NESTED.sub("model.", name)


def with_scales(plan: Plan, scaled: Collection[str]) -> Plan:
    """Have a plan read these matrices as 8-bit floats, and multiply each product with one by that matrix's scale.

    So they stay in their file as they are, and nothing is rounded. This comes after any LoRA, which takes no scale.
    """
    ponds = dict(plan.pond)
    steps = []
    for step in plan.steps:
        if step.machine != "linear" or step.reads[1] not in scaled:
            steps.append(step)
            continue
        _, name = step.reads  # a bias would be scaled too
        matrix = ponds[name]
        scale = matrix._replace(name=f"{name}_scale_inv", spec=Spec((1,), matrix.dtype))
        unscaled = Pond(f"{step.write}.unscaled", "scratch", plan.specs[step.write])
        ponds |= {name: matrix._replace(spec=Spec(matrix.shape, FLOAT8)), scale.name: scale, unscaled.name: unscaled}
        steps += [
            step._replace(write=unscaled.name),
            Step("compute", "multiply", (unscaled.name, scale.name), step.write),
        ]
    traits = plan.traits._replace(needs_range=True)  # an unscaled sum may pass what float16 holds
    return replace(plan.with_steps(steps, ponds.values()), traits=traits)


def resolve_tying(tied: bool, storage: Storage, names: Collection[str], embedding: str) -> tuple[bool, Storage]:
    """Say from the stored `names` whether the output head is the `embedding` table, and give the storage for that.

    transformers ties the two only as far as the files allow. If both are stored, each is used as it is: merging an
    adapter leaves them different while the config still says tied. If only the head is stored, it serves as both.
    """
    plan_names = {storage.plan_name(name) for name in names}
    if not tied or HEAD not in plan_names:
        return tied, storage
    if embedding in plan_names:
        return False, storage
    return True, storage._replace(renamed={**storage.renamed, HEAD: embedding})
