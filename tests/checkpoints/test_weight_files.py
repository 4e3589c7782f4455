"""Finding, opening and watching weight files."""

import json
import os
import shutil
import signal
import struct
import time
from hashlib import sha256
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from jiuzhang_cli import system
from jiuzhang_cli.checkpoints.formats.tensor_files import open_tensors
from jiuzhang_cli.checkpoints.sources.folder import Folder
from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.store import WeightStore
from jiuzhang_cli.checkpoints.weight_files import TEXT, every_weight_file, model_files
from jiuzhang_cli.errors import ModelError
from tests.helpers.checkpoints import edit_json
from tests.helpers.scripts import run_python
from tests.helpers.sd_checkpoints import (
    WEIGHTS,
    assert_draws,
    folder_pipeline,
    our_picture,
    single_file,
    weight_file,
    write_lora,
)


@pytest.fixture
def own_sd(sd, tmp_path):
    return shutil.copytree(sd, tmp_path / "my sd")


def answer(jz, model, *options):
    return jz("gen-text", "--ids", "5,9,200", "-n", 4, "--json", "--backend", "reference", "-m", model, *options)


def write_shards(tensors, index, suffix, save):
    """Two shards, and the index that lists them."""
    shard_of = {name: f"part-{number % 2}{suffix}" for number, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save({name: tensor for name, tensor in tensors.items() if shard_of[name] == shard}, index.with_name(shard))
    index.write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": shard_of}))


def unalign(file):
    data = file.read_bytes()
    (length,) = struct.unpack("<Q", data[:8])
    file.write_bytes(struct.pack("<Q", length + 1) + data[8 : 8 + length] + b" " + data[8 + length :])


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_pickled_shards(jz, own_llama, variant):
    file = own_llama / "model.safetensors"
    index = own_llama / (f"pytorch_model.bin.index.{variant}.json" if variant else "pytorch_model.bin.index.json")
    write_shards({name: tensor.double() for name, tensor in load_file(file).items()}, index, ".bin", torch.save)
    file.unlink()
    reference = transformers.AutoModelForCausalLM.from_pretrained(own_llama, variant=variant, dtype=torch.float32)
    expected = reference.generate(torch.tensor([[5, 9, 200]]), max_new_tokens=4, do_sample=False)[0, 3:].tolist()
    assert answer(jz, own_llama, *(["--variant", variant] if variant else [])).json["token_ids"] == expected


def test_a_diffusers_part_is_read_from_its_shards_before_a_whole_file_left_beside_them(jz, own_sd):
    file = weight_file(own_sd, "unet")
    halved = {name: tensor / 2 for name, tensor in load_file(file).items()}
    write_shards(halved, file.with_suffix(".safetensors.index.json"), ".safetensors", save_file)
    assert_draws(folder_pipeline(own_sd), our_picture(jz, own_sd))


def test_an_adapter_beside_a_text_models_weights_is_refused(jz, own_llama):
    (own_llama / "adapter_config.json").write_text("{}")
    answer(jz, own_llama).refuses(3, "adapter_config.json", "Merge")


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_pickled_weights_load_but_never_run_code(jz, sd, own_sd, monkeypatch):
    # Torch's own products round differently at different addresses.
    monkeypatch.setattr("jiuzhang_cli.backends.cpu.backend.HEAVY_FLOPS", 0)
    for part in WEIGHTS:
        file = weight_file(own_sd, part)
        weights = load_file(file)
        weights |= {name: tensor.mT.contiguous().mT for name, tensor in weights.items() if tensor.ndim == 2}
        if part == "unet":
            write_shards(weights, file.with_suffix(".bin.index.json"), ".bin", torch.save)
        else:
            torch.save(weights, file.with_name("pytorch_model.bin" if part == "text_encoder" else f"{file.stem}.bin"))
        file.unlink()
    pictures = [our_picture(jz, folder, "--backend", "tuned") for folder in (own_sd, sd)]
    assert (pictures[0] == pictures[1]).all()
    torch.save({"weight": Trap()}, own_sd / "vae/diffusion_pytorch_model.bin")
    jz("gen-image", "x", "-m", own_sd).refuses(3, "holds code")
    assert not Path("ran").exists()


def test_the_fp16_variant_in_unaligned_files(jz, own_sd):
    for part in WEIGHTS:
        file = weight_file(own_sd, part)
        halves = {name: tensor.half() for name, tensor in load_file(file).items() if tensor.is_floating_point()}
        save_file({name: tensor.float() for name, tensor in halves.items()}, file, {"format": "pt"})
        if part == "unet":
            write_shards(halves, file.with_suffix(".safetensors.fp16.index.json"), ".safetensors", save_file)
        else:
            save_file(halves, file.with_suffix(".fp16.safetensors"), {"format": "pt"})
    pipeline = folder_pipeline(shutil.copytree(own_sd, "aligned"))
    for file in own_sd.rglob("*.safetensors"):
        unalign(file)
    assert_draws(
        pipeline,
        our_picture(jz, own_sd, "--backend", "tuned"),
        our_picture(jz, own_sd, "--backend", "tuned", "--variant", "fp16"),
    )
    jz("gen-image", "x", "-m", own_sd, "--variant", "bf16").refuses(3, "bf16")


@given(
    rows=st.integers(0, 50),
    columns=st.integers(1, 70),
    dtype=st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]),
    is_aligned=st.booleans(),
)
def test_stored_tensors_convert_as_torch_does(tmp_path_factory, rows, columns, dtype, is_aligned):
    values = torch.randn(3 * rows, columns, generator=torch.manual_seed(rows)).to(dtype)
    file = tmp_path_factory.mktemp("tensor") / "w.safetensors"
    save_file({"w": values}, file)
    if not is_aligned:
        unalign(file)
    stored = open_tensors(file).tensors["w"].in_working_type()
    expected = values.float()
    for ours, theirs in [(stored.transposed(), expected.T), (stored.split(3)[1], expected[rows : 2 * rows])]:
        assert ours.spec == ours.buffer().spec and torch.equal(ours.buffer().torch().float(), theirs)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_8_bit_float(tmp_path, dtype):
    values = torch.arange(256, dtype=torch.uint8).view(dtype)
    save_file({"w": values}, tmp_path / "w.safetensors")
    ours = open_tensors(tmp_path / "w.safetensors").tensors["w"].in_working_type().buffer().torch()
    torch.testing.assert_close(ours.float(), values.float(), rtol=0, atol=0, equal_nan=True)


def test_a_dropped_buffer_gives_its_pages_back(tmp_path):
    save_file({"w": torch.ones(25_000_000)}, tmp_path / "w.safetensors")
    stored = open_tensors(tmp_path / "w.safetensors").tensors["w"]
    before = system.resident_bytes()
    view = stored.read_ahead().torch()[5:]
    assert stored.buffer().shape == (25_000_000,) and system.resident_bytes() - before > 90e6
    del view
    assert system.resident_bytes() - before < 10e6
    assert (stored.buffer().numpy() == 1).all()


def test_safetensors_are_opened_and_transposed_without_torch(sd, tmp_path):
    save_file(single_file(sd, 1), tmp_path / "whole.safetensors")
    script = """
import sys
from jiuzhang_cli.checkpoints import lora, store
from jiuzhang_cli.checkpoints.sources.locate import locate
source = locate(sys.argv[1], None, None, print)
tensor = source.embedded_part("vae/").tensors["decoder.mid_block.attentions.0.to_q.weight"]
tensor.read_ahead()
print(tensor.transposed().buffer().shape, {"torch", "huggingface_hub"} & set(sys.modules))
"""
    assert run_python(script, tmp_path / "whole.safetensors").stdout == "(64, 64) set()\n"


def overwrite(file, keeps_time):
    before = file.stat()
    with file.open("r+b") as stream:
        stream.seek(-2, os.SEEK_END)
        stream.write(b"\1\2")
    if keeps_time:
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def opened_store(own_llama):
    store = WeightStore()
    assert "lm_head.weight" in store.stored_names(Source("model", own_llama), TEXT)
    time.sleep(0.02)  # a file's times move in ticks
    return store


@pytest.mark.parametrize("keeps_time", [False, True])
def test_a_write_in_place_is_noticed(own_llama, opened_store, keeps_time):
    opened_store.check_unchanged()
    overwrite(own_llama / "model.safetensors", keeps_time)
    for _ in range(2):
        with pytest.raises(ModelError, match=r"model\.safetensors was overwritten"):
            opened_store.check_unchanged()


def test_changes_that_leave_the_bytes_alone_are_harmless(own_llama, opened_store):
    file = own_llama / "model.safetensors"
    link = own_llama / "link"
    for change in (
        lambda: file.chmod(0o400),
        lambda: link.hardlink_to(file),
        lambda: file.rename(own_llama / "moved"),
        lambda: (own_llama / "config.json").replace(link),
    ):
        change()
        opened_store.check_unchanged()


@pytest.mark.parametrize(("victim", "code"), [("weights", 3), ("another file", -signal.SIGBUS)])
def test_reading_a_truncated_file_ends_with_the_cause(own_llama, victim, code):
    script = """
import mmap, os, pathlib, resource, sys, tempfile, threading
from jiuzhang_cli.checkpoints.changes import on_truncated_weights
from jiuzhang_cli.checkpoints.formats.tensor_files import open_tensors

def exit_with(error):
    print(error, flush=True)
    os._exit(error.exit_code)

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
on_truncated_weights(exit_with)
tensor = open_tensors(pathlib.Path(sys.argv[1])).tensors["lm_head.weight"]
if sys.argv[2] == "weights":
    os.truncate(sys.argv[1], 0)
    for _ in range(3):
        threading.Thread(target=tensor.buffer().owner.sum).start()
else:
    other = tempfile.TemporaryFile()
    other.truncate(8)
    memory = mmap.mmap(other.fileno(), 0)
    other.truncate(0)
    memory[0]
"""
    finished = run_python(script, own_llama / "model.safetensors", victim)
    assert finished.returncode == code and finished.stdout.count("was overwritten") == (code == 3)


def identity(folder):
    source = Folder("model", folder)
    return source.identity(every_weight_file(source))


def test_a_models_identity_is_the_one_that_stored_batches_hold(tmp_path):
    names = ["config.json", "tokenizer.json", "vae/config.json", "model.safetensors"]
    (tmp_path / "vae").mkdir()
    for name in [*names, "results.jsonl"]:
        (tmp_path / name).write_text(name)
    digests = [(name, sha256(name.encode()).hexdigest()) for name in names]
    assert identity(tmp_path) == sha256(repr(digests).encode()).hexdigest()


def test_tokenizer_files_count_towards_the_identity_only_where_they_are_used(own_llama):
    first = identity(own_llama)
    added_tokens = own_llama / "added_tokens.json"
    added_tokens.write_text('{"<|im_end|>": 2}')
    (own_llama / "chat_template.json").write_text('{"chat_template": "a"}')
    assert identity(own_llama) == first
    assert added_tokens in model_files(Folder("model", own_llama))

    edit_json(added_tokens, **{"<new>": 320})
    assert identity(own_llama) != first

    (own_llama / "chat_template.jinja").unlink()
    second = identity(own_llama)
    edit_json(own_llama / "chat_template.json", chat_template="b")
    assert identity(own_llama) != second


def test_a_dry_run_of_a_single_file_with_a_lora_imports_no_torch(sd, tmp_path):
    model = tmp_path / "whole.safetensors"
    lora = tmp_path / "lora.safetensors"
    save_file(single_file(sd, 1), model)
    write_lora(sd, lora, "kohya")
    script = "import sys; from jiuzhang_cli.cli.main import run; print(run(sys.argv[1:]), 'torch' in sys.modules)"
    finished = run_python(script, "trace", "--dry-run", "gen-image", "x", "-m", model, "--config", sd, "--lora", lora)
    assert finished.stdout.endswith("0 False\n"), finished.stderr


def test_a_config_names_its_folder_and_no_other_json_file_is_a_model(jz, own_llama):
    answer = ["gen-text", "hi", "-n", 2, "-m"]
    assert jz(*answer, own_llama / "config.json").text == jz(*answer, own_llama).text
    (own_llama / "larger.json").write_text("{}")
    jz(*answer, own_llama / "larger.json", "--random-weights").refuses(3, "larger.json holds no weights")
    jz(*answer, "some/model/config.json").refuses(3, "holds no weights")
