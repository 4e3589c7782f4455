"""jz mask."""

import json
import tracemalloc
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from diffusers.models.transformers.transformer_qwenimage21 import (
    QwenImage21Transformer2DModel,
    build_qwenimage21_block_causal_mask,
)
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path as Polygon
from PIL import Image

from jiuzhang_cli.attention.checks import Block, run_checks
from jiuzhang_cli.attention.layout import Layout
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.families.qwen_image.oracle import QwenImageOracle
from jiuzhang_cli.inspection.masks import plot
from jiuzhang_cli.inspection.masks.cells import CAUSAL, KINDS, SAME_IMAGE, Squares, raster
from jiuzhang_cli.inspection.masks.plot import outline
from jiuzhang_cli.inspection.masks.report import explain_row
from tests.helpers import checkpoints, qwen_checkpoints
from tests.helpers.masks import EDIT, LAYOUTS, bits, dense, failures, windowed


def per_token(layout):
    counts = [segment.end - segment.start for segment in layout.segments]
    return (np.repeat([getattr(s, field) for s in layout.segments], counts) for field in ("image_id", "valid"))


@given(LAYOUTS)
def test_the_mask_equals_diffusers(text):
    layout = Layout.parse(text)
    ids, valid = map(torch.from_numpy, per_token(layout))
    rule, tokens = build_qwenimage21_block_causal_mask(ids, valid[None], 1, "cpu").mask_mod, torch.arange(len(ids))
    expected = rule(0, 0, tokens[:, None], tokens[None]).numpy()
    for ours in (layout, Layout.from_tokens(ids.numpy(), valid.numpy())):
        assert np.array_equal(ours.rows(0, len(ids)), expected) and ours.allowed_cells == expected.sum()
    assert np.array_equal(layout.rows(len(ids) // 2, len(ids)), expected[len(ids) // 2 :])


@given(LAYOUTS, st.integers(1, 30))
def test_pictures_words_and_checks_follow_the_mask(text, most):
    layout, mask = Layout.parse(text), dense(text)
    shown = np.isin(
        raster(layout, [], {}, Squares.of(layout, layout.length)), [KINDS.index(CAUSAL), KINDS.index(SAME_IMAGE)]
    )
    assert np.array_equal(shown, mask)
    squares = Squares.of(layout, most)
    assert len(squares.starts) <= most and (raster(layout, [], {}, squares)[squares.any_in(mask)] != 0).all()
    for token in range(0, layout.length, 3):
        assert f"It sees {mask[token].sum()} of" in explain_row(layout, token)
    (ids, valid), verdicts = per_token(layout), {check.name: check.ok for check in run_checks(layout, None)}
    target = ids == layout.target_id
    assert verdicts["rows_have_keys"] == mask.any(1).all()
    assert verdicts["prefix_isolated"] == (not mask[valid & ~target][:, target].any())


@given(st.text("textpadimg0129:x,T -", max_size=20) | LAYOUTS)
def test_any_text_is_a_layout_or_a_usage_error(text):
    try:
        assert Layout.parse(text).length > 0
    except UsageError as error:
        assert "segment" in str(error) or "limit" in str(error)


def test_case_spaces_and_defaults():
    assert Layout.parse(" Text , PAD, Img 3 : 2 X 2, target,") == Layout.parse("text:4,pad:2,img3:4,target:2x2")
    assert Layout.parse("img3,target").target_id == 4 and Layout.parse("text,target").target_id == 0


def test_the_grid_tells_cells_apart_without_colour(jz):
    text = jz("mask", "--segments", "text:2,pad:1,img0:2,target:2").text
    rows = ["".join(line.split()[-7:]) for line in text.partition("\n\n")[0].splitlines()[-7:]]
    assert rows == ["#.-....", "##-....", "##-....", "##-@@..", "##-@@..", "##-##@@", "##-##@@"]
    assert "\x1b" not in text and "@ same image" in text and "[3, 5)" in text


def test_bits_and_json(jz):
    assert (
        jz("mask", "--segments", "text:2,pad:1,target:2", "--format", "bits").text
        == "10000\n11000\n11000\n11011\n11011\n"
    )
    report = jz("mask", "--segments", "text,img0,img1,target", "--json").json
    assert [report[key] for key in ("length", "prefix_length", "allowed_cells", "padding_keys")] == [16, 12, 154, 0]
    assert report["segments"][2] == {"name": "img1", "kind": "image", "start": 8, "end": 12, "image_id": 1}
    assert report == jz("mask", "--segments", "text,img0,img1,target", "--format", "json").json


def test_a_row_in_words(jz):
    lines = jz("mask", "--segments", "text,pad,img0,target", "--row", 7).text.splitlines()
    assert lines[0] == "Token 7 is in img0 (tokens 6 to 9). It sees 8 of 14 keys."
    assert all(word in line for word, line in zip(["earlier", "padding", "own image", "later"], lines[1:], strict=True))


@pytest.mark.parametrize(
    ("options", "failed", "marks"),
    [
        (["text,pad,img0,img1,target,pad", "--expect-padding", 4], [], 0),
        (["img0,img0"], ["distinct_image_ids"], 16),
        (["img0,text,img0"], ["distinct_image_ids"], 16),
        (["text,target,text:1"], ["prefix_isolated"], 4),
        (["target,img0"], ["prefix_isolated"], 16),
        (["pad,text"], ["rows_have_keys"], 12),
        (["text,pad", "--expect-padding", 3], ["padding_count"], 12),
    ],
)
def test_checks(jz, options, failed, marks):
    assert failures(jz("mask", "--segments", *options, "--json")) == failed
    shown = jz("mask", "--segments", *options)
    assert shown.code == bool(failed) and shown.stdout.partition(b"\n\n")[0].count(b"X") == marks
    assert set(jz("mask", "--segments", *options, "--format", "bits").stdout) <= set(b"01\n")


SAVERS = {
    ".npy": np.save,
    ".npz": np.savez_compressed,
    ".pt": lambda file, values: torch.save(torch.from_numpy(values), file),
    ".safetensors": lambda file, values: safetensors.numpy.save_file({"x": values}, file),
    ".json": lambda file, values: Path(file).write_text(
        json.dumps(values.tolist(), indent=1), "utf-8-sig", newline="\r\n"
    ),
}


@pytest.mark.parametrize("suffix", SAVERS)
def test_token_metadata(jz, suffix):
    def check(ids, valid, *more):
        for name, values in {"ids": np.array(ids), "valid": np.array([valid])}.items():
            SAVERS[suffix](name + suffix, values)
        return jz("mask", "--image-ids", "ids" + suffix, "--key-valid", "valid" + suffix, "--json", *more)

    assert check(*per_token(Layout.parse(EDIT))).json == jz("mask", "--segments", EDIT, "--json").json
    assert failures(check([-1, 0, -1, 0, 1], [1] * 5)) == ["distinct_image_ids"]
    assert failures(check([-1, 1, 1, 0, 0], [1] * 5)) == ["prefix_isolated"]
    assert failures(check([-1, 0, 0, 0, 1], [1, 1, 0, 1, 1], "--expect-padding", 0)) == ["padding_count"]
    check([-1, 0], [1]).refuses(2, "2 tokens")
    check([-2, 0], [1, 1]).refuses(2, "-1 for text")
    check([0.5, 0], [1, 1]).refuses(2, "whole numbers")
    check([-1, 0], [0, -9999]).refuses(2, "padding")
    check([[-1, 0], [0, 0]], [1, 1]).refuses(2, "one sequence")


@pytest.mark.parametrize("leading", [(), (1,), (2, 3)])
@pytest.mark.parametrize(
    ("dtype", "open_", "closed"),
    [(torch.bool, 1, 0), (torch.int64, 1, 0), (torch.float32, 1, 0), (torch.float32, 0, -torch.inf)]
    + [(torch.float16, 0, -1e4), (torch.bfloat16, 0, torch.finfo(torch.bfloat16).min)],
)
def test_a_right_mask_passes_in_any_convention(jz, leading, dtype, open_, closed):
    mask = torch.where(torch.from_numpy(dense(EDIT)), open_, closed).to(dtype).repeat(*leading, 1, 1)
    safetensors.torch.save_file({"attention_mask": mask}, "mine.safetensors")
    np.save("mine.npy", mask.float().numpy())
    np.savez("mine.npz", mask=mask.float().numpy(), other=np.zeros(3))
    torch.save(mask.mT.contiguous().mT.requires_grad_(dtype.is_floating_point), "mine.pt")
    torch.save({"mask": mask, "step": 3}, "named.pt")
    for file in ("mine.safetensors", "mine.npy", "mine.npz", "mine.pt", "named.pt"):
        assert jz("mask", "--segments", EDIT, "--against", file, "--json").json["against"]["wrong_cells"] == 0


@pytest.mark.parametrize(
    ("mask", "faults"),
    [
        (dense(EDIT.replace("img1", "img0")), ["two images merged"]),
        (dense(EDIT.replace("img1:2x3", "text:6")), ["image left causal"]),
        (dense(EDIT.replace("pad", "text")), ["padding open"]),
        (dense("text:33"), ["padding open", *["image left causal"] * 3]),
        (dense(EDIT).T, ["transposed"]),
        (~dense(EDIT), ["inverted"]),
        (~dense(EDIT.replace("pad", "text")), ["inverted", "padding open"]),
        (dense(EDIT.replace("3x2", "7").replace("2x3", "5")), ["off by one"]),
        (dense(EDIT.replace("text:5,pad:3", "text:6,pad:2")), ["off by one"]),
        (np.pad(dense(EDIT), ((0, 0), (1, 0)))[:, :-1], ["off by one"]),
        (np.pad(dense(EDIT), ((1, 0), (0, 0)))[:-1], ["off by one"]),
        (dense(EDIT) & ~np.diag(np.arange(33) < 5), ["off by one"]),
        (dense(EDIT) | np.eye(33, k=25, dtype=bool), []),
    ],
)
def test_a_wrong_mask_gets_its_first_cell_and_its_fault(jz, mask, faults):
    np.save("mine.npy", np.stack([dense(EDIT), mask]))
    outcome = jz("mask", "--segments", EDIT, "--against", "mine.npy", "--json")
    found, wrong = json.loads(outcome.stdout)["against"], np.argwhere(mask != dense(EDIT))
    assert failures(outcome) == ["against"] and [fault.partition(":")[0] for fault in found["faults"]] == faults
    assert [found["first_wrong"][key] for key in ("index", "query", "key")] == [[1], *wrong[0].tolist()]
    assert jz("mask", "--segments", EDIT, "--against", "mine.npy").stdout.partition(b"\n\n")[0].count(b"X") == len(
        wrong
    )


def test_files_written(jz):
    for name in ("m.npy", "m.safetensors", "m.png", "m.svg", "m.PDF"):
        assert jz("mask", "--segments", EDIT, "-o", name).code == 0
    assert np.array_equal(np.load("m.npy"), dense(EDIT))
    assert np.array_equal(safetensors.numpy.load_file("m.safetensors")["mask"], dense(EDIT))
    assert Image.open("m.png").width > 1000 and b"<svg" in Path("m.svg").read_bytes()
    assert Path("m.PDF").read_bytes().startswith(b"%PDF")


def test_a_huge_layout_is_never_dense(jz):
    huge = ",".join(["text:64", *(f"img{index}:128x128" for index in range(10)), "target:128x128"])
    jz("mask", "--segments", EDIT, "-o", "warm.png")
    tracemalloc.start()
    text = jz("mask", "--segments", huge, "-o", "m.png").text
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6 and "block of" in text and max(map(len, text.splitlines())) <= 80
    for options in (["-o", "m.npy"], ["--format", "bits"], ["--against", "m.npy"]):
        jz("mask", "--segments", huge, *options).refuses(2, "32.5 GB")


@pytest.mark.parametrize("references", [2, 10])
def test_at_real_sizes_short_segments_show_and_no_labels_collide(jz, monkeypatch, references):
    items = ["text:9", *(f"img{index}:64x64,text:6" for index in range(references)), "target:64x64"]
    names = [item.partition(":")[0] for item in ",".join(items).split(",")]
    figures = []
    monkeypatch.setattr(plot, "save_figure", lambda figure, *_, **__: figures.append(figure))
    lines = jz("mask", "--segments", ",".join(items), "-o", "m.png").text.partition("\n\n")[0].splitlines()
    headings = [word for line in lines if "|" in line for word in line.split()]
    assert sorted(word.strip("|") for word in headings) == sorted(names)
    assert [line.split()[0] for line in lines if line[0] != " "] == names
    figures[0].draw_without_rendering()
    for labels in (figures[0].axes[0].get_xticklabels(), figures[0].axes[0].get_yticklabels()):
        assert [label.get_text().partition(":")[0] for label in labels] == names
        assert not any(a.get_window_extent().overlaps(b.get_window_extent()) for a, b in pairwise(labels))


def test_a_real_request_has_the_layout_that_diffusers_builds(jz, own_qwen, monkeypatch):
    pictures, seen = [Image.new("RGB", (120, 60)), Image.new("RGB", (50, 50))], []
    build = QwenImage21Transformer2DModel.build_token_metadata
    spy = staticmethod(lambda *arguments: seen.append(build(*arguments)) or seen[-1])
    monkeypatch.setattr(QwenImage21Transformer2DModel, "build_token_metadata", spy)
    QwenImageOracle().load(own_qwen)("swap", image=pictures, output_resolution=64, num_inference_steps=2)
    np.save("ids.npy", seen[0][0].numpy())
    pictures[0].save("a.png"), pictures[1].save("b.png")
    for file in own_qwen.rglob("*.safetensors"):
        file.unlink()
    report = jz(
        "mask", "-m", own_qwen, "--prompt", "swap", "--image", "a.png", "--image", "b.png", "--image-size", 64, "--json"
    ).json
    assert report.pop("prefix_cache_bytes") == 3 * 2 * report["prefix_length"] * 96 * 4
    assert report == jz("mask", "--image-ids", "ids.npy", "--json").json


def test_a_text_model_is_causal(jz, llama):
    report = jz("mask", "-m", llama, "--prompt", "hi", "--json").json
    length = len(jz("gen-text", "hi", "-m", llama, "-n", 1, "--json").json["prompt_ids"])
    assert (report["length"], report["allowed_cells"]) == (length, length * (length + 1) // 2)


def test_a_model_with_no_chat_template_has_its_prompt_laid_out_raw(jz, own_llama):
    (own_llama / "chat_template.jinja").unlink()
    length = len(jz("gen-text", "a pond", "--raw", "-m", own_llama, "-n", 1, "--json").json["prompt_ids"])
    assert jz("mask", "-m", own_llama, "--prompt", "a pond", "--json").json["length"] == length


def test_a_question_about_a_picture_counts_the_pictures_tokens(jz, llama, tmp_path):
    model = qwen_checkpoints.qwen(tmp_path / "model", "qwen3_vl")
    qwen_checkpoints.noise_picture("a.png", 96, 64)
    asked = ["--prompt", "hi", "--image", "a.png"]
    length = len(jz("gen-text", *asked[1:], "-m", model, "-n", 1, "--json").json["prompt_ids"])
    report = jz("mask", "-m", model, *asked, "--json").json
    assert (report["length"], report["allowed_cells"]) == (length, length * (length + 1) // 2)
    jz("mask", "-m", model, *asked, "--image-size", 64).refuses(2, "--image-size")
    jz("mask", "-m", llama, *asked).refuses(2, "--image", "only text")


def test_words_are_true_of_what_follows_the_target_and_of_a_sequence_with_no_mask(jz, klein):
    rows = [line.split() for line in jz("mask", "--segments", "text,target,pad").text.splitlines() if ", " in line]
    assert [row[-1] for row in rows if "[" in row[2]] == ["prefix", "target", "after"]
    shown = jz("mask", "-m", klein, "--prompt", "hi", "--size", "32x32", "-o", "mask.svg").text
    assert "# open" in shown and "causal" not in shown + Path("mask.svg").read_text()


@given(st.integers(1, 40), st.integers(1, 45), st.integers(2, 40))
def test_pictures_and_words_follow_a_window(length, window, most):
    layout = Layout.causal(length, window)
    mask = windowed(length, window)
    squares = Squares.of(layout, most)
    assert np.array_equal(raster(layout, [], {}, squares) != 0, squares.any_in(mask))
    shape = Polygon(outline(Block(0, length, 0, length, triangle=True), window, stepped=True))
    centres = [(key + 0.5, query + 0.5) for query, key in np.ndindex(mask.shape)]
    assert np.array_equal(shape.contains_points(centres), mask.ravel())
    assert all(f"It sees {mask[token].sum()} of" in explain_row(layout, token) for token in range(length))


def test_a_models_sliding_window_is_shown_and_checked(jz, tmp_path):
    request = ["mask", "-m", checkpoints.llama(tmp_path / "model", kind="mistral", sliding_window=4), "--prompt", "hi"]
    shown = bits(jz(*request, "--format", "bits"))
    length = len(shown)
    assert length > 5 and np.array_equal(shown, windowed(length, 4))
    report = jz(*request, "--json", "-o", "right.npy").json
    assert (report["window"], report["allowed_cells"]) == (4, shown.sum()) and "layer" not in report
    assert jz(*request).text.partition("\n\n")[0].count("#") == shown.sum()
    assert "tokens 0 to 1 (text): it is outside the sliding window" in jz(*request, "--row", 5).text
    assert jz(*request, "--against", "right.npy").code == 0
    assert jz("mask", "--segments", f"text:{length}", "--window", 4, "--against", "right.npy").code == 0
    for wrong, fault in ((np.tri(length), "sliding window ignored"), (windowed(length, 5), "off by one")):
        np.save("wrong.npy", wrong)
        outcome = jz(*request, "--against", "wrong.npy")
        assert outcome.code == 1 and fault in outcome.stderr


def test_layers_with_different_windows(jz, tmp_path):
    windows = {"sliding_window": 3, "use_sliding_window": True, "max_window_layers": 1}
    request = ["mask", "-m", checkpoints.llama(tmp_path / "model", kind="qwen2", **windows), "--prompt", "hi"]
    outcome = jz(*request, "--json")
    assert [outcome.json[key] for key in ("window", "layer", "layer_windows")] == [3, 1, [None, 3]]
    assert "layers differ" in outcome.stderr
    assert jz(*request, "--layer", 0, "--json").json["window"] is None
    jz(*request, "--layer", 2).refuses(2, "last layer, 1")


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_a_pickled_mask_is_read_weights_only(jz):
    torch.save({"mask": torch.ones(1, 1), "extra": Trap()}, "mine.pt")
    jz("mask", "--segments", "text:1", "--against", "mine.pt").refuses(2, "mine.pt", "more than tensors")
    assert not Path("ran").exists()


def test_the_output_never_replaces_an_input(jz, own_llama):
    np.save("mine.npy", np.ones((1, 1)))
    np.save("ids.npy", [0])
    Image.new("RGB", (32, 32)).save("a.png")
    Path("link.npy").symlink_to("mine.npy")
    weights = own_llama / "model.safetensors"
    before = {file: file.read_bytes() for file in [*Path().iterdir(), weights]}
    for arguments in [
        ["--segments", "text:1", "--against", "mine.npy", "-o", "mine.npy"],
        ["--segments", "text:1", "--against", "mine.npy", "-o", "link.npy"],
        ["--image-ids", "ids.npy", "-o", "ids.npy"],
        ["--image-ids", "ids.npy", "--key-valid", "mine.npy", "-o", "mine.npy"],
        ["--prompt", "a pond", "--image", "a.png", "-o", "a.png"],
        ["--prompt", "hi", "-m", own_llama, "-o", weights],
    ]:
        jz("mask", *arguments).refuses(2, "also an input")
    assert all(file.read_bytes() == content for file, content in before.items())


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ([], "--segments"),
        (["--segments", "text", "--prompt", "x"], "one of"),
        (["--segments", "text,image"], "'image'"),
        (["--segments", "text:2x2"], "not a segment"),
        (["--segments", "text:0"], "no tokens"),
        (["--segments", "img0:99999x99999"], "limit"),
        (["--segments", "text," * 2000], "limit"),
        (["--segments", "text", "--row", 4], "past"),
        (["--segments", "text", "--size", "32x32"], "--prompt"),
        (["--segments", "text", "--key-valid", "small.npy"], "--image-ids"),
        (["--segments", "text", "--json", "--format", "bits"], "--json"),
        (["--segments", "text", "-o", "m.gif"], ".png"),
        (["--segments", "text", "--against", "small.npy"], "4 x 4"),
        (["--segments", "text:2", "--against", "small.npy"], "neither"),
        (["--segments", "text", "--against", "absent.npy"], "absent.npy"),
        (["--image-ids", "pickled.npy"], "pickled.npy"),
        (["--image-ids", "junk.npy"], "junk.npy"),
        (["--image-ids", "junk.safetensors"], "junk.safetensors"),
        (["--image-ids", "junk.json"], "junk.json"),
        (["--image-ids", "junk.npz"], "junk.npz"),
        (["--image-ids", "junk.pt"], "junk.pt"),
        (["--image-ids", "pickled.npz"], "pickled.npz"),
        (["--image-ids", "two.npz"], "one called image_ids"),
        (["--image-ids", "binary.dat"], ".npz, .pt"),
        (["--segments", "text,img0", "--window", 2], "plain text"),
        (["--prompt", "x", "--window", 2], "--window"),
        (["--segments", "text", "--layer", 0], "--prompt"),
    ],
)
def test_refusals(jz, options, word):
    np.save("small.npy", np.full((2, 2), 0.5))
    np.save("pickled.npy", np.array([{}], dtype=object))
    np.savez("pickled.npz", np.array([{}], dtype=object))
    np.savez("two.npz", a=[1], b=[2])
    Path("binary.dat").write_bytes(b"\x80\x02\xff")
    for suffix in ("npy", "npz", "pt", "safetensors", "json"):
        Path(f"junk.{suffix}").write_text('["a", 1]')
    jz("mask", *options).refuses(2, word)
