"""HunyuanImage: its parts against transformers, its sequence by its properties, and the commands."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from transformers.models.siglip2.image_processing_pil_siglip2 import get_image_size_for_max_num_patches

from jiuzhang_cli import load
from jiuzhang_cli.attention.layout import Layout
from jiuzhang_cli.attention.rule import filled
from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.checkpoints.weight_files import TEXT
from jiuzhang_cli.families.hunyuan_image.reasoning import SECTIONS, Reasoning
from jiuzhang_cli.families.hunyuan_image.references import covering, patch_grid, patches
from jiuzhang_cli.families.hunyuan_image.template import ReferenceShape, string_constant
from jiuzhang_cli.families.hunyuan_image.vision import VisionTower
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.machines.convolutions import conv3d
from jiuzhang_cli.model import Model
from jiuzhang_cli.multimodal.noise import rounded_to_bfloat16
from jiuzhang_cli.multimodal.runner import Runner
from jiuzhang_cli.runtime.loading import unchanged
from jiuzhang_cli.runtime.options import Options
from jiuzhang_cli.text.beginning import begin_answer
from jiuzhang_cli.text.engine import TextEngine
from jiuzhang_cli.text.request import TextRequest
from jiuzhang_cli.text.sizing import lone_sizes, shared_sizes
from tests.helpers import checkpoints, hunyuan_checkpoints
from tests.helpers.engines import finished, lone_ticket

both_backends = pytest.mark.parametrize("backend", ["reference", "tuned"])
SMALLEST = "128x384"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return hunyuan_checkpoints.hunyuan_image(tmp_path_factory.mktemp("hunyuan"))


@pytest.fixture(scope="module")
def template(checkpoint):
    return load(checkpoint.folder).pictures.family.template


@pytest.fixture
def own(checkpoint, tmp_path):
    return shutil.copytree(checkpoint.folder, tmp_path / "own")


def speckled(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


@torch.no_grad()
def last_hidden(decoder, embeddings, positions, mask):
    """Run transformers' layers, with RoPE on two axes and any mask."""
    pairs = torch.arange(decoder.config.head_dim // 2)
    angles = torch.as_tensor(positions)[:, pairs % 2] * 1e4 ** (-pairs / len(pairs))
    angles = torch.cat([angles, angles], dim=-1)[None]
    closed = torch.where(torch.as_tensor(mask), 0, -torch.inf)[None, None]
    x = torch.as_tensor(embeddings)
    for layer in decoder.model.layers:
        x = layer(x, attention_mask=closed, position_embeddings=(angles.cos(), angles.sin()))
    return x


def watched(folder, backend, *names):
    """Give a model, and a list for each named pond of the values that it has held."""
    seen = {name: [] for name in names}

    def observe(event):
        if event.step.write in seen:
            seen[event.step.write].append(event.buffers[event.step.write].numpy().copy())

    return Model(str(folder), Options(backend=backend), observer=observe), seen


@both_backends
def test_text_is_transformers(jz, checkpoint, backend):
    arguments = ["Why do ponds freeze?", "-n", 5, "--temperature", 0, "--ignore-eos", "--logprobs", 1, "--json"]
    result = jz("gen-text", *arguments, "-m", checkpoint.folder, "--backend", backend).json
    with torch.no_grad():
        logits = checkpoint.decoder(torch.tensor([result["prompt_ids"] + result["token_ids"][:-1]])).logits[0, -5:]
    best = logits.log_softmax(-1).max(-1)
    assert result["token_ids"] == best.indices.tolist()
    assert result["token_logprobs"] == pytest.approx(best.values.tolist(), abs=1e-4)


@both_backends
def test_both_branches_of_an_edit_are_transformers_on_the_whole_sequence(checkpoint, backend):
    model, seen = watched(checkpoint.folder, backend, "model.with_pictures", "model.sequence", "model.target")
    drawing = model.pictures.prepare(ImageRequest(prompt="snow", image=speckled(30, 90), reason="none", seed=1))

    def stop():
        raise InterruptedError

    with pytest.raises(InterruptedError):
        drawing.picture(1, stop)
    mask = drawing.layout.rows(0, drawing.layout.length)
    positions = drawing._job.sequence.positions()
    assert len(seen["model.with_pictures"]) == 2
    for prefix, ours in zip(seen["model.with_pictures"], seen["model.target"][0], strict=True):
        embeddings = np.concatenate([prefix, seen["model.sequence"][0]], axis=1)
        theirs = last_hidden(checkpoint.decoder, embeddings, positions, mask)[0, -len(ours) :]
        np.testing.assert_allclose(ours, theirs, atol=2e-4)


def test_a_mask_keeps_the_pictures_latents_at_each_steps_noise(jz, checkpoint):
    model, seen = watched(checkpoint.folder, "reference", "latents")
    init = speckled(64, 192)
    is_low = np.tile(np.arange(192)[:, None] >= 96, (1, 64))
    keywords = {"init": init, "mask": Image.fromarray(is_low), "steps": 4, "strength": 0.5, "reason": "none"}
    steps = []
    picture = np.array(model.draw("snow", seed=1, on_step=steps.append, **keywords).images[0])
    assert (picture[~is_low] == np.array(init)[~is_low]).all() and (picture[is_low] != np.array(init)[is_low]).any()

    (original,) = seen["latents"][0]
    height, width, channels = original.shape
    generator = torch.manual_seed(1)
    _, noise = (torch.randn(channels, height, width, generator=generator).permute(1, 2, 0) for _ in range(2))
    assert [step.timestep for step in steps] == pytest.approx([750, 500])  # a half and a quarter, shifted by 3
    for step, sigma in zip(steps, (0.5, 0), strict=True):
        expected = (1 - sigma) * original + sigma * noise.bfloat16().float().numpy()
        is_kept = np.isclose(step.latents, expected, atol=1e-5).all(axis=(1, 2))
        assert is_kept.tolist() == [True] * (height // 2) + [False] * (height // 2)
    init.save("init.png")
    jz("gen-image", "a", "-m", checkpoint.folder, "--init", "init.png", "--size", "auto").refuses(2, "--size auto")


def test_a_question_about_a_picture_is_transformers_on_the_whole_sequence(checkpoint):
    model, seen = watched(checkpoint.folder, "tuned", "model.with_pictures")
    request = TextRequest(prompt="What?", image=speckled(30, 90), max_tokens=1, temperature=0, logprobs=1, seed=2)
    result = model.generate(request)
    prompt = model.text.prompt(request, 2)
    embeddings = checkpoint.decoder.model.embed_tokens(torch.tensor([prompt.ids])).detach()
    positions = np.arange(len(prompt.ids))[:, None].repeat(2, axis=1)
    mask = np.tri(len(prompt.ids), dtype=bool)
    for splice, values in zip(prompt.pictures.splices, seen["model.with_pictures"], strict=True):
        span = slice(splice.start, splice.end)
        embeddings[:, span] = torch.as_tensor(values)
        positions[span] = splice.positions
        mask[span, span] = True
    hidden = last_hidden(checkpoint.decoder, embeddings, positions, mask)[0, -1]
    best = checkpoint.decoder.lm_head(checkpoint.decoder.model.norm(hidden)).log_softmax(-1).max(-1)
    assert result.logprobs == [[(best.indices.item(), pytest.approx(best.values.item(), abs=1e-4))]]


@both_backends
@pytest.mark.parametrize("size", [(75, 230), (300, 200)])
def test_the_tower_is_siglip2(checkpoint, backend, size):
    model, seen = watched(checkpoint.folder, backend, "vision_model.post_layernorm")
    tower = VisionTower.read(model.source.config("config.json"))
    grid = patch_grid(size, tower.tokens)
    pixels = patches(speckled(*size), grid, tower.tokens)
    plan = tower.plan(*grid)
    runner = Runner(model.source, model.session)
    runner.arrange([Part(TEXT, [plan], ["*"])], unchanged, "", may_keep=False)
    runner.run(plan, patches=pixels)
    is_real = (torch.arange(tower.tokens) < grid[0] * grid[1])[None].int()
    with torch.no_grad():
        theirs = checkpoint.tower(torch.as_tensor(pixels), is_real, torch.tensor([grid])).last_hidden_state
    np.testing.assert_allclose(seen["vision_model.post_layernorm"][0], theirs, atol=1e-4)


@given(st.integers(1, 5000), st.integers(1, 5000), st.sampled_from([24, 256, 1024]))
def test_the_patch_grid_is_siglip2s(width, height, most):
    down, across = patch_grid((width, height), most)
    assert (16 * down, 16 * across) == get_image_size_for_max_num_patches(height, width, 16, most)


@given(st.integers(8, 200), st.integers(8, 200), st.sampled_from([(16, 48), (32, 32), (64, 16)]))
def test_a_reference_covers_its_bucket(width, height, bucket):
    covered = covering(Image.new("RGB", (width, height), "white"), bucket)
    assert covered.size == bucket and np.array(covered).min() == 255


@pytest.mark.parametrize("frames", [1, 2, 4])
def test_a_convolution_over_frames_is_torchs(frames):
    torch.manual_seed(frames)
    video, weight, bias = torch.randn(2, frames, 5, 6, 3), torch.randn(4, 3, 3, 3, 3), torch.randn(4)
    theirs = torch.nn.functional.conv3d(video.movedim(-1, 1), weight, bias, padding=1).movedim(1, -1)
    torch.testing.assert_close(conv3d(video.flatten(1, 2), weight, bias, frames=frames), theirs.flatten(1, 2))


def test_noise_is_rounded_as_torch_rounds_it():
    values = np.append(np.random.default_rng(0).normal(size=999), [2500, 2504, 2520]).astype(np.float32)
    assert rounded_to_bfloat16(values).tolist() == torch.as_tensor(values).bfloat16().tolist()


BUCKET = st.integers(0, 32)
REFERENCE = st.tuples(BUCKET, st.integers(1, 4), st.integers(1, 4), st.integers(0, 3))


@given(st.lists(REFERENCE, max_size=2), st.text(max_size=9), st.text(max_size=9), BUCKET)
def test_the_sequence(template, references, system, prompt, bucket):
    token = template.vocabulary.token
    shapes = [ReferenceShape(template.buckets[index], (down, across), pad) for index, down, across, pad in references]
    sequence = template.opening(system, shapes, prompt + "<boi>")
    template.add_reasoning(sequence, {"think": [9, 9]})
    template.add_target(sequence, template.buckets[bucket])
    ids = np.array(sequence.ids)
    assert (ids == token("boi")).sum() == len(sequence.blocks) == len(references) + 1

    # Causal, but for the blocks. They hold only pictures, and the timestep lies just outside.
    mask = np.tri(len(ids), dtype=bool)
    for block in sequence.blocks:
        mask[block.start : block.end, block.start : block.end] = True
        assert set(ids[block.start : block.end]) <= {token("img"), token("joint_img_sep")}
        assert ids[block.start - 1] == token("timestep")
    assert np.array_equal(Layout.of(filled(sequence.blocks, len(ids)), None).rows(0, len(ids)), mask)

    # Text is at its index. The target is a grid, whose centre is that of its indexes or half a step before.
    positions = sequence.positions()
    is_text = ids != token("img")
    assert (positions[is_text] == np.flatnonzero(is_text)[:, None]).all()
    target = sequence.blocks[-1]
    width, height = (side // 16 for side in template.buckets[bucket])
    grid = positions[target.start :].reshape(height, width, 2)
    assert (np.diff(grid, axis=0) == [1, 0]).all() and (np.diff(grid, axis=1) == [0, 1]).all()
    assert set((target.start + target.end - 1) / 2 - grid.mean(axis=(0, 1))) <= {0, 0.5}

    # Guidance blanks the prompt and the reasoning, and nothing else.
    blanked = np.array(sequence.blanked(token("cfg")))
    assert ids[blanked != ids].tolist() == [*template.vocabulary.plain(prompt + "<boi>"), 9, 9]


@given(st.sampled_from(list(SECTIONS)), st.integers(0, 8), st.integers(0, 999))
def test_reasoning_always_reaches_a_size_within_its_limit(template, reason, limit, seed):
    token = template.vocabulary.token
    random = np.random.default_rng(seed)
    script = Reasoning(template, SECTIONS[reason], limit, chooses_size=True)
    written = []
    while not script.is_complete:
        logits = random.normal(size=384)
        dictated = script.dictated(logits)
        written.append(
            int(random.choice([7, 8, 0, token("/think"), token("/recaption")])) if dictated is None else dictated
        )
        script.take(written[-1])
    assert len(written) <= script.most_tokens and sum(map(len, script.sections.values())) <= limit
    sections = [each for tag, ids in script.sections.items() for each in (token(tag), *ids, token(f"/{tag}"))]
    assert script.opening + written == [*sections, *template.before_ratio(), template.ratio_token(script.size)]
    assert logits[written[-1]] == max(logits[template.ratio_token(size)] for size in template.buckets)


def test_decoded_reasoning_loses_the_spaces_that_transformers_drops(template):
    ids = template.vocabulary.trusted("It is n't red , is it ?<|endoftext|>")
    assert template.vocabulary.decoded(ids) == "It isn't red, is it?<|endoftext|>"


def test_each_picture_of_a_count_reasons_as_it_would_alone(jz, checkpoint):
    arguments = ["gen-image", "a pond", "-m", checkpoint.folder, "--size", SMALLEST, "--steps", 1, "--json"]
    both = jz(*arguments, "--seed", 3, "--count", 2, "-o", "both.png").json
    Path("rows.txt").write_text("a pond\n")
    alone = jz(arguments[0], *arguments[2:], "--seed", 4, "--batch", "rows.txt", "-o", "alone").json
    first, second = (image["reasoning"] for image in both["images"])
    assert both["reasoning"] == first != second == alone["reasoning"] and first.startswith("<think>")
    assert "With seed 4, the reasoning was cut at 6 tokens." in alone["warnings"]
    picture = Image.open("both-1.png")
    assert picture.tobytes() == Image.open("alone/00000.png").tobytes()
    assert second in picture.info["parameters"] or json.dumps(second, ensure_ascii=False) in picture.info["parameters"]


def test_a_shared_prefix_with_pictures_is_exact(checkpoint):
    model = load(checkpoint.folder)
    picture = speckled(30, 90)
    asked = {"system": "Be brief.", "max_tokens": 3, "temperature": 0, "logprobs": 3, "image": picture, "seed": 1}
    model.generate("What is it?", **asked)
    _, block = model.text.prompt(TextRequest(prompt="a", **asked), 1).pictures.splices
    for changes, holds_picture in [({}, True), ({"seed": 2}, False), ({"image": speckled(30, 90, seed=1)}, False)]:
        later = model.generate("What colour is it?", **asked | changes)
        assert later.shared_tokens > block.end if holds_picture else 0 < later.shared_tokens <= block.start
        assert later.logprobs == load(checkpoint.folder).generate("What colour is it?", **asked | changes).logprobs


def test_a_prompt_never_resumes_inside_a_picture(checkpoint):
    model = load(checkpoint.folder).text
    engine = TextEngine(model, "model", shared_sizes(model, 2))
    request = TextRequest(prompt="a", image=speckled(9, 9), max_tokens=2, logprobs=2, seed=1)
    expected = lone_ticket(model, request)
    _, block = expected.answer.splices
    finished(engine, request)
    (shelf,) = engine.decoding.pool.shelves.values()
    shelf._unlabel(max(shelf.labels, key=lambda page: shelf.levels.ends[page] * (shelf.levels.ends[page] < block.end)))
    (again,) = finished(engine, request)
    assert again.shared_tokens <= len(again.prompt_ids) - len(block.positions)
    assert again.logprobs == expected.result().logprobs


def test_text_goes_on_from_the_position_that_a_picture_ends_at(checkpoint):
    """Here that is its index, but a model may count a picture as fewer positions than it has tokens."""
    fed = []

    def observe(event):
        if event.index == 0 and "ids" in event.buffers:
            fed.append(event.buffers["positions"].numpy()[0, :, 0].tolist())

    model = Model(str(checkpoint.folder), Options(), observer=observe).text
    answer = begin_answer(model, TextRequest(prompt="a", image=speckled(9, 9), max_tokens=2, ignore_eos=True))
    timestep, block = answer.pictures.splices
    answer.pictures = answer.pictures._replace(splices=[timestep, block._replace(next_position=50)])
    engine = TextEngine(model, "model", lone_sizes(answer))
    engine.enqueue(answer)
    finished(engine)
    assert fed[-2] + fed[-1] == list(range(50, 51 + len(answer.prompt_ids) - block.end))


def test_an_edit_in_little_memory_is_the_same_and_at_q8_is_near(jz, checkpoint, small_scale):
    speckled(30, 90).save("in.png")
    arguments = ["gen-image", "snow", "-m", checkpoint.folder, "--image", "in.png", "--steps", 1, "--seed", 1]
    arguments += ["--guidance", 1, "--reason", "none"]
    refusal = jz(*arguments, "--max-memory", "1MB").stderr
    least = float(refusal.partition("at least ")[2].split()[0]) + 1
    assert jz(*arguments, "-o", "whole.png").code == jz(*arguments, "--quant", "q8", "-o", "q8.png").code == 0
    assert "To stay within" in jz(*arguments, "--max-memory", f"{least}MB", "-o", "tight.png").stderr
    whole, tight, q8 = (np.array(Image.open(f"{name}.png"), int) for name in ("whole", "tight", "q8"))
    assert whole.shape == (384, 128, 3) and np.abs(whole - tight).max() <= 1
    assert 0 < np.abs(whole - q8).mean() < 3


def test_the_system_prompt_is_read_and_never_run(jz, own):
    checkpoints.edit_json(own / "generation_config.json", use_system_prompt="en_unified")
    command = ["gen-text", "a", "-m", own, "-n", 1, "--json"]
    jz(*command).refuses(3, "system_prompt.py", "--system")
    given_ids = jz(*command, "--system", "Use <think> well.").json["prompt_ids"]
    code = 'open("was run", "w")\nunified_system_prompt_en = """\nUse <think> well.\n"""\n'
    (own / "system_prompt.py").write_text(code, encoding="utf-8-sig", newline="\r\n")
    assert jz(*command).json["prompt_ids"] == given_ids and not Path("was run").exists()
    assert load(own).text.tokenizer.token_id("<think>") in given_ids
    assert len(jz(*command, "--system", "").json["prompt_ids"]) < len(given_ids)


@pytest.mark.parametrize("code", ["a = f()", "a = 'x'\na += 'y'", "a = 1", "b = 'x'", "a = (", "a = '\0'", "(" * 9999])
def test_only_a_plain_string_is_a_system_prompt(code):
    assert string_constant(code, "a") is None


def test_the_mask_has_the_timestep_outside_each_block(jz, checkpoint):
    speckled(30, 90).save("in.png")
    report = jz("mask", "-m", checkpoint.folder, "--prompt", "a", "--image", "in.png", "--json").json
    segments = report["segments"]
    assert [segment["name"] for segment in segments] == ["text", "timestep", "img0", "text", "timestep", "target"]
    assert [(segment["end"] - segment["start"], segment["image_id"]) for segment in segments[-2:]] == [
        (1, -1),
        (192, 1),
    ]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["gen-image", "a", "--size", "1000x320"], ["--size 400x128"]),
        (["gen-image", "a", "--negative", "b"], ["--negative"]),
        (["gen-image", "a", "--reason", "none", "--temperature", 1], ["--temperature"]),
        (["gen-image", "a", "--image", "thin.png"], ["Crop"]),
        (["gen-image", "a", *["--image", "in.png"] * 5], ["context"]),
        (["gen-text", "a", "--raw", "--image", "in.png"], ["--raw", "--image"]),
        (["gen-text", "a", "--messages", "chat.json"], ["one question"]),
        (["gen-text", "--messages", "body.json"], ["body.json", "image"]),
    ],
)
def test_refusals(jz, checkpoint, arguments, words):
    speckled(30, 90).save("in.png")
    speckled(1, 90).save("thin.png")
    turn = {"role": "user", "content": "a"}
    Path("chat.json").write_text(json.dumps([turn, turn | {"role": "assistant"}]))
    Path("body.json").write_text(json.dumps({"messages": [turn], "image": "in.png"}))
    jz(*arguments, "-m", checkpoint.folder).refuses(2, *words)


def test_other_models_refuse_its_options(jz, llama):
    jz("gen-image", "a", "--size", "auto").refuses(2, "--size auto", "hunyuan-image")
    jz("gen-image", "a", "--reason", "think").refuses(2, "--reason")
    jz("gen-text", "a", "-m", llama, "--image", "in.png").refuses(2, "--image")


def test_the_full_size_config_alone_is_sized_for_24_gib_and_is_not_run(jz, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(hunyuan_checkpoints.FULL_SIZE))
    command = ["gen-image", "a pond", "-m", tmp_path, "--size", "1024x1024", "--max-memory", "24GiB"]
    summary = jz("trace", "--dry-run", "--json", *command).json
    assert summary["residency"] == "streamed" and summary["peak_bytes"] < 24 << 30 < 160e9 < summary["weight_bytes"]
    assert {stage["name"]: stage["iterations"] for stage in summary["stages"]}["denoise"] == 8
    jz(*command).refuses(3, "tokenizer.json")
