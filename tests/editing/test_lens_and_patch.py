"""The lens and the patching sweep, against forward hooks in transformers."""

import random
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from rich.cells import cell_len

from jiuzhang_cli import load
from jiuzhang_cli.inspection.probes.view import lens_table, shown
from jiuzhang_cli.text import lens, patching
from tests.editing.conftest import DECODERS
from tests.helpers import hooks, qwen_gguf
from tests.helpers.checkpoints import edit_weights
from tests.helpers.text_parity import oracle

PROMPT = "1 + 2 = 3"
OTHER = "1 + 7 = 8"
MEASURE = ["--answer", "4", "--versus", "5"]


@pytest.mark.parametrize("family", DECODERS)
def test_the_lens_equals_hooks(decoders, family, monkeypatch):
    monkeypatch.setattr(lens, "CHUNK_TOKENS", 7)
    _, model, theirs = decoders(family)
    result = model.lens(PROMPT, raw=True, top=4, follow="4").as_json()
    assert hooks.lens_error(result, theirs) < 2e-4
    expected = hooks.lens(theirs, result["tokens"])
    followed = expected[..., result["follow"]["token_id"]]
    torch.testing.assert_close(torch.tensor(result["follow"]["logprobs"]), followed, atol=2e-4, rtol=0)
    assert (
        torch.tensor(result["follow"]["ranks"]) - (expected >= followed[..., None]).sum(-1)
    ).abs().float().mean() < 0.1
    assert result["layers"][-1][-1] == model.generate(PROMPT, raw=True, max_tokens=1, logprobs=4).logprobs[0]


@pytest.mark.parametrize("over", ["residual", "heads", "attention_out", "mlp_out"])
@pytest.mark.parametrize("family", DECODERS)
def test_a_sweep_equals_hooks(decoders, family, over):
    _, model, theirs = decoders(family)
    versus = "5" if over in ("heads", "mlp_out") else None
    result = model.patch(PROMPT, from_=OTHER, answer="4", versus=versus, over=over, raw=True).as_json()
    assert len({value for row in result["effects"] for value in row}) > 4
    assert hooks.patch_error(result, theirs) < 2e-4


@pytest.mark.parametrize("family", ["llama", "gemma", "qwen3.5"])
def test_trials_across_pages_and_passes(decoders, family, monkeypatch):
    monkeypatch.setattr(patching, "MOST_TRIALS", 5)
    _, model, theirs = decoders(family)
    digits = "".join(random.Random(0).choices("0123456789", k=70))
    result = model.patch(f"{digits[:58]}+{digits[58:]}", from_=f"{digits[:58]}-{digits[58:]}", answer="4", raw=True)
    assert len(result.tokens) == 71
    places = [(layer, column) for layer in (0, len(result.effects) - 2) for column in (57, 58, 63, 64, 65, 70)]
    assert hooks.patch_error(result.as_json(), theirs, places=places) < 2e-4


def test_another_model_shows_the_layer_that_differs(jz, decoders, tmp_path):
    folder, _, theirs = decoders("llama")
    changed = shutil.copytree(folder, tmp_path / "changed")
    edit_weights(changed / "model.safetensors", lambda all: all["model.layers.1.mlp.down_proj.weight"].mul_(2))
    command = ["patch", PROMPT, "-m", changed, "--from-model", folder, *MEASURE, "--over", "mlp_out"]
    result = jz(*command, "--json").json
    assert hooks.patch_error(result, oracle(changed), theirs) < 2e-4
    assert set(result["effects"][0]) == {result["base"]} and result["effects"][1][-1] == result["source"]
    assert f"layers.1.mlp_out[token={len(result['tokens']) - 1}]" in jz(*command).text
    jz("patch", PROMPT, "-m", folder, "--from-model", decoders("gemma")[0], *MEASURE).refuses(2, "other layers")


def test_a_quantised_model_is_patched_from_its_exact_self(jz, decoders):
    folder, exact, _ = decoders("qwen3.5")
    quantised = load(folder, quant="q4")
    result = quantised.patch(PROMPT, from_model=exact, answer="4", over="heads", raw=True)
    source = exact.trace(PROMPT, keep="layers.1.heads", raw=True, max_tokens=1).ponds["layers.1.heads"]
    edited = quantised.generate(PROMPT, raw=True, max_tokens=1, logprobs=320, edit={"layers.1.heads[head=2]": source})
    assert result.base != result.effects[1][2] == dict(edited.logprobs[0])[result.answer]
    command = ["patch", "1", "-m", folder, "--from-model", folder, "--answer", "4"]
    assert "noise" in jz(*command, "--quant", "q4").stderr and "noise" not in jz(*command).stderr


def test_a_gguf_files_heads_are_matched_with_their_originals(decoders, tmp_path):
    """Its DeltaNets have their heads in another order. The values are the same, so no patch may change anything."""
    folder, original, _ = decoders("qwen3.5")
    converted = load(qwen_gguf.convert(folder, tmp_path / "model.gguf"))
    for model, other in [(original, converted), (converted, original)]:
        result = model.patch(PROMPT, from_model=other, answer="4", over="heads", raw=True)
        assert max(abs(effect - result.base) for row in result.effects for effect in row) < 1e-4


def test_the_lens_reads_only_the_positions_that_are_shown(jz, llama):
    model = load(llama)
    whole = model.lens(PROMPT, follow="4")
    last = lens.Lens(model.text, PROMPT, lens.LensOptions(follow="4"), most_positions=2).run(model.name)
    assert last.layers == [row[-2:] for row in whole.layers]
    assert last.follow["ranks"] == [row[-2:] for row in whole.follow["ranks"]]
    assert jz("lens", PROMPT, "--follow", "4", "-m", llama).text.rstrip() == lens_table(whole).rstrip()


def test_tables_fit_80_columns_and_plots_are_written(jz, llama):
    prompt = "$x$ \x1b[31m 苹果\n<b>" + "0123456789" * 3
    for command in (
        ["lens", prompt, "--top", 9, "--follow", "$", "--plot", "lens.png", "--edit", "layers.0.heads = 0"],
        ["patch", prompt, "--from", prompt.replace("x", "z"), *MEASURE, "--plot", "patch.svg"],
    ):
        lines = jz(*command, "-m", llama).text.splitlines()
        assert 60 < max(map(cell_len, lines)) <= 80 and all(line.isprintable() for line in lines)
    assert Image.open("lens.png").width > 500 and "patching residual" in Path("patch.svg").read_text()
    assert [shown(piece) for piece in (" a\n", "", "苹果" * 4)] == ["·a\\n", "''", "苹果苹果苹…"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["patch", PROMPT, "--answer", "4"], "--from-model"),
        (["patch", PROMPT, "--from", OTHER], "--answer"),
        (["patch", PROMPT, "--from", PROMPT, *MEASURE], "nothing would change"),
        (["patch", PROMPT, "--from", OTHER + "0", *MEASURE], "line up"),
        (["patch", PROMPT, "--from", OTHER, "--answer", "45"], "2 tokens: '4', '5'"),
        (["patch", PROMPT, "--from", OTHER, "--answer", "4", "--versus", "4"], "same token"),
        (["patch", PROMPT, "--from", OTHER, *MEASURE, "--plot", "map.txt"], ".png"),
        (["lens", PROMPT, "--follow", ""], "one token"),
        (["lens", PROMPT, "--top", 321], "vocabulary"),
        (["lens", PROMPT, "--edit", "model.norm *= 2"], "after the last layer"),
        (["lens", "1" * 1300], "1,200"),
        (["lens", PROMPT, "--plot", "absent/lens.png"], "absent"),
    ],
)
def test_refusals_come_before_any_weight_is_read(jz, own_llama, arguments, words):
    (own_llama / "model.safetensors").write_bytes(b"damaged")
    jz(*arguments, "-m", own_llama).refuses(2, words)
