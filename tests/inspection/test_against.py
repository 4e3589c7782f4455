"""jz trace --against."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from safetensors.torch import save_file

from jiuzhang_cli.families.registry import MODEL_TYPES, PIPELINES
from jiuzhang_cli.text.lookahead import SHORTEST_ANSWER
from tests.helpers import checkpoints, gguf_files, qwen_checkpoints
from tests.helpers.checkpoints import FAMILIES, edit_json
from tests.helpers.pictures import picture
from tests.helpers.processes import JZ, PIPES, SAMPLES
from tests.helpers.sd_checkpoints import single_file, write_lora
from tests.helpers.traces import PROMPT, assert_agrees, report


@pytest.mark.parametrize("family", FAMILIES)
def test_every_text_family_agrees_with_transformers(jz, in_process, tmp_path, family):
    model = checkpoints.llama(tmp_path / "model", **FAMILIES[family])
    ids = ",".join(map(str, range(7, 52)))  # past the sliding windows
    found = assert_agrees(jz, "transformers", "gen-text", "-m", model, "--ids", ids, "-n", 2, "--ignore-eos")
    assert found["layers"][-1]["layer"] == "logits" and found["layers"][-1]["compared"] == 2


def test_a_sampled_answer_to_a_prompt_in_chunks_on_the_reference_backend(jz, in_process, llama):
    ids = ",".join(str(7 + index % 300) for index in range(600))
    options = ["--ids", ids, "-n", 3, "--temperature", 1, "--seed", 1, "--backend", "reference"]
    assert_agrees(jz, "transformers", "gen-text", "-m", llama, *options)


@pytest.mark.parametrize("pieces", [1, 3])
def test_a_gguf_model(jz, in_process, llama, pieces):
    file = gguf_files.convert(llama, Path("model.gguf"), pieces=pieces)
    assert_agrees(jz, "transformers", "gen-text", "-m", file, *PROMPT, "-n", 2)


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_vl_moe"])
def test_a_question_about_pictures(jz, in_process, tmp_path, kind):
    model = qwen_checkpoints.qwen(tmp_path / "model", kind)
    picture(150, 70, "RGBA", seed=0).save("a.png")
    picture(61, 133, "RGB", seed=1).save("b.png")
    command = ["gen-text", "What?", "-m", model, "--image", "a.png", "--image", "b.png", "-n", 2, "--ignore-eos"]
    found = assert_agrees(jz, "transformers", *command)
    assert any(layer["layer"] == "model.visual.blocks.1" for layer in found["layers"])


def test_an_answer_that_would_look_ahead(jz, in_process, llama):
    repeated = ",".join(map(str, [7, 8, 9, 10] * 8))
    options = ["--ids", repeated, "-n", SHORTEST_ANSWER, "--ignore-eos"]
    found = assert_agrees(jz, "transformers", "gen-text", "-m", llama, *options)
    assert found["layers"][-1]["compared"] == SHORTEST_ANSWER


def test_choices_are_followed_only_if_none_is_fed_and_taken_back(jz, in_process, llama):
    command = ["gen-text", "-m", llama, "hi", "--choice", "a", "--choice"]
    assert_agrees(jz, "transformers", *command, "b")
    jz("trace", "--against", "transformers", *command, "b or c").refuses(2, "--against", "--choice")


def test_real_smollm2_through_the_sample_gate(among_code):
    """This one runs the reference in a process of its own."""
    path = f"{Path(JZ).parent}{os.pathsep}{os.environ['PATH']}"
    command = [SAMPLES / "ci/reference-gate.sh", "gen-text", "Why?", "-n", "2", "--no-stdin"]
    finished = subprocess.run(command, env=os.environ | {"PATH": path, "PLOT": "errors.svg"}, text=True, **PIPES)
    assert finished.returncode == 0, finished.stderr
    assert "It agrees with transformers" in finished.stdout and "model.layers.29 " in finished.stdout
    assert max(map(len, finished.stdout.splitlines())) <= 80
    assert "tolerance" in Path("errors.svg").read_text()


def test_the_bundled_model_agrees_with_diffusers(jz, in_process):
    found = assert_agrees(jz, "diffusers", "gen-image", "a fox", "--steps", 2, "--seed", 1)
    assert {layer["part"] for layer in found["layers"]} == {"text_encoder", "transformer", "vae"}


@pytest.mark.parametrize("options", [["--guidance", 3, "--negative", "fog"], ["--no-prefix-cache"]])
def test_qwen_image_with_references(jz, in_process, qwen, options):
    picture(150, 70, "RGBA", seed=0).save("a.png")
    picture(61, 133, "RGB", seed=1).save("b.png")
    references = ["--image", "a.png", "--image", "b.png", "--image-size", 64]
    assert_agrees(jz, "diffusers", "gen-image", "a fox", "-m", qwen, "--steps", 2, "--seed", 1, *references, *options)


def test_a_family_that_declares_no_oracle_is_refused(jz, in_process, qwen, tmp_path, monkeypatch):
    monkeypatch.setitem(PIPELINES, "QwenImage21Pipeline", PIPELINES["QwenImage21Pipeline"]._replace(oracle=""))
    jz("trace", "--against", "diffusers", "gen-image", "a fox", "-m", qwen).refuses(3, "has no reference")
    monkeypatch.setitem(MODEL_TYPES, "qwen3_5", MODEL_TYPES["qwen3_5"]._replace(oracle_pictures=""))
    picture(64, 64, "RGB", seed=0).save("a.png")
    command = ["gen-text", "What?", "-m", qwen_checkpoints.qwen(tmp_path / "model", "qwen3_5"), "--image", "a.png"]
    jz("trace", "--against", "transformers", *command).refuses(2, "cannot give --image")


def test_what_a_pipeline_lacks_is_named_as_our_option(jz, in_process, klein):
    picture(64, 64, "RGB", seed=0).save("a.png")
    command = ["gen-image", "a fox", "-m", klein, "--size", "64x64", "--steps", 1, "--image", "a.png"]
    outcome = jz("trace", "--against", "diffusers", *command, "--image-size", 64)
    assert "takes no --image-size" in " ".join(outcome.stderr.split())


def test_stable_diffusion_from_a_picture_with_a_lora(jz, in_process, sd):
    picture(40, 40, "RGBA", seed=0).save("a.png")
    write_lora(sd, Path("style.safetensors"), "kohya")
    options = ["--init", "a.png", "--size", "64x72", "--lora", "style.safetensors:0.5", "--sampler", "euler-a"]
    options += ["--strength", 1]
    assert_agrees(jz, "diffusers", "gen-image", "a fox", "-m", sd, "--steps", 2, "--seed", 1, *options)


def test_stable_diffusion_in_one_file(jz, in_process, sd):
    save_file(single_file(sd, 1), "one.safetensors")
    options = ["-m", "one.safetensors", "--config", sd, "--size", "64x64", "--steps", 1, "--seed", 1]
    assert_agrees(jz, "diffusers", "gen-image", "a fox", *options)


@pytest.mark.parametrize("lossy", [["--quant", "q8"], ["--dtype", "bfloat16"]])
def test_it_shows_where_precision_is_lost(jz, in_process, tmp_path, lossy):
    model = checkpoints.llama(tmp_path / "model", hidden_size=192, intermediate_size=256)
    command = ["--json", "gen-text", "-m", model, *PROMPT, "-n", 2, *lossy]
    found = report(jz("trace", "--against", "transformers", *command), 1)
    assert found["first_difference"]["pond"].startswith(("model.embed_tokens", "model.layers.0."))
    assert 5e-4 < found["largest_error"] < 0.2
    report(jz("trace", "--against", "transformers", "--rtol", 0.2, *command), 0)


def test_what_has_no_reference_is_refused_by_name(jz, in_process, llama, tmp_path):
    first_published = checkpoints.llama(tmp_path / "old", **FAMILIES["hunyuan"])
    edit_json(first_published / "config.json", model_type="hunyuan", auto_map={"AutoConfig": "own.Config"})
    (first_published / "own.py").write_text("raise SystemExit('the code was run')")
    jz("trace", "--against", "transformers", "gen-text", "-m", first_published, *PROMPT).refuses(3, "hunyuan", "code")
    edit_json(first_published / "config.json", model_type="hunyuan_image_3_moe")
    outcome = jz("trace", "--against", "diffusers", "gen-image", "a fox", "-m", first_published)
    outcome.refuses(3, "hunyuan_image_3_moe", "no reference")


def test_a_checkpoints_code_is_never_run(jz, in_process, own_llama, sd, tmp_path):
    hostile = "raise SystemExit('the code was run')"
    automatic = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(own_llama / "config.json", auto_map=automatic)
    (own_llama / "own.py").write_text(hostile)
    (own_llama / "custom_generate").mkdir()
    (own_llama / "custom_generate/generate.py").write_text(hostile)
    assert_agrees(jz, "transformers", "gen-text", "-m", own_llama, *PROMPT, "-n", 1)

    own_sd = shutil.copytree(sd, tmp_path / "sd")
    edit_json(own_sd / "model_index.json", extra=["own", "Part"])
    jz("trace", "--against", "diffusers", "gen-image", "a fox", "-m", own_sd).refuses(3, "extra")


def test_options_that_cannot_take_effect(jz, in_process, llama, sd):
    text = ["gen-text", "-m", llama, *PROMPT, "-n", 1]
    jz("trace", "--against", "diffusers", *text).refuses(2, "--against transformers")
    jz("trace", "--against", "transformers", *text, "--random-weights").refuses(2, "--random-weights")
    jz("trace", "--against", "transformers", "--dry-run", *text).refuses(2, "--against")
    jz("trace", "--against", "transformers", *text, "--edit", "layers.0.heads = 0").refuses(2, "--edit")
    jz("trace", "--rtol", 0.1, *text).refuses(2, "--rtol", "--against")
    Path("names.svg").write_text("{}")
    jz("trace", "--against", "transformers", "--map", "names.svg", "--plot", "names.svg", *text).refuses(2, "input")
    picture_run = ["gen-image", "fox " * 80, "-m", sd, "--size", "8x8", "--steps", 1]
    jz("trace", "--against", "diffusers", *picture_run).refuses(2, "77 tokens")
