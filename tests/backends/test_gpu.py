"""The GPU backend's results. Each test runs on a GPU if there is one, and always with the CPU in its place."""

import random
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from jiuzhang_cli import load
from jiuzhang_cli.backends.gpu.backend import GpuBackend
from jiuzhang_cli.backends.reference.backend import ReferenceBackend
from jiuzhang_cli.families.klein.oracle import KleinOracle
from jiuzhang_cli.families.qwen_image.oracle import QwenImageOracle
from jiuzhang_cli.families.stable_diffusion.oracle import StableDiffusionOracle
from jiuzhang_cli.inspection.benchmarks.contenders.ours import LoneSequence
from jiuzhang_cli.runtime.devices import find_device
from jiuzhang_cli.runtime.session import Session
from tests.helpers import (
    checkpoints,
    encoder_checkpoints,
    gemma_checkpoints,
    gguf_files,
    gpt_oss_checkpoints,
    head_checkpoints,
    hunyuan_checkpoints,
    long_checkpoints,
    qwen_checkpoints,
    sd_checkpoints,
    z_image_checkpoints,
)
from tests.helpers.engines import plain_runs, requests_of_every_way, steered_requests, tickets_in_a_small_pool
from tests.helpers.processes import pixels, results

# CUDA is named, so that one which fails the self-check fails these tests and does not skip them.
GPU = "cuda:0" if torch.cuda.is_available() else find_device("auto").name
EXACT = ["--device", "cpu", "--backend", "reference"]
# What writes a checkpoint of each text family that `checkpoints.FAMILIES` lacks.
OTHER_FAMILIES = {kind: partial(qwen_checkpoints.qwen, kind=kind) for kind in qwen_checkpoints.KINDS}
OTHER_FAMILIES |= {
    name: partial(gemma_checkpoints.gemma, name=name) for name in ("gemma 3 1b", "gemma 4 e2b", "gemma 4 26b")
}
OTHER_FAMILIES["gpt-oss"] = gpt_oss_checkpoints.gpt_oss
OTHER_FAMILIES["phi"] = long_checkpoints.phi
OTHER_FAMILIES["ministral in fp8"] = partial(long_checkpoints.ministral, fp8=True, width=128, inner=192)


@pytest.fixture(params=["stand_in", pytest.param("real_gpu", marks=pytest.mark.skipif(GPU == "cpu", reason="no GPU"))])
def device(request, monkeypatch):
    def backend_as_on_a_gpu(session):
        return GpuBackend(session.arithmetic) if session.options.backend == "tuned" else ReferenceBackend()

    if request.param == "real_gpu":
        return GPU
    monkeypatch.setattr(Session, "_chosen_backend", backend_as_on_a_gpu)
    return "cpu"


@pytest.fixture(scope="module")
def sdxl(tmp_path_factory):
    return sd_checkpoints.stable_diffusion_xl(tmp_path_factory.mktemp("sdxl"))


@pytest.fixture(scope="module")
def hunyuan(tmp_path_factory):
    return hunyuan_checkpoints.hunyuan_image(tmp_path_factory.mktemp("hunyuan")).folder


@pytest.fixture(scope="module")
def z_image(tmp_path_factory):
    return z_image_checkpoints.z_image(tmp_path_factory.mktemp("z_image"))


def assert_answers_as_the_reference_backend(jz, device, model, *options):
    Path("rows.txt").write_text("".join(f"{'pond ' * count}\n" for count in (1, 3, 9, 130, 131)))
    command = ["gen-text", "-m", model, "--batch", "rows.txt", "-n", 6, "--logprobs", 3, "--ignore-eos", *options]
    command += ["--temperature", 0]
    found, expected = (results(jz(*command, *o).text) for o in (["--device", device, "--dtype", "float32"], EXACT))
    np.testing.assert_allclose([row["logprobs"] for row in found], [row["logprobs"] for row in expected], atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "quant"), [*product(checkpoints.FAMILIES, ["none"]), *product(["llama", "hunyuan moe"], ["q8", "q4"])]
)
def test_text_in_float32_is_the_reference_backends(jz, device, tmp_path, kind, quant):
    packable = {} if quant == "none" else {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4}
    model = checkpoints.llama(tmp_path, **checkpoints.FAMILIES[kind] | packable)
    assert_answers_as_the_reference_backend(jz, device, model, "--quant", quant)


@pytest.mark.parametrize("kind", OTHER_FAMILIES)
def test_other_families_in_float32_are_the_reference_backends(jz, device, tmp_path, kind):
    """Each Qwen is also shown a picture."""
    is_qwen = kind in qwen_checkpoints.KINDS
    picture = ["--image", qwen_checkpoints.noise_picture("in.png", 96, 64)] if is_qwen else []
    assert_answers_as_the_reference_backend(jz, device, OTHER_FAMILIES[kind](tmp_path / "model"), *picture)


def test_a_quantised_gguf_file_in_float32_is_the_reference_backends(jz, device, tmp_path):
    model = checkpoints.llama(tmp_path / "model", hidden_size=96, intermediate_size=64, head_dim=16)
    file = gguf_files.convert(model, tmp_path / "model.gguf", gguf_files.Type.Q5_1)
    assert_answers_as_the_reference_backend(jz, device, file)


def with_its_draft(kind, folder):
    """Write a model, and give it with the `draft` that guesses for it."""
    if kind == "head":
        return head_checkpoints.qwen_with_head(folder, "qwen3_5"), "auto"
    if kind == "assistant":
        model = gemma_checkpoints.gemma(folder / "model", "gemma 4 e2b")
        return model, head_checkpoints.assistant(folder / "assistant", model)
    model = checkpoints.llama(folder, **checkpoints.FAMILIES["mistral"])
    return model, model


@pytest.mark.parametrize("kind", ["draft model", "head", "assistant"])
def test_answers_that_share_a_pool_and_are_guessed_ahead_are_the_reference_backends(device, reckless, tmp_path, kind):
    """One request samples, one follows a schema, one has penalties, and one is edited."""
    folder, draft = with_its_draft(kind, tmp_path)
    chance = random.Random(kind)
    requests = [*requests_of_every_way(chance), *steered_requests(chance)][1::2]
    model = load(folder, draft=str(draft), device=device, dtype="float32").text
    found = [ticket.result() for ticket in tickets_in_a_small_pool(model, requests)]
    exact = plain_runs(load(folder, draft="none", device="cpu", backend="reference").text, requests)
    assert sum(result.drafted for result in found) > 0
    for result, ticket in zip(found, exact, strict=True):
        assert result.token_ids == ticket.result().token_ids
        np.testing.assert_allclose(result.token_logprobs, ticket.result().token_logprobs, atol=1e-4)


@pytest.mark.parametrize("family", encoder_checkpoints.FAMILIES)
def test_embeddings_in_float32_are_the_reference_backends(jz, device, tmp_path, family):
    model = encoder_checkpoints.encoder(tmp_path / "model", family)
    command = ["embed", "why do ponds freeze?", "ice", "-m", model, "--json"]
    found = jz(*command, "--device", device, "--dtype", "float32").json["embeddings"]
    np.testing.assert_allclose(found, jz(*command, *EXACT).json["embeddings"], atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *product(["qwen", "klein", "sdxl", "hunyuan", "z_image"], [[]]),
        *product(["sd", "sticker"], [[], ["--quant", "q8"]]),
    ],
)
def test_pictures_in_float32_are_the_reference_backends(jz, device, request, kind, options):
    Image.linear_gradient("L").save("in.png")
    own = {
        "sd": ["--init", "in.png", "--size", "64x64"],
        "sdxl": ["--size", "64x64", "--control", "control", "--control-image", "in.png"],
        "qwen": ["--image", "in.png", "--image-size", 64, "--guidance", 2],
        "klein": ["--image", "in.png", "--size", "32x48"],
        "z_image": ["--init", "in.png", "--mask", "in.png", "--size", "64x64", "--guidance", 2],
        "hunyuan": ["--image", "in.png", "--size", "128x384", "--temperature", 0],
    }
    model = kind if kind == "sticker" else request.getfixturevalue(kind)
    if kind == "sdxl":
        sd_checkpoints.controlnet(Path("control"), model)
    command = ["gen-image", "a frog", "-m", model, "--steps", 3, "--seed", 1, *own.get(kind, []), *options]
    assert jz(*command, "-o", "a.png", "--device", device, "--dtype", "float32").code == 0
    assert jz(*command, "-o", "b.png", *EXACT).code == 0
    assert np.abs(pixels("a.png") - pixels("b.png")).max() <= 1


def test_traces_line_up_with_the_reference_backends(jz, device, llama):
    command = ["gen-text", "hi", "-m", llama, "-n", 3]
    on_device = ["--device", device, "--dtype", "float32"]
    assert jz("trace", "--stats", "--dump", "mlp", "--log", "a.jsonl", *command, *on_device).code == 0
    assert jz("trace", "--stats", "--log", "b.jsonl", *command, *EXACT).code == 0
    assert jz("trace", "diff", "a.jsonl", "b.jsonl", "--json").json["compared"] > 60


@pytest.mark.parametrize(
    ("kind", "dtype"), [("llama", "float16"), *product(["llama", "qwen3_5", "gemma 4 e2b"], ["bfloat16"])]
)
def test_text_in_16_bits_errs_no_more_than_transformers(device, tmp_path, kind, dtype):
    folder = checkpoints.llama(tmp_path, num_hidden_layers=6) if kind == "llama" else OTHER_FAMILIES[kind](tmp_path)
    ids = list(range(10, 70))

    def theirs(dtype):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype)).to(device)
        return model(torch.tensor([ids], device=device)).logits[0, 19:].detach().float().cpu().numpy()

    decoding = LoneSequence(load(folder, device=device, dtype=dtype).text, 20, 60)
    ours = [decoding.feed(ids[:20]).copy(), *(decoding.advance(token).copy() for token in ids[20:])]
    assert 0 < np.linalg.norm(ours - (exact := theirs("float32"))) <= np.linalg.norm(theirs(dtype) - exact)


@pytest.mark.parametrize(
    ("kind", "pipeline", "latent_shape"),
    [
        ("sd", StableDiffusionOracle().load, (1, 4, 8, 8)),
        ("sdxl", StableDiffusionOracle().load, (1, 4, 8, 8)),
        ("qwen", QwenImageOracle().load, (1, 16, 4, 4)),
        ("klein", KleinOracle().load, (1, 32, 4, 4)),
    ],
)
def test_pictures_in_bfloat16_err_no_more_than_diffusers(jz, device, request, kind, pipeline, latent_shape):
    folder = request.getfixturevalue(kind)
    noise = torch.randn(latent_shape, generator=torch.Generator().manual_seed(1))  # drawn in bfloat16, it would differ

    def theirs(dtype):
        latents = (noise.flatten(2).mT if kind == "qwen" else noise).to(device, dtype)
        return np.array(
            pipeline(folder, dtype)
            .to(device)(prompt="x", width=64, height=64, num_inference_steps=3, latents=latents)
            .images[0]
        ).astype(int)

    options = ["--size", "64x64", "--steps", 3, "--seed", 1, "--device", device, "--dtype", "bfloat16"]
    assert jz("gen-image", "x", "-m", folder, "-o", "out.png", *options).code == 0
    exact = theirs(torch.float32)
    assert 0 < np.abs(pixels("out.png") - exact).mean() <= np.abs(theirs(torch.bfloat16) - exact).mean() < 30


@pytest.mark.parametrize("part", ["q_proj", "k_proj", "v_proj"])
@pytest.mark.parametrize("ids", ["5", "5,6,7"])
def test_nan_is_never_text(jz, device, own_llama, part, ids):
    name = f"model.layers.0.self_attn.{part}.weight"
    checkpoints.edit_weights(own_llama / "model.safetensors", lambda w: w[name].view(-1)[:1].fill_(torch.nan))
    jz("gen-text", "--ids", ids, "-m", own_llama, "--device", device).refuses(4, "NaN")


def test_streamed_weights_give_the_same_text(jz, device, small_scale, tmp_path, monkeypatch):
    monkeypatch.setattr(type(find_device(device)), "reserve_bytes", 0)
    monkeypatch.setattr(type(find_device(device)), "used_bytes", lambda _: 0)
    model = checkpoints.llama(tmp_path, num_hidden_layers=6)
    command = ["gen-text", "hi", "-m", model, "-n", 4, "--json", "--logprobs", 2]
    command += ["--device", device, "--dtype", "bfloat16"]
    capped = jz(*command, "--max-memory", "400kB")
    assert "streamed" in capped.stderr and capped.json["logprobs"] == jz(*command).json["logprobs"]
