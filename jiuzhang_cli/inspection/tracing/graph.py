"""The plans that a run used, as a file: whole as JSON, or with their stacks folded as DOT or Mermaid."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.engine.scheduler import Event
from jiuzhang_cli.files import write_whole
from jiuzhang_cli.inspection.tracing.folding import HOISTED, Place, places
from jiuzhang_cli.inspection.tracing.log_format import Record

FORMAT = 1
FILLS = {"input": "#FBEBC8", "scratch": "#DCEEF9", "cache": "#C8EBE0", "output": "#F3DCE9"}


class Node(NamedTuple):
    key: str
    lines: tuple[str, ...]
    role: str
    stack: str


class Edge(NamedTuple):
    source: str
    target: str
    is_from_earlier_layer: bool


class Folded(NamedTuple):
    key: str
    title: str
    nodes: list[Node]
    edges: list[Edge]
    layers: dict[str, int]  # the count in each stack


class Graph:
    """Listens to a run, and keeps each plan as its backend lowered it."""

    def __init__(self) -> None:
        self.plans: list[Plan] = []
        self._last: Plan | None = None

    def __call__(self, record: Record, event: Event) -> None:
        plan = event.stage.plan
        if plan is not self._last and plan not in self.plans:
            self.plans.append(plan)
        self._last = plan

    def save(self, path: Path, title: str) -> None:
        suffix = path.suffix.lower()
        if suffix == ".json":
            plans = [json.loads(plan.to_json()) for plan in self.plans]
            lines = [json.dumps({"format": FORMAT, "model": title, "plans": plans})]
        else:
            folded = [fold(plan, f"p{number}") for number, plan in enumerate(self.plans)]
            lines = list(_dot(folded, title) if suffix == ".dot" else _mermaid(folded))
        write_whole(path, "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))


def fold(plan: Plan, key: str) -> Folded:
    """Give a stack one node for each pond of a layer, and any other block of steps one node. Weights are left out."""
    found = places(plan)
    names = {pond.name: pond.name for pond in plan.having("input")}  # of each pond's node
    members: dict[str, list[int]] = {}
    for index, (step, place) in enumerate(zip(plan.steps, found, strict=True)):
        names[step.write] = _node_name(place)
        members.setdefault(names[step.write], []).append(index)
    read_caches = [pond for pond in plan.having("cache") if pond.name not in names]
    if read_caches:
        names |= {pond.name: f"{len(read_caches)} caches" for pond in read_caches}
    keys = {name: f"{key}n{number}" for number, name in enumerate(dict.fromkeys(names.values()))}

    given = {names[pond.name]: pond for pond in (*plan.having("input"), *read_caches)}
    nodes = [Node(keys[name], (name, str(list(pond.shape))), pond.role, "") for name, pond in given.items()]
    nodes += [_node(plan, found, keys[name], name, indexes) for name, indexes in members.items()]
    written_in = {step.write: place for step, place in zip(plan.steps, found, strict=True)}
    edges = []
    for step, place in zip(plan.steps, found, strict=True):
        for read in step.reads:
            if read in names and names[read] != names[step.write]:
                source = written_in.get(read)
                is_earlier = bool(
                    source and place.stack and source.stack == place.stack and source.layer != place.layer
                )
                edges.append(Edge(keys[names[read]], keys[names[step.write]], is_earlier))
    stacks = dict.fromkeys(place.stack for place in found if place.stack)
    layers = {stack: len({place.layer for place in found if place.stack == stack}) for stack in stacks}
    return Folded(key, f"{plan.stage}: {len(plan.steps):,} steps", nodes, list(dict.fromkeys(edges)), layers)


def _node_name(place: Place) -> str:
    """Name the node that a pond belongs to.

    Outside a stack, a node is a block within a layer, such as `down_blocks.0.resnets.1`, or else one pond.
    """
    if place.layer == HOISTED:
        return HOISTED
    if place.stack or not place.pond.startswith(f"{place.layer}."):
        return place.pond
    block = re.match(r".*?\.\d+\.\w+\.\d+(?=\.|$)|.*?\.\d+(?=\.)", place.pond)
    return block[0] if block and not place.pond.endswith(".concat") else place.pond


def _node(plan: Plan, found: list[Place], key: str, name: str, indexes: list[int]) -> Node:
    first = found[indexes[0]]
    in_first_layer = [index for index in indexes if found[index].layer == first.layer]
    last = plan.steps[in_first_layer[-1]]
    machines = dict.fromkeys(plan.steps[index].machine for index in indexes)  # layers may differ in them
    work = " or ".join(machines) if len(in_first_layer) == 1 else f"{len(in_first_layer)} steps"
    pond = plan.pond[last.write]
    return Node(key, (name.removeprefix(f"{first.stack}."), f"{work} {list(pond.shape)}"), pond.role, first.stack)


def _dot_text(*lines: str) -> str:
    """Quote lines as a label, in which a backslash or an ampersand would otherwise start an escape."""
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return '"' + "\\n".join(escaped) + '"'


def _dot(plans: list[Folded], title: str) -> Iterator[str]:
    def node_lines(plan: Folded, stack: str, indent: str) -> Iterator[str]:
        for node in plan.nodes:
            if node.stack == stack:
                yield f'{indent}{node.key} [label={_dot_text(*node.lines)}, fillcolor="{FILLS[node.role]}"]'

    yield "digraph plans {"
    yield f"  graph [label={_dot_text(title)}, labelloc=t, fontname=Helvetica, ranksep=0.25]"
    yield '  node [shape=box, style="rounded,filled", fontname=Helvetica, fontsize=10]'
    yield "  edge [fontname=Helvetica, fontsize=9, arrowsize=0.7]"
    for plan in plans:
        yield f"  subgraph cluster_{plan.key} {{"
        yield f"    label={_dot_text(plan.title)}"
        yield from node_lines(plan, "", "    ")
        for number, (stack, count) in enumerate(plan.layers.items()):
            yield f"    subgraph cluster_{plan.key}s{number} {{"
            yield f"      label={_dot_text(f'{stack} × {count}')}"
            yield from node_lines(plan, stack, "      ")
            yield "    }"
        for edge in plan.edges:
            looks = " [style=dashed, constraint=false]" if edge.is_from_earlier_layer else ""
            yield f"    {edge.source} -> {edge.target}{looks}"
        yield "  }"
    yield "}"


def _mermaid_text(*lines: str) -> str:
    """Quote lines as a label, with a numbered entity for whatever Mermaid could read as markup."""
    escaped = (re.sub(r"[^\w .,:×\[\]()]", lambda match: f"#{ord(match[0])};", line) for line in lines)
    return '"' + "<br>".join(escaped) + '"'


def _mermaid(plans: list[Folded]) -> Iterator[str]:
    def node_lines(plan: Folded, stack: str, indent: str) -> Iterator[str]:
        for node in plan.nodes:
            if node.stack == stack:
                yield f"{indent}{node.key}({_mermaid_text(*node.lines)}):::{node.role}Pond"

    yield "flowchart TD"
    for role, fill in FILLS.items():
        yield f"  classDef {role}Pond fill:{fill},stroke:#555555,color:#000000"
    for plan in plans:
        yield f"  subgraph {plan.key} [{_mermaid_text(plan.title)}]"
        yield "    direction TB"
        yield from node_lines(plan, "", "    ")
        for number, (stack, count) in enumerate(plan.layers.items()):
            yield f"    subgraph {plan.key}s{number} [{_mermaid_text(f'{stack} × {count}')}]"
            yield from node_lines(plan, stack, "      ")
            yield "    end"
        for edge in plan.edges:
            yield f"    {edge.source} {'-.->' if edge.is_from_earlier_layer else '-->'} {edge.target}"
        yield "  end"
