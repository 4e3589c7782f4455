"""Qwen-Image-2.1 and klein from single files, and their LoRAs, against diffusers in float32."""

import json
import re
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from jiuzhang_cli.checkpoints.comfy.quantisation import restored_tensors, weights_of
from jiuzhang_cli.checkpoints.formats.tensor_files import open_tensors
from jiuzhang_cli.checkpoints.sources.source import ALIASES
from jiuzhang_cli.engine.buffers import spec_of
from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.families.klein.oracle import KleinOracle
from jiuzhang_cli.families.qwen_image.oracle import QwenImageOracle
from jiuzhang_cli.machines.packing import packed_spec, widened
from tests.helpers import comfy_files as comfy
from tests.helpers import gguf_files
from tests.helpers.cases import PACKER
from tests.helpers.pictures import picture
from tests.helpers.traces import assert_agrees

PREFIX = "model.diffusion_model."
DRAWING = ("gen-image", "a red apple", "--size", "64x32", "--steps", 2, "--seed", 5)


class Case:
    """One family's checkpoint, with diffusers' pipeline for it."""

    def __init__(self, jz, folder, is_klein):
        self.jz = jz
        self.folder = folder
        self.is_klein = is_klein
        self.pipeline = (KleinOracle().load if is_klein else QwenImageOracle().load)(folder)
        as_one_file = comfy.klein_transformer if is_klein else comfy.qwen_transformer
        self.transformer = as_one_file(comfy.tensors_in(folder / "transformer"))

    def give_diffusers(self, tensors):
        """Have diffusers read the tensors as a single file, by its own table of names."""
        save_file(tensors, "meant.safetensors")
        self.pipeline.transformer = type(self.pipeline.transformer).from_single_file(
            "meant.safetensors", config=str(self.folder), subfolder="transformer", dtype=torch.float32
        )

    def difference(self, *options, reference=False):
        settings = {"width": 64, "height": 32, "num_inference_steps": 2}
        if reference:
            settings["image"] = [picture(64, 64, "RGB")]
            settings["image"][0].save("in.png")
            settings |= {} if self.is_klein else {"output_resolution": 64}
            options += ("--image", "in.png", "--image-size", 64)
        drawn = self.pipeline(prompt="a red apple", generator=torch.Generator().manual_seed(5), **settings).images[0]
        assert np.std(drawn) > 10
        request = ["a red apple", "--size", "64x32", "--steps", 2, "--seed", 5, "-o", "out.png"]
        assert self.jz("gen-image", *request, *options).text
        return np.abs(np.array(Image.open("out.png")).astype(int) - drawn).max()


@pytest.fixture(params=["klein", "qwen"])
def case(request, jz):
    return Case(jz, request.getfixturevalue(request.param), request.param == "klein")


def configs_of(folder):
    return shutil.copytree(folder, "configs", ignore=shutil.ignore_patterns("*.safetensors*"))


@pytest.mark.parametrize("kind", ["16-bit", "fp8", "scaled fp8", "int8", "nvfp4"])
def test_three_files_need_no_other_weights(case, kind, in_process):
    transformer = meant = case.transformer
    encoder = comfy.tensors_in(case.folder / "text_encoder")
    if kind != "16-bit":
        transformer, meant = comfy.quantised(transformer, kind)
        encoder, meant_encoder = comfy.quantised(encoder, kind)
        assert not case.pipeline.text_encoder.load_state_dict(meant_encoder, strict=False).unexpected_keys
    prefix = PREFIX if kind in ("16-bit", "int8") else ""
    hint = {"blocks.0.attn.comfy_attention.config": comfy.described(attention="sdpa")}
    save_file({prefix + name: tensor for name, tensor in (transformer | hint).items()}, "model.safetensors")
    case.give_diffusers(meant)
    short_names = {"model.language_model": "model", "model.visual": "visual"} if kind == "fp8" else {}
    save_file(comfy.renamed(encoder, short_names), "encoder.safetensors")
    vae = comfy.tensors_in(case.folder / "vae")
    publishers_names = {"^quant": "encoder.quant", "^post": "decoder.post"}
    save_file(comfy.renamed(vae, publishers_names) if case.is_klein else comfy.wan_vae(vae), "vae.safetensors")

    files = ["-m", "model.safetensors", "--text-encoder", "encoder.safetensors", "--vae", "vae.safetensors"]
    assert case.difference(*files, "--config", configs_of(case.folder), reference=kind in ("16-bit", "int8")) <= 2
    if kind == "int8":
        assert_agrees(case.jz, "diffusers", *DRAWING, *files, "--config", "configs")


def test_gguf_files_and_a_lora_on_them(case, in_process):
    meant = comfy.write_gguf("model.gguf", case.transformer, refolded=["img_in.weight"])
    case.give_diffusers(meant)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 29)
    encoder = {n: t for n, t in comfy.tensors_in(case.folder / "text_encoder").items() if "visual" not in n}
    in_gguf = {names.get_name(n.replace("language_model.", ""), try_suffixes=(".weight",)): n for n in encoder}
    meant_encoder = comfy.write_gguf("encoder.gguf", {stored: encoder[name] for stored, name in in_gguf.items()})
    case.pipeline.text_encoder.load_state_dict({in_gguf[n]: t for n, t in meant_encoder.items()}, strict=False)

    files = ["-m", "model.gguf", "--text-encoder", "encoder.gguf", "--config", case.folder]
    assert case.difference(*files, "--backend", "reference") <= 2
    assert case.difference(*files) <= 2
    if not case.is_klein:  # whose encoder is quicker
        assert_agrees(case.jz, "diffusers", *DRAWING, *files)
    assert 0 < case.difference(*files, "--quant", "q8") <= 16  # which rounds the activations to 8 bits
    case.give_diffusers(comfy.lora_for(meant, "attn|mlp"))
    assert case.difference(*files, "--lora", "style.safetensors:0.5") <= 2


def test_a_refolded_tensor_that_is_not_quantised_and_one_whose_shape_is_wrong(tmp_path):
    values = np.arange(512, dtype=np.float32)

    def opened(shape):
        metadata = {"comfy.gguf.orig_shape.a.weight": shape}
        file = gguf_files.write(tmp_path / f"{shape[0]}.gguf", "flux", metadata, {"a.weight": values.reshape(2, 256)})
        return open_tensors(file).tensors["a.weight"]

    assert np.array_equal(opened([8, 64]).buffer().numpy(), values.reshape(8, 64))
    for shape in ([9, 64], [-8, -64]):
        with pytest.raises(ModelError, match="orig_shape"):
            opened(shape)


def test_an_extracted_lora_has_whole_differences(case):
    """As the Turbo LoRA of Qwen-Image has for its norms. ComfyUI adds each, times the strength."""
    merged = comfy.lora_for(case.transformer, "attn", "lora_down", "lora_up")
    lora = load_file("style.safetensors")
    for name in [name for name in merged if re.search(r"norm(_[qk])?\.(weight|scale)|gate_up|qkv", name)]:
        difference = 0.5 * merged[name].std() * torch.randn_like(merged[name]) + (merged[name].ndim == 1)
        lora[f"diffusion_model.{name.rpartition('.')[0]}.diff"] = difference
        merged[name] = merged[name] + 0.5 * difference
    save_file(lora, "extracted.safetensors")
    case.give_diffusers(merged)
    assert case.difference("-m", case.folder, "--lora", "extracted.safetensors:0.5") <= 2
    save_file({"diffusion_model.img_in.diff": torch.ones(3)}, "other.safetensors")
    case.jz(*DRAWING, "-m", case.folder, "--lora", "other.safetensors").refuses(3, "diff does not fit")


@pytest.mark.parametrize("style", ["diffusers", "ai-toolkit", "kohya"])
def test_loras_that_diffusers_loads(case, style):
    in_folder = comfy.tensors_in(case.folder / "transformer")
    trained_on = case.transformer if case.is_klein else in_folder
    if style == "diffusers":
        comfy.lora_for(in_folder, "blocks", spell=lambda layer: f"transformer.{layer}")
    elif style == "ai-toolkit":
        comfy.lora_for(trained_on, "." if case.is_klein else "blocks")
    else:
        pattern = "blocks" if case.is_klein else "attn"
        comfy.lora_for(trained_on, pattern, "lora_down", "lora_up", comfy.kohya_name, 6.0)
    case.pipeline.load_lora_weights(".", weight_name="style.safetensors", adapter_name="style")
    case.pipeline.set_adapters("style", 0.5)
    assert case.difference("-m", case.folder, "--lora", "style.safetensors:0.5") <= 2


@pytest.mark.parametrize(("group", "columns", "bytes_each"), [(4, 48, 4), (64, 512, 68 / 64), (256, 512, 68 / 64)])
def test_a_rotation_is_undone_exactly_and_may_be_described_in_the_metadata(tmp_path, group, columns, bytes_each):
    matrix = torch.randn(304, columns, generator=torch.Generator().manual_seed(0))
    stored, meant = comfy.quantised({"layer.weight": matrix}, "int8", group)
    description = json.loads(bytes(stored.pop("layer.comfy_quant")))
    metadata = {"_quantization_metadata": json.dumps({"layers": {"layer": description}})}
    save_file(stored, tmp_path / "a.safetensors", metadata)
    (restored,) = restored_tensors(open_tensors(tmp_path / "a.safetensors")).values()
    values = widened(restored.buffer().operand())
    torch.testing.assert_close(values, meant["layer.weight"], rtol=0, atol=3e-6)
    assert (values - matrix).abs().max() < 0.05 and restored.spec.nbytes == bytes_each * matrix.numel()
    if restored.spec.is_packed:  # as `--quant q8` packs it again
        repacked = PACKER.pack(restored.buffer(), packed_spec(spec_of(matrix), "q8"))
        assert (widened(repacked) - values).abs().max() < 0.03


@pytest.mark.parametrize(("columns", "bytes_each"), [(48, 4), (64, 40 / 64), (320, 40 / 64)])
def test_nvfp4_keeps_its_values_when_its_rows_are_shared_out(tmp_path, columns, bytes_each):
    matrix = torch.randn(3 * 80, columns, generator=torch.Generator().manual_seed(0))
    stored, meant = comfy.quantised({"layer.weight": matrix}, "nvfp4")
    save_file(stored, tmp_path / "a.safetensors")
    (weight,) = weights_of(open_tensors(tmp_path / "a.safetensors")).values()
    shares = [share.restored() for share in weight.split(3)]
    assert torch.equal(torch.cat([widened(share.buffer().operand()) for share in shares]), meant["layer.weight"])
    assert weight.restored().spec.nbytes == bytes_each * matrix.numel()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"weight_scale": torch.ones(32, 4).to(torch.float8_e4m3fn)}, r"weight_scale must be \[128, 4\]"),
        ({"weight_scale_2": torch.ones(2)}, "weight_scale_2"),
        ({"comfy_quant": comfy.described(format="nvfp4", group_size=32)}, "group_size"),
        ({"comfy_quant": comfy.described(format="nvfp4", convrot=True)}, "convrot"),
    ],
)
def test_nvfp4_of_another_kind_is_refused(tmp_path, changes, words):
    parts = comfy.in_nvfp4(torch.ones(32, 64))[0] | changes
    save_file({f"layer.{name}": tensor for name, tensor in parts.items()}, tmp_path / "a.safetensors")
    assert re.search(words, restored_tensors(open_tensors(tmp_path / "a.safetensors"))["layer.weight"].refusal)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"comfy_quant": comfy.described(format="mxfp8")}, ["mxfp8", "not supported"]),
        ({"comfy_quant": comfy.described(format="nvfp4")}, ["not a matrix of nvfp4"]),
        ({"comfy_quant": comfy.described(convrot=True, convrot_groupsize=8)}, ["convrot_groupsize"]),
        ({"comfy_quant": comfy.described(format="int8_tensorwise", smooth=True)}, ["smooth"]),
        ({"comfy_quant": torch.tensor([1, 2], dtype=torch.uint8)}, ["damaged"]),
        ({"comfy_quant": None}, ["rotated"]),
        ({"weight_scale": None}, ["weight_scale"]),
        ({"weight_scale": torch.ones(3)}, ["weight_scale"]),
        ({"pre_quant_scale": torch.ones(16)}, ["unknown", "pre_quant_scale"]),
    ],
)
def test_other_quantisations_are_refused(jz, qwen, changes, words):
    stored, _ = comfy.quantised(comfy.tensors_in(qwen / "transformer"), "int8")
    stored |= {f"img_in.{name}": tensor for name, tensor in changes.items()}
    save_file({name: tensor for name, tensor in stored.items() if tensor is not None}, "model.safetensors")
    jz("gen-image", "a", "-m", "model.safetensors", "--config", qwen, "--size", "32x32").refuses(3, "img_in", *words)


def test_files_of_the_wrong_kind_are_refused(jz, qwen, klein):
    save_file(comfy.klein_transformer(comfy.tensors_in(klein / "transformer")), "model.safetensors")
    request = ["gen-image", "a", "--size", "32x32", "-m", "model.safetensors"]
    jz(*request).refuses(3, "not klein 4B or 9B", "--config")
    jz(*request, "--config", qwen).refuses(3, "Flux2KleinPipeline")
    jz(*request, "--config", configs_of(klein)).refuses(3, "--text-encoder")
    request += ["--config", klein]
    jz(*request, "--text-encoder", "model.safetensors").refuses(3, "model.safetensors", "missing")
    jz(*request, "--text-encoder", "absent.safetensors").refuses(2, "--text-encoder", "absent")
    comfy.lora_for(comfy.tensors_in(qwen / "transformer"), "img_mlp")
    jz(*request, "--lora", "style.safetensors").refuses(3, "not a LoRA for this model")


def test_a_file_takes_its_published_model_and_says_so(jz, qwen, monkeypatch):
    monkeypatch.setitem(ALIASES, "qwen-image", Path(qwen))
    save_file(comfy.qwen_transformer(comfy.tensors_in(qwen / "transformer")), "model.safetensors")
    outcome = jz("gen-image", "a", "--size", "32x32", "--steps", 1, "-m", "model.safetensors")
    assert outcome.text and "default steps of qwen-image" in outcome.stderr and "--config" in outcome.stderr


@pytest.mark.parametrize("family", ["klein", "qwen"])
def test_configs_with_no_vocabulary_dry_run_and_do_no_more(jz, request, family):
    whole = request.getfixturevalue(family)
    configs = shutil.copytree(whole, "configs", ignore=shutil.ignore_patterns("*.safetensors*", "tokenizer*"))
    picture(64, 64, "RGB").save("in.png")
    command = ["gen-image", "a red apple", "--image", "in.png", "--image-size", 64, "-m"]
    estimated = jz("trace", "--dry-run", "--json", *command, configs)
    assert estimated.json["weight_bytes"] == jz("trace", "--dry-run", "--json", *command, whole).json["weight_bytes"]
    assert "estimate" in estimated.stderr
    jz(*command, configs, "--random-weights").refuses(3, "tokenizer.json")
    jz("pull", configs).refuses(3, "tokenizer.json")


def test_streaming_a_quantised_file_changes_nothing(jz, qwen, small_scale):
    stored, _ = comfy.quantised(comfy.qwen_transformer(comfy.tensors_in(qwen / "transformer")), "int8")
    save_file(stored, "model.safetensors")
    request = ["gen-image", "a", "--size", "32x32", "--steps", 2, "--seed", 1, "-m", "model.safetensors"]
    assert jz(*request, "--config", qwen, "-o", "whole.png").text
    streamed = jz(*request, "--config", qwen, "-o", "streamed.png", "--max-memory", "1300KB")
    assert streamed.text and "streamed" in streamed.stderr
    assert np.array_equal(Image.open("whole.png"), Image.open("streamed.png"))
