"""The package's layers, and what each command may import."""

import ast
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from tests.by_hand.check_arm import KERNEL_TESTS
from tests.helpers import checkpoints
from tests.helpers.imports import HEAVY, modules_after
from tests.helpers.processes import ROOT, SAMPLES
from tests.helpers.scripts import run_python

PACKAGE = ROOT / "jiuzhang_cli"
TASKS = ["text", "images", "embeddings"]
# A module imports only from its own line and later ones.
LAYERS = [
    ["__init__", "__main__"],
    ["cli"],
    ["server"],
    ["batches"],
    ["inspection"],
    ["families"],
    ["pulling"],
    ["model"],
    TASKS,
    ["multimodal"],
    ["editing"],
    ["runtime"],
    ["checkpoints"],
    ["models"],
    ["backends"],
    ["machines"],
    ["engine"],
    ["attention"],
    ["registry"],
    [
        "declared",
        "errors",
        "files",
        "isolation",
        "system",
        "text_input",
        "time_limit",
        "units",
    ],
]
RANKS = {name: rank for rank, names in enumerate(LAYERS) for name in names}
FILES = {".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in PACKAGE.rglob("*.py")}


def imported_by(file):
    """Wherever the statement stands: in a function, and under TYPE_CHECKING, too."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                if alias.name != "__version__":
                    yield inner if inner in FILES or f"{inner}.__init__" in FILES else node.module


IMPORTS = {module: set(imported_by(file)) for module, file in FILES.items()}


def own_imports(module):
    names = (name for name in IMPORTS[module] if name.startswith("jiuzhang_cli"))
    return {name if name in FILES else f"{name}.__init__" for name in names}


def rank(module):
    """Give a module's layer.

    The registry and the descriptor's type lie lowest, and a family's own code above the tasks.
    """
    is_registry = module in ("jiuzhang_cli.families.registry", "jiuzhang_cli.families.family")
    return RANKS["registry" if is_registry else module.split(".")[1]]


def test_imports_point_down():
    for module in FILES:
        upward = [name for name in own_imports(module) if rank(name) < rank(module)]
        assert not upward, module


def test_no_task_imports_another():
    for module in FILES:
        if module.split(".")[1] in TASKS:
            tasks = {name.split(".")[1] for name in [module, *own_imports(module)]} & set(TASKS)
            assert len(tasks) == 1, module


def test_no_files_import_each_other_in_a_circle():
    graph = {module: own_imports(module) - {module} for module in FILES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(FILES)


def test_tests_share_code_only_through_their_helpers():
    for file in (ROOT / "tests").rglob("*.py"):
        assert not [name for name in imported_by(file) if name.startswith("tests.") and ".test_" in name], file


def test_only_oracles_and_the_inspection_tools_import_a_peer():
    for module, names in IMPORTS.items():
        peers = {name.partition(".")[0] for name in names} & {"transformers", "diffusers"}
        oracles = [name for name in names if name.endswith(".oracle")]
        may_compare = module.startswith("jiuzhang_cli.inspection.") or module.endswith(".oracle")
        assert may_compare or not (peers or oracles), module


@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_text_needs_neither_torch_nor_numba(jz, tmp_path, family):
    model = checkpoints.llama(tmp_path / "model", **checkpoints.FAMILIES[family])
    Path("rows.txt").write_text("hi\n" + "a longer prompt " * 20 + "\n")
    command = ["gen-text", "-m", model, "--batch", "rows.txt", "-n", 3, "--device", "auto"]
    assert jz(*command).code == 0  # which compiles any kernel that is not cached yet
    assert not modules_after(*command) & (HEAVY | {"PIL"})


@pytest.mark.parametrize(
    "arguments",
    [
        ["gen-text", "hi", "-n", 3, "--temperature", 1],
        ["trace", "--stats", "--log", "/dev/null", "gen-text", "hi", "-n", 3],
        ["gen-text", "hi", "--schema", SAMPLES / "pond.schema.json", "--quant", "q8"],
        ["trace", "gen-text", "hi", "-n", 2],
        ["mask", "--prompt", "hi"],
    ],
    ids=lambda arguments: " ".join(map(str, arguments[:3])),
)
def test_nor_do_the_other_text_commands(jz, tmp_path, arguments):
    model = checkpoints.llama(tmp_path / "model", hidden_size=192)
    assert jz(*arguments, "-m", model).code == 0
    assert not modules_after(*arguments, "-m", model) & HEAVY


@pytest.mark.parametrize(
    "arguments",
    [
        ["trace", "--dry-run", "gen-text", "--ids", "1,2", "-n", 2, "-m", SAMPLES / "jiuzhang-text"],
        ["trace", "--dry-run", "gen-image", "a pond", "--steps", 1, "-m", SAMPLES / "jiuzhang-image"],
        ["trace", "--dry-run", "gen-image", "a frog"],
        ["mask", "-m", "sticker", "--prompt", "a frog"],
    ],
    ids=["text", "sd", "sticker", "mask"],
)
def test_nor_do_dry_runs_and_masks(arguments):
    assert not modules_after(*arguments) & HEAVY


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["gen-text", "--help"], HEAVY - {"rich"} | {"tokenizers"}),
        (["mask", "--segments", "text,img0,target", "-o", "mask.safetensors"], HEAVY),
        (["mask", "--segments", "text,img0,target", "-o", "mask.svg"], {"torch", "numba"}),
        (["gen-image", "a frog"], HEAVY - {"torch"}),
        (["trace", "gen-image", "a frog"], {"numba"}),
    ],
)
def test_other_heavy_imports_wait(arguments, unwanted, tmp_path):
    assert not modules_after(*arguments, cwd=tmp_path) & unwanted


@pytest.mark.skipif(sys.platform != "linux", reason="it counts Linux's page faults")
def test_no_depth_of_calls_makes_a_command_map_memory_at_each_call():
    script = """
import resource, jiuzhang_cli.__main__ as start, jiuzhang_cli.cli.main as command
def call_at_each_depth(depth):
    for _ in range(100):
        (lambda: None)()
    return depth and call_at_each_depth(depth - 1)
def count_faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    call_at_each_depth(600)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
command.main = count_faults
start.main()
"""
    assert int(run_python(script).stdout) < 100


def test_the_kernel_tests_that_run_under_emulation_need_no_peer():
    modules = ", ".join(file.removesuffix(".py").replace("/", ".") for file in KERNEL_TESTS)
    script = f"import sys; sys.path.insert(0, {str(ROOT)!r}); import {modules}; print(*sys.modules)"
    assert not {"transformers", "diffusers"} & set(run_python(script).stdout.split())
