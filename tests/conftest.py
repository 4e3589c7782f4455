import io
import json
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from jiuzhang_cli.cli.main import run
from jiuzhang_cli.engine import streaming
from jiuzhang_cli.engine.device import Device
from jiuzhang_cli.runtime import budget, loading
from jiuzhang_cli.text import drafting, lookahead
from tests.helpers import checkpoints, klein_checkpoints, sd_checkpoints

os.environ["JZ_DEVICE"] = "cpu"  # test_gpu.py asks for a card by name
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@dataclass
class Outcome:
    code: int
    stdout: bytes
    stderr: str

    @property
    def text(self):
        assert self.code == 0, self.stderr
        return self.stdout.decode()

    @property
    def json(self):
        return json.loads(self.text)

    def refuses(self, code, *words):
        """Assert a failure with one short message that names its cause, and no result."""
        assert (self.code, self.stdout) == (code, b""), self.stderr
        message = self.stderr[self.stderr.index("jz: ") :]
        assert message.count("\n") <= 2 and "Unexpected" not in message, message
        assert all(word in message for word in words), message


@pytest.fixture
def jz(capsysbinary, monkeypatch, tmp_path):
    """Run the command in this process, in an empty folder."""
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    for name in ("JZ_TEXT_MODEL", "JZ_IMAGE_MODEL", "JZ_DEBUG"):
        monkeypatch.delenv(name, raising=False)

    def invoke(*arguments, stdin=b""):
        """`stdin` is the bytes of a file, or a file that is open already."""
        if isinstance(stdin, bytes):
            (tmp_path / "stdin").write_bytes(stdin)
            stdin = (tmp_path / "stdin").open("rb")
        capsysbinary.readouterr()
        with io.TextIOWrapper(stdin) as opened:
            monkeypatch.setattr(sys, "stdin", opened)
            code = run([str(argument) for argument in arguments])
        stdout, stderr = capsysbinary.readouterr()
        return Outcome(code, stdout, stderr.decode())

    return invoke


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return checkpoints.llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return checkpoints.qwen_image(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="session")
def klein(tmp_path_factory):
    return klein_checkpoints.klein(tmp_path_factory.mktemp("klein"))


@pytest.fixture(scope="session")
def sd(tmp_path_factory):
    return sd_checkpoints.stable_diffusion(tmp_path_factory.mktemp("sd"))


@pytest.fixture
def own_llama(llama, tmp_path):
    """Give a copy to damage."""
    return shutil.copytree(llama, tmp_path / "my llama")


@pytest.fixture
def own_qwen(qwen, tmp_path):
    return shutil.copytree(qwen, tmp_path / "my qwen")


@pytest.fixture
def among_code(jz):
    """Fill the current folder with Python files, as a checkpoint's may be. None may be imported."""
    for module in ("jiuzhang_cli", "torch", "numba", "tokenizers"):
        Path(f"{module}.py").write_text(f"raise SystemExit('{module}.py was run')")


@pytest.fixture
def small_scale(monkeypatch):
    """Make the budget count the plans alone, and even the test checkpoints' weights worth streaming."""
    for module, name, value in [
        (Device, "used_bytes", lambda _: 0),
        (Device, "reserve_bytes", 0),
        (loading, "PACKING_BYTES", 0),
        (budget, "SMALLEST_STREAMED", 1024),
        (streaming, "WINDOW_BYTES", 4096),
        (loading, "TORCH_BYTES", 0),
    ]:
        monkeypatch.setattr(module, name, value)


@pytest.fixture
def in_process(monkeypatch):
    """Run the reference of `trace --against` in this process."""
    from jiuzhang_cli.inspection.divergence import against
    from tests.helpers.traces import ReferenceHere

    monkeypatch.setattr(against, "Child", ReferenceHere)


@pytest.fixture
def reckless(monkeypatch):
    """Every guess is checked, and one token is enough to guess from, so that random weights meet hits and misses."""
    monkeypatch.setattr(lookahead, "NGRAM", 1)
    monkeypatch.setattr(lookahead, "LEAST_HIT_RATE", 0)
    monkeypatch.setattr(lookahead.Costs, "rate", 0)
    monkeypatch.setattr(drafting, "READING_SHARE", 0)
