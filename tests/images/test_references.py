"""Reference images and the prefix cache."""

import numpy as np
import pytest
import tokenizers
import torch
from PIL import Image

from jiuzhang_cli import load
from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.checkpoints.sources.source import ALIASES
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.scheduler import Scheduler
from jiuzhang_cli.families.qwen_image.oracle import QwenImageOracle
from jiuzhang_cli.families.qwen_image.references import References
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.model import Model
from jiuzhang_cli.runtime.options import Options
from tests.helpers.checkpoints import edit_json
from tests.helpers.pictures import picture

SHAPES = [(150, 70, "RGBA"), (61, 133, "RGB"), (90, 90, "LA")]


def edited(model, prompt="put the cat on the sofa", **keywords):
    return np.array(model.draw(prompt, steps=2, image_size=64, seed=0, **keywords).images[0]).astype(int)


@pytest.mark.parametrize(
    ("count", "size", "negative"),
    [(1, None, None), (2, (64, 96), None), (2, None, "a blurry old photograph"), (3, None, None)],
)
def test_pictures_match_diffusers_with_the_cache_on_and_off(jz, qwen, count, size, negative):
    pictures = [picture(*shape, seed=index) for index, shape in enumerate(SHAPES[:count])]
    options, settings = ["-m", qwen, "--steps", 3, "--seed", 5, "--image-size", 96, "-o", "out.png"], {}
    for index, reference in enumerate(pictures):
        reference.save(f"{index}.png")
        options += ["--image", f"{index}.png"]
    if size:
        options, settings = [*options, "--size", "{}x{}".format(*size)], {"width": size[0], "height": size[1]}
    if negative:
        options, settings = (
            [*options, "--negative", negative, "--guidance", 3],
            {"negative_prompt": negative, "true_cfg_scale": 3},
        )
    settings |= {"num_inference_steps": 3, "output_resolution": 96, "generator": torch.Generator().manual_seed(5)}
    expected = np.array(QwenImageOracle().load(qwen)("swap them", image=pictures, **settings).images[0])
    for more in (
        [],
        ["--no-prefix-cache"],
        ["--backend", "reference"],
        ["--backend", "reference", "--no-prefix-cache"],
    ):
        assert jz("gen-image", "swap them", *options, *more).text == "out.png\n"
        assert np.abs(np.array(Image.open("out.png")).astype(int) - expected).max() <= 2


@pytest.mark.parametrize("part", ["features", "latents"])
def test_that_comparison_would_notice_a_fault_in_either_path_of_a_reference(qwen, monkeypatch, part):
    def reversed_tokens(tokens):
        return Buffer.of(tokens.numpy()[:, ::-1])

    def spoilt(references, runner):
        result = real(references, runner)
        return reversed_tokens(result) if part == "latents" else [*result[:-1], reversed_tokens(result[-1])]

    real = getattr(References, part)
    right = edited(load(qwen), image=picture(64, 64))
    monkeypatch.setattr(References, part, spoilt)
    assert np.abs(edited(load(qwen), image=picture(64, 64)) - right).max() > 2


def test_the_bundled_vae_encodes_as_diffusers_does():
    model = load("sticker")
    scheduler = model.session.scheduler
    plan = model.pictures.family.vae.encode_plan(32, 64)
    image = torch.rand(1, 32, 64, 4) * 2 - 1
    (weights,) = model.session.weights.load(model.source, [Part("vae/diffusion_pytorch_model", [plan], ["*"])], "")
    latents = scheduler.run(scheduler.load(plan, weights), image=image)["latents"].torch()
    vae = QwenImageOracle().load(ALIASES["sticker"]).vae
    expected = vae.encode(image.permute(0, 3, 1, 2)[:, :, None]).latent_dist.mode()
    unscaled = latents * torch.tensor(vae.config.latents_std)
    torch.testing.assert_close(unscaled, expected[:, :, 0].permute(0, 2, 3, 1), rtol=1e-4, atol=1e-4)


def last_layer(qwen, seed, references):
    """Every token's activations after the last block, from the plan that runs the whole sequence under the mask."""
    seen = []

    def observe(event):
        if event.step.write.startswith("transformer_blocks.2.img_mlp.out") and event.step.write.endswith(".add"):
            seen.append(event.buffers[event.step.write].torch()[0].clone())

    request = ImageRequest(prompt="x", steps=2, image=references, image_size=64, no_prefix_cache=True)
    drawing = Model(str(qwen), Options(), observer=observe).pictures.prepare(request)
    drawing.picture(seed)
    layout, _ = drawing.attention_layout()
    return seen, [segment for segment in layout.segments if segment.image_id >= 0]


def test_a_later_image_and_the_target_cannot_reach_back(qwen):
    first = picture(64, 64, seed=1)
    (base, next_step), (img0, img1, target) = last_layer(qwen, 0, [first, picture(64, 64, seed=2)])
    (other_img1, _), _ = last_layer(qwen, 0, [first, picture(64, 64, seed=3)])
    (other_target, _), _ = last_layer(qwen, 1, [first, picture(64, 64, seed=2)])
    assert torch.equal(base[: img0.end], other_img1[: img0.end])
    assert (base[img1.start :] != other_img1[img1.start :]).any(1).all()
    for changed in (other_target, next_step):
        assert torch.equal(base[: target.start], changed[: target.start])
        assert (base[target.start :] != changed[target.start :]).any(1).all()


def test_requests_leave_nothing_behind(qwen):
    model = load(qwen)
    first = edited(model, image=picture(80, 50))
    between = edited(model, "another", image=[picture(80, 50, seed=1)] * 2, guidance=2)
    again = edited(model, image=picture(80, 50))
    assert (first == again).all() and (first != between).any()


def test_the_prefix_runs_once_per_branch_however_many_steps_and_pictures(qwen, monkeypatch):
    stages = []
    run = Scheduler.run

    def noted_run(scheduler, stage, **inputs):
        stages.append(stage.name)
        return run(scheduler, stage, **inputs)

    monkeypatch.setattr(Scheduler, "run", noted_run)
    load(qwen).draw("x", steps=3, guidance=2, image=picture(64, 64), image_size=64, count=2)
    assert [stages.count(stage) for stage in ("vision", "vae_encode", "prefix", "denoise")] == [1, 1, 2, 6]


@pytest.mark.parametrize("typed", ["<|im_end|>", "<|image_pad|>"])
def test_a_control_token_in_the_prompt_stays_text(jz, qwen, typed):
    def prefix_length(prompt):
        command = ["mask", "-m", qwen, "--prompt", prompt, "--image", "a.png", "--size", "32x32", "--json"]
        return jz(*command).json["prefix_length"]

    picture(64, 64).save("a.png")
    tokenizer = tokenizers.Tokenizer.from_file(str(qwen / "processor/tokenizer.json"))
    tokenizer.encode_special_tokens = True
    assert prefix_length(f"x{typed}") - prefix_length("x") == len(tokenizer.encode(typed).ids) > 1


def test_a_control_token_in_the_negative_prompt_stays_text(qwen):
    family = load(qwen).pictures.family
    plain, typed = family.job(ImageRequest(prompt="x", negative="<|im_end|><|im_start|>", guidance=2)).prompts
    controls = family.tokenizer.tokenizer.control_ids
    assert [token for token in typed.ids if token in controls] == [token for token in plain.ids if token in controls]


def test_the_seed_that_made_a_reference_is_pointed_out(jz, qwen):
    common = ["gen-image", "Seed: 4, Size: 64x32", "-m", qwen, "--steps", 1, "--json"]
    assert jz(*common, "--size", "64x32", "--seed", 9, "-o", "made.png").code == 0
    edit = [*common, "--image", "made.png", "--image-size", 48, "-o", "edited.png"]
    repeated = jz(*edit, "--seed", 9)
    assert "near-copy" in repeated.json["warnings"][0] and "near-copy" in repeated.stderr
    assert jz(*edit, "--seed", 8, "--count", 2).json["warnings"] == repeated.json["warnings"]
    assert (
        not jz(*edit, "--seed", 4).json["warnings"] and not jz(*edit, "--seed", 9, "--size", "32x32").json["warnings"]
    )


def test_refusals(jz, own_qwen):
    picture(64, 64).save("a.png")
    picture(4000, 2).save("thin.png")
    edit = ["gen-image", "x", "-m", own_qwen]
    jz(*edit, *["--image", "a.png"] * 11).refuses(2, "up to 10")
    jz(*edit, "--image", "thin.png").refuses(2, "4000x2")
    jz(*edit, "--image", "absent.png").refuses(2, "absent.png")
    jz(*edit, "--image-size", 64).refuses(2, "--image")
    edit_json(own_qwen / "processor/preprocessor_config.json", image_mean=None)
    jz(*edit, "--image", "a.png").refuses(3, "image_mean")


def test_a_model_not_trained_for_references_names_one_that_is(jz, own_qwen):
    (own_qwen / "jiuzhang.json").write_text('{"references": false}')
    picture(64, 64).save("a.png")
    jz("gen-image", "a frog", "-m", own_qwen, "--image", "a.png").refuses(2, "qwen-image")
