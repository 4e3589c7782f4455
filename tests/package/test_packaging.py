"""The wheel, installed outside the checkout and run with no compiler on the path."""

import ast
import os
import re
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import packages_distributions, version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.helpers.processes import ROOT

PEERS = {
    "transformers",
    "diffusers",
    "llama_cpp",
    "openvino",
    "onnxruntime",
    "sentence_transformers",
}  # `bench --against` says how to install them


def test_the_wheel_runs_from_a_read_only_folder(llama, tmp_path):
    """The new environment borrows this one's dependencies, which the next test holds to the declared ones."""
    pip, home = [sys.executable, "-m", "pip", "-q", "--disable-pip-version-check"], tmp_path / "new environment"
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, ROOT], check=True)
    venv.create(home, symlinks=True)
    subprocess.run([*pip, "--python", home / "bin/python", "install", "--no-deps", *tmp_path.glob("*.whl")], check=True)
    (package,) = home.glob("lib/*/site-packages/jiuzhang_cli")
    (package.parent / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def listing():
        return {path: path.stat().st_mtime_ns for path in package.rglob("*")}

    before = listing()  # root could write in spite of the mode
    subprocess.run(["chmod", "-R", "a-w", package], check=True)
    settings = {
        "env": {"PATH": str(home / "bin"), "HOME": str(tmp_path), "JZ_DEVICE": "cpu"},
        "cwd": tmp_path,
        "text": True,
    }
    where = subprocess.check_output(
        ["python", "-c", "import jiuzhang_cli; print(jiuzhang_cli.__path__[0])"], **settings
    )
    assert where.strip() == str(package)
    assert subprocess.check_output(["jz", "gen-image", "a frog", "-o", "frog.png"], **settings) == "frog.png\n"
    assert subprocess.check_output(["jz", "gen-text", "hi", "-m", llama, "-n", "4"], **settings).strip()
    assert listing() == before and any((tmp_path / ".cache/jiuzhang/kernels").iterdir())
    assert sorted(os.listdir(home / "share/man/man1")) == sorted(os.listdir(ROOT / "man"))  # noqa: PTH208
    subprocess.run(["chmod", "-R", "u+w", package], check=True)


def test_the_declared_dependencies_are_exactly_what_is_imported():
    project, imported = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"], set()
    for file in Path(ROOT, "jiuzhang_cli").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                imported |= {name.partition(".")[0] for name in names}
    outside, owners = imported - sys.stdlib_module_names - PEERS - {"jiuzhang_cli"}, packages_distributions()
    extras = project["optional-dependencies"]
    declared = [Requirement(line).name for line in project["dependencies"] + extras["ray"] + extras["serve"]]
    assert {canonicalize_name(owners[name][0]) for name in outside} == set(map(canonicalize_name, declared))


def test_no_allowed_pillow_lacks_a_format_that_is_read():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (pillow,) = [requirement for requirement in map(Requirement, dependencies) if requirement.name == "pillow"]
    assert list(pillow.specifier.filter(["11.0.0", "11.2.1", "11.3.0"])) == ["11.3.0"]


def test_each_library_whose_internals_are_used_has_an_upper_bound():
    # Their internals have no telltale names: LLVM's intrinsics, and methods that we override.
    used = {"jinja2", "llvmlite", "typer", "uvicorn"}
    for file in Path(ROOT, "jiuzhang_cli").rglob("*.py"):
        used |= set(re.findall(r"\b(\w+)(?:\.\w+)*\.(?:_[a-zA-Z]|core\b)", file.read_text(encoding="utf-8")))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = map(Requirement, project["dependencies"] + extras["ray"] + extras["serve"])
    # NumPy's are only names that an old pickle may hold.
    bounded = {each.name: each.specifier for each in declared if each.name in used - {"numpy"}}
    assert {"numba", "ray", "torch"} <= set(bounded)
    for name, allowed in bounded.items():
        assert f"{Version(version(name)).major}.999" not in allowed, name
    assert "2.14.1" in bounded["torch"]  # a bound must not shut out a version that worked
