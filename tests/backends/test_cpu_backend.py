"""Whole models on the CPU backend: its threads, its imports and its kernel cache."""

import gc
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import jiuzhang_cli
from jiuzhang_cli.backends.cpu import cache, program
from jiuzhang_cli.backends.cpu.backend import CpuBackend
from jiuzhang_cli.backends.cpu.cache import Routine
from jiuzhang_cli.backends.cpu.team import OwnTeam, TorchTeam
from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.errors import RunError
from jiuzhang_cli.inspection.benchmarks.contenders.ours import LoneSequence
from jiuzhang_cli.runtime.options import Options
from jiuzhang_cli.runtime.session import Session
from jiuzhang_cli.text.model import TextModel
from tests.helpers import checkpoints
from tests.helpers.cases import Draw
from tests.helpers.processes import JZ, PIPES


def loaded(folder, prompt_tokens, positions, **options):
    return LoneSequence(TextModel(Source("model", folder), Session(Options(**options))), prompt_tokens, positions)


def some_logits(decoding, prompt_tokens):
    decoding.rewind(0)
    first = decoding.feed([*range(10, 10 + prompt_tokens)]).tolist()
    return [first, *(decoding.advance(token).tolist() for token in range(40))]


def run_python(code, *arguments, **environment):
    command = [sys.executable, "-P", "-c", code, *map(str, arguments)]
    finished = subprocess.run(command, env=os.environ | environment, text=True, timeout=300, **PIPES)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def workers():
    return {thread for thread in threading.enumerate() if thread.name.startswith("jz-kernels")}


@pytest.mark.parametrize("seed", range(20))
def test_a_model_of_any_sizes_runs_as_on_the_reference_backend(tmp_path, seed):
    d = Draw(seed)
    key_heads = d.size(3)
    length = d.choice([1, d.size(48), 49 + d.size(200)])
    config = {
        "model_type": "llama",
        "hidden_size": d.size(300),
        "intermediate_size": d.size(600),
        "vocab_size": d.size(400),
        "num_attention_heads": key_heads * d.size(9),
        "num_key_value_heads": key_heads,
        "num_hidden_layers": 1,
        "head_dim": d.choice([2, 254, 256, 258, 4096, 2 * d.size()]),
        "dtype": str(d.weight_type).removeprefix("torch."),
    }
    (tmp_path / "config.json").write_text(json.dumps(config))

    def logits(**options):
        decoding = loaded(tmp_path, length, length + 1, random_weights=True, **options)
        return [decoding.feed([n % config["vocab_size"] for n in range(length)]).copy(), decoding.advance(0)]

    np.testing.assert_allclose(logits(threads=1 + seed % 3), logits(backend="reference"), rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "mistral", "hunyuan moe"])
def test_a_long_prompt_gives_the_same_bits_wherever_it_is_cut(tmp_path, family):
    decoding = loaded(checkpoints.llama(tmp_path, **checkpoints.FAMILIES[family]), 250, 250)
    prompt = range(7, 257)
    whole = decoding.feed([*prompt]).copy()
    for known in (3, 50, 95, 170, 249):
        decoding.rewind(known)
        assert np.array_equal(decoding.feed([*prompt][known:]), whole)


EVERY_FAMILY = """
import sys
import jiuzhang_cli as jz
for folder in sys.argv[1:]:
    for quant in ("none", "q4"):
        model = jz.load(folder, quant=quant)
        for length in (3, 600):
            assert len(model.generate(ids=[9] * length, max_tokens=3, ignore_eos=True).token_ids) == 3
print(sorted({"torch", "numba"} & sys.modules.keys()))
"""


def test_no_text_family_imports_torch_or_numba(tmp_path):
    families = ["biased float32", "mistral", "qwen2, window", "qwen3", "gpt2", "hunyuan moe"]
    settings = [checkpoints.FAMILIES[family] for family in families] + [{"head_dim": 320}]
    folders = [checkpoints.llama(tmp_path / str(n), hidden_size=192, **each) for n, each in enumerate(settings)]
    assert run_python(EVERY_FAMILY, *folders) == "[]\n"


def test_a_decode_step_is_one_call_and_allocates_nothing(llama):
    decoding = loaded(llama, 1, 200)
    decoding.advance(5)
    assert [len(binding.launches) for binding in decoding.decoding.stage.bindings.values()] == [1]
    tracemalloc.start()
    for token in range(150):
        decoding.advance(token)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000


@pytest.mark.parametrize("team", [OwnTeam, TorchTeam])
def test_more_threads_than_cores_race_to_the_same_logits(llama, monkeypatch, team):
    monkeypatch.setattr(program, "SMALLEST_CHUNK", 1)
    monkeypatch.setattr(CpuBackend, "own_team", property(lambda backend: team(backend.threads)))
    alone, *together = (some_logits(loaded(llama, 8, 60, threads=threads), 8) for threads in (1, 2, 5))
    assert together == [alone, alone]


def test_two_models_in_two_threads_do_not_disturb_each_other(llama, monkeypatch):
    monkeypatch.setattr(program, "SMALLEST_CHUNK", 1)
    lengths = (200, 130)
    decodings = [loaded(llama, length, 250, threads=2) for length in lengths]
    alone = list(map(some_logits, decodings, lengths))
    with ThreadPoolExecutor(2) as pool:
        for _ in range(5):
            assert list(pool.map(some_logits, decodings, lengths)) == alone


@pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="it reads the clocks of single threads")
def test_idle_workers_sleep_and_end_with_their_backend(llama):
    others = workers()
    decoding = loaded(llama, 8, 60, threads=3)
    some_logits(decoding, 8)
    ours = workers() - others
    assert len(ours) == 2
    clocks = [time.pthread_getcpuclockid(thread.ident) for thread in ours]  # other libraries' threads may be busy
    time.sleep(0.05)
    before = sum(map(time.clock_gettime, clocks))
    time.sleep(0.3)
    assert sum(map(time.clock_gettime, clocks)) - before < 0.03
    del decoding
    gc.collect()
    for thread in ours:
        thread.join(10)
    assert not ours & workers()


FORKED = """
import os, sys
import jiuzhang_cli as jz
model = jz.load(sys.argv[1], threads=3)
def answer():
    return model.generate(ids=[5] * 70, max_tokens=20, temperature=0, ignore_eos=True).token_ids
before = answer()
if os.fork() == 0:
    sys.exit(answer() != before)
print(os.wait()[1], answer() == before)
"""


def test_a_forked_process_carries_on_and_both_exit_cleanly(llama):
    assert run_python(FORKED, llama) == "0 True\n"


def test_an_interrupted_run_leaves_the_team_usable(llama):
    model = jiuzhang_cli.load(llama, threads=2)
    expected = model.generate(ids=[*range(200)], max_tokens=40, logprobs=1).logprobs
    usual = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for _ in range(10):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.002)
                while True:
                    model.generate(ids=random.choices(range(200), k=200), max_tokens=1)
    finally:
        signal.signal(signal.SIGVTALRM, usual)
    assert model.generate(ids=[*range(200)], max_tokens=40, logprobs=1).logprobs == expected


def cut_short(content):
    return content[: len(content) // 2]


def zeroed(content):
    return content[:100] + bytes(len(content) // 2) + content[100 + len(content) // 2 :]


def test_a_damaged_kernel_cache_is_rebuilt_and_a_whole_one_is_only_read(llama, tmp_path):
    def answer():
        command = [JZ, "gen-text", "hi", "-m", llama, "-n", "4", "--seed", "1"]
        return subprocess.run(command, env=os.environ | {"JZ_CACHE": str(tmp_path)}, check=True, **PIPES)

    def stamps():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}

    expected = answer().stdout
    files = sorted(path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size)
    assert not any(name in path.name for path in files for name in ("winograd", "wide", "q4", "q8", "-float16"))
    *_, first, second, third, fourth = files
    fourth.write_bytes(third.read_bytes())
    third.write_bytes(b"")
    second.write_bytes(zeroed(second.read_bytes()))
    first.write_bytes(cut_short(first.read_bytes()))
    rebuilt = answer()
    assert rebuilt.stdout == expected and b"Compiling" in rebuilt.stderr

    for path in list(tmp_path.rglob("lock")):
        path.unlink()
    before = stamps()
    later = answer()
    assert later.stdout == expected and b"Compiling" not in later.stderr and stamps() == before


def test_a_read_only_cache_that_lacks_a_routine_still_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("JZ_CACHE", str(tmp_path))
    monkeypatch.setattr(os, "access", lambda *_: False)  # permissions do not stop the superuser
    notes = []
    (code,) = cache.object_code([Routine("rowwise.copy")], 1, notes.append)
    assert b"rowwise.copy" in code and "read-only" in notes[-1] and not list(cache.cache_folder().iterdir())


def test_a_copy_of_the_package_that_is_not_installed_compiles_its_own_routines(tmp_path):
    ignored = shutil.ignore_patterns("assets", "__pycache__")
    copy = shutil.copytree(Path(cache.__file__).parents[2], tmp_path / "jiuzhang_cli", ignore=ignored)
    (copy / "backends/cpu/compiled/only_here.py").write_text("def answer(unused: int) -> int:\n    return 42\n")
    script = """
from jiuzhang_cli.backends.cpu import cache, team
routine = cache.Routine("only_here.answer")
print(team.c_function(cache.load([routine], 1, len)[routine], 1)(0))
"""
    environment = os.environ | {"JZ_CACHE": str(tmp_path / "cache")}
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment) == b"42\n"


def test_a_cache_folder_that_cannot_be_made_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JZ_CACHE", str(tmp_path / "file"))
    with pytest.raises(RunError, match="Set JZ_CACHE"):
        cache.object_code([Routine("rowwise.copy")], 1, print)


def test_the_cache_is_keyed_by_the_processor_and_the_routines_source_alone(tmp_path):
    package = shutil.copytree(
        Path(cache.__file__).parents[2], tmp_path / "jiuzhang_cli", ignore=shutil.ignore_patterns("assets")
    )

    def key(**environment):
        code = "from jiuzhang_cli.backends.cpu import cache; print(cache.__file__, cache.cache_key())"
        file, found = run_python(code, PYTHONPATH=str(tmp_path), **environment).split()
        assert file.startswith(str(tmp_path))
        return found

    def edit(name):
        with (package / "backends/cpu" / name).open("a") as file:
            file.write("\nCHANGED = True\n")

    edit("backend.py")
    assert key() == cache.cache_key()
    keys = [cache.cache_key(), key(NUMBA_CPU_NAME="other"), key(NUMBA_CPU_FEATURES="+other")]
    edit("compiled/dots.py")
    keys.append(key())
    (tmp_path / "gguf").mkdir()
    (tmp_path / "gguf/quants.py").write_text("OTHER_TABLES = True")
    assert len({*keys, key()}) == 5


@pytest.mark.parametrize("is_in_site_packages", [True, False])
def test_the_cache_is_keyed_by_the_tables_that_the_compiler_imports(is_in_site_packages, monkeypatch):
    from gguf import quants

    if not is_in_site_packages:
        monkeypatch.setattr("site.getsitepackages", list)
    assert cache._tables_source() == Path(quants.__file__).read_bytes()
