"""--quant, and decoding in batches."""

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from jiuzhang_cli import TextRequest
from jiuzhang_cli.backends.cpu.compiled.sizes import converts_float16
from jiuzhang_cli.backends.cpu.packer import Packer
from jiuzhang_cli.backends.cpu.processor import target_processor
from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.inspection.benchmarks.contenders.ours import LoneSequence
from jiuzhang_cli.runtime.options import Options
from jiuzhang_cli.runtime.session import Session
from jiuzhang_cli.text.engine import TextEngine
from jiuzhang_cli.text.model import TextModel
from jiuzhang_cli.text.sizing import shared_sizes
from tests.helpers import checkpoints, gguf_files
from tests.helpers.engines import finished, lone_ticket


def text_model(folder, **options):
    return TextModel(Source("model", folder), Session(Options(**options)))


@pytest.fixture(scope="module")
def packable(tmp_path_factory):
    return checkpoints.llama(
        tmp_path_factory.mktemp("packable"), hidden_size=128, intermediate_size=192, num_attention_heads=4, head_dim=64
    )


@pytest.mark.parametrize(("scheme", "least", "most"), [("q8", 1e-4, 0.15), ("q4", 0.01, 1.5)])
@pytest.mark.parametrize("length", [3, 70])
def test_the_backends_agree_on_a_quantised_model_which_stays_near_the_original(packable, scheme, least, most, length):
    def logits(**options):
        decoding = LoneSequence(text_model(packable, **options), length, length + 1)
        return np.stack([decoding.feed([*range(length)]).copy(), decoding.advance(5)])

    tuned = logits(quant=scheme)
    plain = logits(quant=scheme, backend="reference")  # which rounds no input
    assert np.linalg.norm(tuned - plain) < 0.03 * np.linalg.norm(plain)
    assert least < np.abs(tuned - logits()).max() < most


def test_a_dry_run_sizes_quantised_weights(jz, packable):
    def weight_bytes(scheme, *dry):
        return jz("trace", "--json", *dry, "gen-text", "hi", "-m", packable, "-n", 1, "--quant", scheme).json[
            "weight_bytes"
        ]

    assert weight_bytes("q4", "--dry-run") == weight_bytes("q4") < weight_bytes("q8") < 0.55 * weight_bytes("none")


def test_quantising_is_refused_where_it_does_nothing_and_hides_no_nan(jz, llama, qwen, tmp_path):
    jz("gen-text", "hi", "-m", llama, "--quant", "q8").refuses(2, "--quant")
    jz("gen-image", "hi", "-m", qwen, "--quant", "q4").refuses(2, "--quant")
    folder = checkpoints.llama(tmp_path / "model", hidden_size=128, num_attention_heads=4)
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    weights["lm_head.weight"][7, 7] = torch.nan
    save_file(weights, folder / "model.safetensors")
    jz("gen-text", "hi", "-m", folder, "--quant", "q4").refuses(4, "NaN")


@pytest.mark.parametrize("scheme", ["none", "q8", "q4"])
def test_sixteen_prompts_together_are_each_exactly_as_alone(packable, scheme):
    model = text_model(packable, quant=scheme)
    requests = [TextRequest(ids=[*range(n, 6 * n + 1)], max_tokens=7, ignore_eos=True, logprobs=5) for n in range(16)]
    together = finished(TextEngine(model, "model", shared_sizes(model, 16)), *requests)
    assert [result.logprobs for result in together] == [lone_ticket(model, each).result().logprobs for each in requests]


@pytest.mark.parametrize("model", ["sticker", "sd"])
def test_an_image_model_in_8_bits_is_smaller_and_draws_nearly_the_same(jz, sd, model):
    def drawn(*options):
        command = ["gen-image", "a frog", "-m", sd if model == "sd" else model, "--steps", 3, "--seed", 1]
        weight_bytes = jz("trace", "--json", *command, "-o", "out.png", *options).json["weight_bytes"]
        return weight_bytes, np.array(Image.open("out.png")).astype(int)

    (whole, exact), (packed, tuned), (_, plain) = (
        drawn(),
        drawn("--quant=q8"),
        drawn("--quant=q8", "--backend=reference"),
    )
    assert packed < whole and 0 < np.abs(tuned - exact).mean() < 3 and np.abs(tuned - plain).mean() < 1


@pytest.mark.skipif(not converts_float16(target_processor().features), reason="the processor has no float16")
def test_only_a_quantised_model_has_a_narrow_cache(packable):
    def cache_bytes(**options):
        return LoneSequence(text_model(packable, **options), 3, 8).decoding.caches.nbytes

    assert cache_bytes() == 2 * cache_bytes(quant="q8") == cache_bytes(quant="q8", backend="reference")


def test_a_short_answer_copies_no_matrix_and_begins_just_as_a_long_one_does(jz, packable, tmp_path, monkeypatch):
    file = gguf_files.convert(packable, tmp_path / "model.gguf", gguf_files.Type.Q8_0)
    packed = []
    pack = Packer.pack
    monkeypatch.setattr(Packer, "pack", lambda *arguments: packed.append(arguments) or pack(*arguments))

    def first_tokens(count):
        options = ["--raw", "--ignore-eos", "--seed", 1, "--logprobs", 3, "--json"]
        return jz("gen-text", "hi", "-m", file, "-n", count, *options).json["logprobs"][:31]

    short = first_tokens(31)
    assert len(short) == 31 and not packed
    assert first_tokens(32) == short and packed


@pytest.mark.parametrize(
    "work",
    [
        ["--ids", ",".join(["5"] * 1100), "-n", 24],
        ["hi", "--raw", *(f"--choice={number} ponds" for number in range(40))],
    ],
    ids=["long prompt", "many choices"],
)
def test_a_short_answer_that_takes_many_passes_has_its_matrices_tiled(jz, packable, tmp_path, monkeypatch, work):
    file = gguf_files.convert(packable, tmp_path / "model.gguf", gguf_files.Type.Q8_0)
    packed = []
    pack = Packer.pack
    monkeypatch.setattr(Packer, "pack", lambda *arguments: packed.append(arguments) or pack(*arguments))
    assert jz("gen-text", "-m", file, *work).code == 0
    assert packed
