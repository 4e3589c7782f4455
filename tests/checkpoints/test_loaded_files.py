"""A loaded model is the files that it was loaded from, whatever their paths lead to later."""

import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import jiuzhang_cli as api
from jiuzhang_cli.checkpoints import weight_files
from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.store import WeightStore
from tests.helpers import gguf_files
from tests.helpers.checkpoints import edit_json, edit_weights
from tests.helpers.scripts import run_python
from tests.helpers.sd_checkpoints import single_file


def negate(tensors):
    for tensor in tensors.values():
        if tensor.is_floating_point() and tensor.ndim > 1:
            tensor[::2].neg_()


def another(folder, target):
    """Copy a model, with other weights and another chat template or vocabulary."""
    shutil.copytree(folder, target)
    for file in target.rglob("*.safetensors"):
        edit_weights(file, negate)
    for file in target.rglob("chat_template.jinja"):
        file.write_text("apple" + file.read_text())
    for file in target.rglob("merges.txt"):
        file.write_text("#version: 0.2\n")
    return target


def as_folder(folder):
    return "."


def as_named_file(folder):
    return "model.safetensors"


def as_pickle(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").rename(folder.parent / "unused")
    return "."


def as_gguf(folder):
    gguf_files.convert(folder, folder / "model.gguf")
    return "model.gguf"


def as_single_file(folder):
    save_file(single_file(folder, 1), folder / "whole.safetensors")
    return "whole.safetensors"


def change_folder(old, new):
    os.chdir(new.parent)


def move_link(old, new):
    Path("latest").unlink()
    Path("latest").symlink_to(new)


def rename_in(old, new):
    for file in list(new.rglob("*.*")):
        file.replace(old / file.relative_to(new))


def delete(old, new):
    shutil.rmtree(old)


@pytest.fixture
def two(tmp_path, monkeypatch):
    """Make two versions of a model, each behind a link named `latest` in a folder of its own."""

    def make(model, form):
        old = shutil.copytree(model, tmp_path / "a/run")
        new = another(model, tmp_path / "b/run")
        for folder in (old, new):
            name = form(folder)
            folder.with_name("latest").symlink_to(folder)
        monkeypatch.chdir(old.parent)
        return old, new, f"latest/{name}"

    return make


def answer(model):
    result = model.generate("Why do ponds freeze?", max_tokens=4, temperature=0, ignore_eos=True)
    return result.prompt_ids, result.token_ids


def picture(model):
    return np.array(model.draw("a red apple", seed=1, steps=1).images[0]).tobytes()


@pytest.mark.parametrize("change", [change_folder, move_link, rename_in, delete])
@pytest.mark.parametrize("form", [as_folder, as_named_file, as_pickle, as_gguf])
def test_a_text_model_stays_what_was_loaded(llama, two, form, change):
    old, new, name = two(llama, form)
    expected = answer(api.load(name))
    assert answer(api.load(new.parent / name)) != expected
    model = api.load(name)
    change(old, new)
    assert answer(model) == expected


@pytest.mark.parametrize(
    ("form", "change"), [(as_folder, change_folder), (as_folder, rename_in), (as_single_file, move_link)]
)
def test_a_picture_model_stays_what_was_loaded(sd, two, form, change):
    old, new, name = two(sd, form)
    options = {"config": "latest"} if form is as_single_file else {}
    expected = picture(api.load(name, **options))
    model = api.load(name, **options)
    change(old, new)
    assert picture(model) == expected


def test_small_files_that_are_edited_or_added_after_the_load_have_no_effect(own_llama):
    expected = answer(api.load(own_llama))
    model = api.load(own_llama)
    (own_llama / "chat_template.jinja").write_text("apple")
    (own_llama / "tokenizer.json").write_text("")
    (own_llama / "adapter_config.json").write_text("{}")
    assert answer(model) == expected


@pytest.mark.parametrize("form", [as_folder, as_gguf])
def test_a_models_checksum_and_identity_are_those_of_the_files_that_it_holds(llama, two, form):
    def sums(model):
        source = model.source
        return weight_files.loaded_checksum(source), source.identity(weight_files.every_weight_file(source))

    old, new, name = two(llama, form)
    expected = sums(api.load(name))
    model = api.load(name)
    rename_in(old, new)
    assert sums(model) == expected
    assert not set(sums(api.load(name))) & set(expected)


def test_a_config_counts_towards_the_checksum(own_llama):
    before = weight_files.loaded_checksum(api.load(own_llama).source)
    edit_json(own_llama / "config.json", rms_norm_eps=0.5)
    assert weight_files.loaded_checksum(api.load(own_llama).source) != before


@pytest.mark.parametrize("form", [as_folder, as_gguf])
def test_weights_overwritten_before_their_first_use_are_refused(llama, two, form):
    old, new, name = two(llama, form)
    model = api.load(name)
    time.sleep(0.02)  # a file's times move in ticks
    shutil.copytree(new, old, dirs_exist_ok=True)
    with pytest.raises(api.ModelError, match="overwritten"):
        answer(model)


def test_a_smaller_file_copied_in_between_two_calls_is_an_error_and_no_crash(own_llama):
    script = """
import pathlib, sys, jiuzhang_cli as jz
model = jz.load(sys.argv[1])
model.generate("hi", max_tokens=2)
pathlib.Path(sys.argv[1], "model.safetensors").write_bytes(b"small")
for call in (model.generate, model.score):
    try:
        call("hi there, pond")
    except jz.ModelError as error:
        print(error)
"""
    finished = run_python(script, own_llama)
    assert (finished.returncode, finished.stdout.count("was overwritten")) == (0, 2), finished.stderr


def test_a_model_says_that_it_can_serve_no_more_before_any_request(own_qwen):
    model = api.load(own_qwen)
    model.check_unchanged()
    os.utime(next(own_qwen.glob("vae/*.safetensors")), (1, 1))
    with pytest.raises(api.ModelError, match="overwritten"):
        model.check_unchanged()


def test_a_picture_does_not_record_the_path_of_a_model_that_has_gone(own_qwen):
    model = api.load(own_qwen)
    shutil.rmtree(own_qwen)
    recorded = model.draw("a", steps=1, size=(32, 32)).images[0].info["parameters"]
    assert own_qwen.name in recorded and own_qwen.parent.name not in recorded


def test_an_alias_that_also_names_a_model_here_is_refused_with_both_spellings(jz, llama):
    shutil.copytree(llama, "sticker")
    jz("gen-text", "hi", "-m", "sticker").refuses(2, "./sticker", "assets/sticker")
    assert jz("gen-text", "hi", "-n", 1, "-m", "./sticker").code == 0
    assert api.load(Path("sticker")).tokenize("hi")
    assert "sticker" in jz("models").text


def test_a_folder_of_results_does_not_hide_an_alias(jz):
    Path("sticker").mkdir()
    Path("sticker/apple.png").touch()
    assert api.load("sticker").pictures


def test_a_default_model_is_its_alias_whatever_is_here(jz, llama):
    shutil.copytree(llama, "sticker")
    assert jz("trace", "--dry-run", "gen-image", "a").code == jz("trace", "--dry-run").code == 0


def rename_in_after(monkeypatch, owner, method, old, new):
    """Rename other files in just after the first call of a method."""
    original = getattr(owner, method)

    def then_rename(*arguments):
        result = original(*arguments)
        rename_in(old, new)
        return result

    monkeypatch.setattr(owner, method, then_rename)


def test_a_prompt_cache_holds_keys_under_the_weights_that_made_them(jz, own_llama, tmp_path, monkeypatch):
    new = another(own_llama, tmp_path / "new")
    command = ["gen-text", "--ids", str(list(range(10, 110))), "-m", own_llama, "-n", 2, "--logprobs", 2, "--json"]
    rename_in_after(monkeypatch, WeightStore, "opened", own_llama, new)
    assert jz(*command, "--prompt-cache", "cache").code == 0
    assert jz(*command, "--prompt-cache", "cache").json["logprobs"] == jz(*command).json["logprobs"]


def test_a_batch_runs_on_the_files_that_its_settings_name(jz, own_llama, tmp_path, monkeypatch):
    new = another(own_llama, tmp_path / "new")
    command = ["gen-text", "--batch", "-", "-m", own_llama, "-n", 4, "--ignore-eos"]
    expected = jz(*command, stdin=b"hi").json["token_ids"]
    rename_in_after(monkeypatch, Source, "identity", own_llama, new)
    assert jz(*command, "-o", "out.jsonl", stdin=b"hi").code == 0
    assert json.loads(Path("out.jsonl").read_text())["token_ids"] == expected
