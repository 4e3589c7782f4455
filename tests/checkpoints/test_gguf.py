"""A GGUF file runs as the checkpoint that it was made from, or is refused with the cause."""

import json
import shutil
import struct
import time
import tracemalloc
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import jiuzhang_cli
from jiuzhang_cli.checkpoints.gguf.reading import TYPE_NAMES, read_header
from jiuzhang_cli.checkpoints.gguf.writing import write_gguf
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.machines.blocks import GGUF_BLOCKS
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.text import text_architecture
from tests.helpers import checkpoints, gguf_files
from tests.helpers.budgets import tightest
from tests.helpers.cases import random_blocks
from tests.helpers.checkpoints import FAMILIES
from tests.helpers.gguf_files import Type
from tests.helpers.imports import HEAVY, modules_after

# Rows of these widths are whole blocks.
WIDE = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 4, "head_dim": 16}
# GGUF has no keys for the other variants' windows, or for experts that differ by layer.
CONVERTIBLE = {
    name: FAMILIES[name]
    for name in (
        "biased float32",
        "llama 2, linear",
        "llama 3",
        "yarn",
        "mistral, no window",
        "qwen2",
        "qwen3",
        "hunyuan",
        "gpt2",
    )
} | {"hunyuan moe": FAMILIES["hunyuan moe"] | {"moe_topk": 3}}
IDS = [(7 * index) % checkpoints.VOCABULARY for index in range(70)]
ANSWER = ["-n", 4, "--ignore-eos", "--temperature", 0]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return checkpoints.llama(tmp_path_factory.mktemp("original"), **WIDE)


@pytest.fixture(scope="module")
def exact(original, tmp_path_factory):
    return gguf_files.convert(original, tmp_path_factory.mktemp("exact") / "exact.gguf", Type.BF16)


@pytest.fixture(scope="module")
def quantised(original, tmp_path_factory):
    return gguf_files.convert(original, tmp_path_factory.mktemp("quantised") / "small-Q8_0.gguf", Type.Q8_0)


def assert_answers_as(oracle, file, tolerance, **options):
    result = jiuzhang_cli.load(file, **options).generate(ids=IDS, max_tokens=3, ignore_eos=True, logprobs=5)
    with torch.no_grad():
        expected = oracle(torch.tensor([IDS + result.token_ids[:-1]])).logits[0, -3:].log_softmax(-1)
    found = torch.tensor(result.logprobs)
    torch.testing.assert_close(found[..., 1], expected.gather(1, found[..., 0].long()), rtol=0, atol=tolerance)
    torch.testing.assert_close(found[..., 1], expected.topk(5).values, rtol=0, atol=tolerance)


def oracle_of(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize("family", CONVERTIBLE)
def test_each_family_agrees_with_transformers_on_its_original(tmp_path, family):
    folder = checkpoints.llama(tmp_path / "model", **CONVERTIBLE[family])
    assert_answers_as(oracle_of(folder), gguf_files.convert(folder, tmp_path / "model.gguf"), 1e-4)


@pytest.mark.parametrize(
    ("family", "stored_type"),
    [("llama", Type.F16), ("llama", Type.Q8_0), ("llama", Type.Q5_1), ("gpt2", Type.Q4_0), ("hunyuan moe", Type.Q5_0)],
)
def test_a_quantised_file_agrees_with_transformers_on_the_same_values(tmp_path, family, stored_type):
    settings = CONVERTIBLE.get(family, {}) | WIDE | ({"n_inner": 160} if family == "gpt2" else {})
    folder = checkpoints.llama(tmp_path / "model", **settings)
    file = gguf_files.convert(folder, tmp_path / "model.gguf", stored_type)

    def round_off(weights):
        for name, weight in weights.items():
            if weight.ndim == 2 and not name.endswith(("wpe.weight", "wg.weight")):
                turn = (lambda matrix: matrix.T) if ".c_" in name else (lambda matrix: matrix)
                blocks = gguf.quantize(turn(weight).float().contiguous().numpy(), stored_type)
                weights[name] = turn(torch.tensor(gguf.dequantize(blocks, stored_type))).contiguous()

    checkpoints.edit_weights(folder / "model.safetensors", round_off)
    oracle = oracle_of(folder)
    assert_answers_as(oracle, file, 1e-4, backend="reference")
    # The CPU's kernels round the activations too.
    assert_answers_as(oracle, file, 0.1)


def mixed_and_exact(tmp_path, types, pieces=1, **settings):
    """Write a file of random blocks whose matrices take the types in turn, and an F32 file of the same values.

    An NVFP4 matrix has the scales that llama.cpp's converter puts beside it.
    """
    shape = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
    folder = checkpoints.llama(tmp_path / "model", **settings | shape)
    values = {}

    def mix(tensors):
        matrices = [name for name, tensor in tensors.items() if tensor.ndim > 1 and "gate_inp" not in name]
        assert len(matrices) >= len(types)
        for seed, (name, kind) in enumerate(zip(matrices, cycle(types))):
            *rows, columns = tensors[name].shape
            blocks = random_blocks(kind, np.prod(rows), columns, seed).reshape(*rows, -1)
            tensors[name] = blocks, Type[kind]
            values[name] = gguf.dequantize(blocks, Type[kind])
            if kind == "NVFP4":
                scales = np.linspace(0.3, 0.9, np.prod(rows[:-1], dtype=int), dtype=np.float32)
                tensors[name.replace("weight", "scale")] = tensors[name.replace("weight", "input_scale")] = scales
                values[name] *= scales.reshape(*rows[:-1], 1, 1)

    mixed = gguf_files.convert(folder, tmp_path / "mixed.gguf", pieces=pieces, change=mix)
    return mixed, gguf_files.convert(folder, tmp_path / "exact.gguf", change=lambda tensors: tensors.update(values))


def top_logprobs(file, **options):
    result = jiuzhang_cli.load(file, **options).generate(ids=IDS, max_tokens=1, ignore_eos=True, logprobs=5)
    return torch.tensor(result.logprobs)[..., 1]


def test_a_file_may_mix_every_type(tmp_path):
    mixed, exact = mixed_and_exact(tmp_path, list(GGUF_BLOCKS), num_hidden_layers=4)
    expected = top_logprobs(exact, backend="reference")
    torch.testing.assert_close(top_logprobs(mixed, backend="reference"), expected, rtol=0, atol=1e-4)


def test_gate_and_up_of_different_types_run_on_the_kernels(jz, tmp_path):
    settings = CONVERTIBLE["hunyuan moe"] | {"num_hidden_layers": 1}
    mixed, exact = mixed_and_exact(tmp_path, ["Q8_0", "MXFP4"], **settings)
    entries = {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(mixed).tensors}
    for kind in ("exps", "shexp"):
        assert entries[f"blk.0.ffn_gate_{kind}.weight"] != entries[f"blk.0.ffn_up_{kind}.weight"]
    torch.testing.assert_close(top_logprobs(mixed), top_logprobs(exact, backend="reference"), rtol=0, atol=0.1)
    command = ["gen-text", "hi", "-m", mixed, "-n", 40, "--ignore-eos"]
    assert not modules_after(*command) & (HEAVY | {"gguf"})


def test_each_expert_of_nvfp4_has_its_own_scale_which_a_dry_run_counts(jz, tmp_path):
    settings = CONVERTIBLE["hunyuan moe"] | {"num_hidden_layers": 1}
    mixed, exact = mixed_and_exact(tmp_path, ["NVFP4"], **settings)
    expected = top_logprobs(exact, backend="reference")
    torch.testing.assert_close(top_logprobs(mixed, backend="reference"), expected, rtol=0, atol=1e-4)
    torch.testing.assert_close(top_logprobs(mixed), expected, rtol=0, atol=0.1)
    command = ["--json", "gen-text", "hi", "-m", mixed, *ANSWER, "--backend", "reference"]
    assert jz("trace", *command).json["weight_bytes"] == jz("trace", "--dry-run", *command).json["weight_bytes"]


def test_the_scale_of_nvfp4_may_lie_in_another_piece_than_its_matrix(tmp_path):
    mixed, exact = mixed_and_exact(tmp_path, ["NVFP4"], pieces=3, num_hidden_layers=1)
    names = {tensor.name for tensor in gguf.GGUFReader(mixed).tensors}
    assert "token_embd.weight" in names and "token_embd.scale" not in names
    expected = top_logprobs(exact, backend="reference")
    torch.testing.assert_close(top_logprobs(mixed, backend="reference"), expected, rtol=0, atol=1e-4)


def test_a_chat_in_pieces_under_any_name_beside_any_config(jz, original, exact, tmp_path):
    def answer(model):
        result = jz("gen-text", "Why <|im_end|>?", "--system", "Be brief.", "-m", model, *ANSWER, "--json").json
        return result["prompt_ids"], result["token_ids"], result["text"]

    first = gguf_files.convert(original, tmp_path / "split.gguf", Type.BF16, pieces=3)
    last = first.with_name("split-00003-of-00003.gguf")
    (tmp_path / "config.json").write_text("{}")
    blob = shutil.copy(exact, tmp_path / "sha256-0a1b")
    assert answer(original) == answer(exact) == answer(first) == answer(last) == answer(blob)

    jz("gen-text", "hi", "-m", shutil.copy(first, "renamed.gguf")).refuses(3, "piece 1 of 3")
    last.unlink()
    jz("gen-text", "hi", "-m", first).refuses(3, last.name)


def test_trace_diff_compares_a_file_with_its_original(jz, original, exact, quantised):
    for name, model in {"original": original, "exact": exact, "quantised": quantised}.items():
        assert jz("trace", "--stats", "--log", f"{name}.jsonl", "gen-text", "hi", "-n", 1, "-m", model).code == 0
    assert jz("trace", "diff", "original.jsonl", "exact.jsonl").code == 0
    strict = jz("trace", "diff", "original.jsonl", "quantised.jsonl", "--json")
    assert strict.code == 1 and "embed_tokens" in json.loads(strict.stdout)["first_difference"]["pond"]
    assert jz("trace", "diff", "original.jsonl", "quantised.jsonl", "--rtol", 0.2, "--atol", 0.2).code == 0


def test_weights_stay_quantised_and_a_dry_run_knows_it(jz, quantised):
    stored = sum(tensor.n_bytes for tensor in gguf.GGUFReader(quantised).tensors)
    command = ["--json", "gen-text", "hi", "-m", quantised, *ANSWER]
    real = jz("trace", *command).json["weight_bytes"]
    assert real == jz("trace", "--dry-run", *command).json["weight_bytes"] == pytest.approx(stored, rel=0.1)


def test_reading_a_file_imports_nothing_heavy(jz, quantised):
    assert jz("gen-text", "hi", "-m", quantised, *ANSWER).code == 0  # which may compile the kernels
    assert not modules_after("gen-text", "hi", "-m", quantised, *ANSWER) & (HEAVY | {"gguf"})


def test_streamed_weights_give_the_same_answer(jz, small_scale, quantised):
    command = ["gen-text", "hi", "-m", quantised, *ANSWER]
    streamed = jz(*command, *tightest(jz, *command))
    assert "streamed" in streamed.stderr and streamed.text == jz(*command).text


def test_a_batch_answers_as_single_runs_do_and_resumes_only_on_the_same_file(jz, exact, quantised):
    Path("prompts.txt").write_text("hi\na red apple\n")
    shutil.copy(quantised, "model.gguf")
    command = ["gen-text", "--batch", "prompts.txt", "-o", "results.jsonl", "-m", "model.gguf", *ANSWER]
    Path("mmproj-of-another-model.gguf").write_bytes(b"GGUF")  # as while it downloads
    assert jz(*command).code == jz(*command, "--resume").code == 0
    rows = sorted(map(json.loads, Path("results.jsonl").read_text().splitlines()), key=lambda row: row["index"])
    alone = [jz("gen-text", prompt, "-m", quantised, *ANSWER, "--json").json for prompt in ("hi", "a red apple")]
    assert [row["token_ids"] for row in rows] == [result["token_ids"] for result in alone]
    shutil.copy(exact, "model.gguf")
    jz(*command, "--resume").refuses(2, "model")
    jz("gen-text", "hi", "-m", "model.gguf", "-o", "model.gguf").refuses(2, "model.gguf")


def test_sampling_and_endings_come_from_the_file(original, tmp_path):
    keys = {"general.sampling.temp": 0.7, "general.sampling.top_p": 0.8, "tokenizer.ggml.eot_token_id": 5}
    model = jiuzhang_cli.load(gguf_files.convert(original, tmp_path / "model.gguf", metadata=keys))
    assert model.text.eos_ids == {0, 2, 5}  # 0 is <|endoftext|>
    request = {"max_tokens": 12, "seed": 1, "ignore_eos": True}
    expected = jiuzhang_cli.load(original).generate("hi", temperature=0.7, top_p=0.8, **request)
    assert model.generate("hi", **request).token_ids == expected.token_ids


def test_a_file_that_is_overwritten_before_its_first_use_is_refused(exact, quantised, tmp_path):
    model = jiuzhang_cli.load(shutil.copy(exact, tmp_path / "model.gguf"))
    shutil.copy(quantised, tmp_path / "model.gguf")
    with pytest.raises(jiuzhang_cli.ModelError, match="overwritten"):
        model.generate("hi")


@pytest.mark.parametrize(
    ("metadata", "word"),
    [
        ({"general.type": "adapter"}, "adapter"),
        ({"llama.expert_count": 8}, "expert_count"),
        ({"llama.rope.dimension_count": 8}, "rope.dimension_count"),
        ({"llama.rope.scaling.type": "longrope"}, "longrope"),
        ({"llama.attention.causal": False}, "attention.causal"),
        ({"llama.attention.head_count": [4, 2]}, "head_count"),
        ({"llama.context_length": None}, "context_length"),
        ({"llama.block_count": 3}, "missing"),
        ({"llama.feed_forward_length": 64}, "misshapen"),
        ({"general.sampling.mirostat": 2}, "mirostat"),
    ],
)
def test_metadata_that_cannot_be_honoured(jz, original, metadata, word):
    jz("gen-text", "hi", "-m", gguf_files.convert(original, Path("model.gguf"), metadata=metadata)).refuses(3, word)


def test_a_key_that_the_first_files_of_qwen_have_changes_nothing(jz, original, exact):
    file = gguf_files.convert(original, Path("old.gguf"), metadata={"llama.use_parallel_residual": True})
    command = ["gen-text", "hi", "-n", 4, "--ignore-eos", "-m"]
    assert jz(*command, file).text == jz(*command, exact).text


def test_other_refusals(jz, original, quantised):
    jz("gen-text", "hi", "-m", gguf_files.write(Path("mamba.gguf"), "mamba", {})).refuses(3, "mamba", "llama")
    bare = gguf_files.convert(original, Path("bare.gguf"), metadata={"tokenizer.ggml.model": "none"})
    jz("gen-text", "hi", "-m", bare).refuses(3, "no vocabulary", "--ids")
    assert len(jz("gen-text", "--ids", "1,2", "-m", bare, *ANSWER, "--json").json["token_ids"]) == 4
    whole_numbers = gguf_files.write(
        Path("i.gguf"), "llama", {}, {"token_embd.weight": (np.zeros((4, 4), np.uint8), Type.I32)}
    )
    jz("gen-text", "hi", "-m", whole_numbers).refuses(3, "type I32")
    jz("gen-text", "hi", "-m", "./missing.gguf").refuses(3, "no model")
    jz("gen-image", "hi", "-m", quantised).refuses(3, "text")
    for option in (["--quant", "q4"], ["--random-weights"], ["--variant", "fp16"]):
        jz("gen-text", "hi", "-m", quantised, *option).refuses(2, option[0])
    jz("bench", "text", "-m", quantised, "--against", "transformers").refuses(2, "GGUF")


def test_a_folder_of_gguf_files_is_refused_with_one_to_name(jz, original, quantised):
    Path("models").mkdir()
    Path("models/mmproj.gguf").touch()
    shutil.copy(quantised, "models/small.gguf")
    jz("pull", "models").refuses(3, "models/small.gguf")
    shutil.copy(original / "config.json", "models")
    jz("gen-text", "hi", "-m", "models").refuses(3, "models/small.gguf")
    shutil.copytree(original, "models", dirs_exist_ok=True)
    assert jz("pull", "models").code == 0


def test_quality_is_measured_from_the_original(jz, original, quantised):
    jz("bench", "quality", "-m", quantised).refuses(2, "--reference")
    report = jz("bench", "quality", "-m", quantised, "--reference", original, "--json").json
    assert report["conditions"]["weights"] == "Q8_0"
    assert 1e-6 < next(result["p50"] for result in report["results"] if result["name"] == "KL divergence") < 1e-2


def test_the_types_have_the_numbers_that_the_gguf_package_gives_them():
    assert all(TYPE_NAMES[kind] == kind.name for kind in Type)


def start(tensors=0, keys=1):
    return struct.pack("<4sIQQ", b"GGUF", 3, tensors, keys)


KEY = struct.pack("<Q1s", 1, b"k")
ABSURD = {
    "does not end": start() + struct.pack("<Q", 1 << 62),
    "tensors": start(tensors=1 << 60),
    "metadata keys": start(keys=1 << 60),
    "items in an array": start() + KEY + struct.pack("<IIQ", 9, 8, 1 << 28),
    "unknown kind": start() + KEY + struct.pack("<IIQ", 9, 13, 1),
    "too many arrays": start() + KEY + struct.pack("<IIQ", 9, 9, 1 << 21),
    "arrays inside arrays": start() + KEY + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000,
    "no name": start(keys=1000),
    "axes": start(1, 0) + KEY + struct.pack("<I", 1 << 30),
    "ends before": start(1, 0) + KEY + struct.pack("<IQQIQ", 2, 1 << 60, 1 << 60, 0, 0),
    "big-endian": struct.pack(">4sI", b"GGUF", 3),
    "version 1": struct.pack("<4sI", b"GGUF", 1),
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
    "not a GGUF file": b"<!DOCTYPE html>",
}


@pytest.mark.parametrize("word", ABSURD)
def test_an_absurd_header_is_refused_quickly_in_little_memory(jz, word):
    with Path("absurd.gguf").open("wb") as file:
        file.write(ABSURD[word])
        file.truncate(1 << 32)  # sparse, so that no claim is refused for the file's size alone
    tracemalloc.start()
    began = time.process_time()
    outcome = jz("gen-text", "hi", "-m", "absurd.gguf")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    outcome.refuses(3, word)
    assert peak < 50e6 and time.process_time() - began < 5


def header_of(data):
    return read_header(lambda first, count: data[first : first + count], len(data), "model.gguf")


def test_the_header_is_read_as_the_gguf_package_reads_it(quantised):
    header = header_of(quantised.read_bytes())
    oracle = gguf.GGUFReader(quantised)
    fields = {name: field.contents() for name, field in oracle.fields.items() if not name.startswith("GGUF.")}
    assert header.metadata == fields | {"llama.attention.layer_norm_rms_epsilon": 1e-5}
    places = {tensor.name: (tensor.data_offset, tensor.data_offset + tensor.n_bytes) for tensor in oracle.tensors}
    assert {name: (entry.start, entry.end) for name, entry in header.entries.items()} == places


ODD_STRINGS = st.sampled_from(["", "\0", "\0a", "a\0", "a\0b", "\1" + "\0" * 7 + "a", "a" * 255, "a" * 256, "a" * 257])


@given(st.lists(st.tuples(st.text(max_size=4) | ODD_STRINGS, st.sampled_from([1, 2, 70, 700])), max_size=6))
def test_an_array_holds_any_strings(repeats):
    strings = [string for string, count in repeats for _ in range(count)]
    stored = b"".join(struct.pack("<Q", len(string.encode())) + string.encode() for string in strings)
    array = struct.pack("<IIQ", 9, 8, len(strings)) + stored
    header = header_of(start(keys=2) + KEY + array + struct.pack("<Q1s", 1, b"j") + array)
    assert header.metadata == {"k": strings, "j": strings}


def test_a_nested_array_and_a_latin_1_name_change_nothing(jz, llama):
    nested = [[1, 2], [3]]
    plain = gguf_files.convert(llama, Path("plain.gguf"))
    odd = gguf_files.convert(llama, Path("odd.gguf"), metadata={"general.name": "cafX", "general.nested": nested})
    odd.write_bytes(odd.read_bytes().replace(b"cafX", "café".encode("latin-1")))
    answer = ["gen-text", "hi", "-n", 4, "--ignore-eos", "-m"]
    assert jz(*answer, odd).text == jz(*answer, plain).text
    assert header_of(odd.read_bytes()).metadata["general.nested"] == nested
    odd.write_bytes(odd.read_bytes().replace(b"Quick", "Quické"[1:].encode("latin-1")))
    jz(*answer, odd).refuses(3, "not UTF-8")  # in the chat template, it could change the answer


def test_a_file_that_is_cut_anywhere_is_refused(quantised):
    whole = quantised.read_bytes()
    for length in [*range(0, header_of(whole).nbytes + 64, 13), len(whole) // 2, len(whole) - 1]:
        with pytest.raises(jiuzhang_cli.ModelError, match="cut short"):
            header_of(whole[:length])


def test_a_mutated_header_runs_or_is_refused(quantised, tmp_path, capfd):
    whole = quantised.read_bytes()
    # Most of a header is its vocabulary, so changes are also aimed at what comes before and after that.
    end = header_of(whole).nbytes
    places = (
        st.integers(0, end) | st.integers(0, whole.index(b"ggml.tokens") + 40) | st.integers(whole.index(b"eos_t"), end)
    )
    values = st.binary(min_size=1, max_size=2) | st.sampled_from(
        [b"\0", b"\1", b"\2", b"\x08", b"\xff" * 4, b"\xff" * 8]
    )

    @settings(max_examples=120)
    @given(st.lists(st.tuples(places, values), min_size=1, max_size=2))
    def survives(changes):
        data = bytearray(whole)
        for place, value in changes:
            data[place : place + len(value)] = value
        (tmp_path / "new").write_bytes(data)
        file = (tmp_path / "new").replace(tmp_path / "mutated.gguf")
        with suppress(jiuzhang_cli.ModelError, jiuzhang_cli.UsageError, jiuzhang_cli.RunError):
            jiuzhang_cli.load(file).generate("hi", max_tokens=1)

    survives()
    assert capfd.readouterr() == ("", "")


def written(folder, file):
    """Convert a folder as `jz bench` does for llama.cpp."""
    config = Config(json.loads((folder / "config.json").read_text()), "config.json")
    weights = [(name, tensor.float().numpy()) for name, tensor in load_file(folder / "model.safetensors").items()]
    write_gguf(file, config.values["model_type"], text_architecture(config), weights)
    return file


@pytest.mark.parametrize("family", ["mistral, no window", "qwen2", "qwen3"])
def test_what_a_benchmark_writes_has_the_converters_tensors(tmp_path, family):
    folder = checkpoints.llama(tmp_path / "model", **FAMILIES[family])
    files = written(folder, tmp_path / "ours.gguf"), gguf_files.convert(folder, tmp_path / "theirs.gguf", Type.F16)
    ours, theirs = ({tensor.name: tensor.data for tensor in gguf.GGUFReader(file).tensors} for file in files)
    assert ours.keys() == theirs.keys()
    assert all(np.array_equal(ours[name], theirs[name]) for name in ours)


@pytest.mark.parametrize("family", ["mistral", "qwen3 moe", "gpt2"])
def test_a_benchmark_writes_no_model_that_it_would_change(tmp_path, family):
    with pytest.raises(UsageError, match="Give its GGUF file"):
        written(checkpoints.llama(tmp_path / "model", **FAMILIES[family]), tmp_path / "ours.gguf")
