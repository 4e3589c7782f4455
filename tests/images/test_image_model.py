"""What a loaded picture model keeps between calls, and what it must not."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakSet

import numpy as np
import pytest

from jiuzhang_cli import ImageRequest, ModelError, load
from jiuzhang_cli.declared import options_of
from jiuzhang_cli.engine.builder import Builder
from jiuzhang_cli.engine.scheduler import Scheduler
from jiuzhang_cli.families.registry import PIPELINES, resolve
from tests.helpers.pictures import picture
from tests.helpers.sd_checkpoints import write_lora

SMALL = {"size": "32x32", "steps": 2, "seed": 1}


def drawn(model, prompt="x", **keywords):
    return np.array(model.draw(prompt, **SMALL | keywords).images[0])


@pytest.fixture
def calls(monkeypatch):
    """Note each building, loading and binding of a plan."""
    noted = []

    def watch(owner, name):
        real = getattr(owner, name)

        def noting(*arguments, **keywords):
            noted.append(name)
            return real(*arguments, **keywords)

        monkeypatch.setattr(owner, name, noting)

    watch(Builder, "finish")
    watch(Scheduler, "load")
    watch(Scheduler, "_bind")
    return noted


@pytest.fixture
def live_stages(monkeypatch):
    stages = WeakSet()
    real = Scheduler.load

    def noting(*arguments):
        stage = real(*arguments)
        stages.add(stage)
        return stage

    monkeypatch.setattr(Scheduler, "load", noting)
    return stages


@pytest.mark.parametrize(
    ("kind", "keywords"),
    [
        ("sd", {"init": picture(32, 32), "steps": 3}),
        ("qwen", {"image": picture(32, 32), "image_size": 32, "guidance": 2}),
        ("qwen", {"no_prefix_cache": True, "guidance": 2, "negative": "z"}),
    ],
)
def test_a_second_picture_of_the_same_shape_builds_and_binds_nothing(request, calls, kind, keywords):
    folder = request.getfixturevalue(kind)
    model = load(folder)
    first = drawn(model, "x", **keywords)
    assert set(calls) == {"finish", "load", "_bind"}
    calls.clear()
    second = drawn(model, "q", **keywords)
    assert calls == []
    assert (second == drawn(load(folder), "q", **keywords)).all() and (second != first).any()


@pytest.mark.parametrize("keywords", [{}, {"guidance": 2, "negative": "z"}])
def test_prompts_of_many_lengths_share_plans_and_give_what_they_give_alone(qwen, calls, keywords):
    model = load(qwen)
    drawn(model, "x", **keywords)
    drawn(model, "x y z w", **keywords)
    calls.clear()
    prompts = ["q y zw", "q y z w!"]
    pictures = [drawn(model, prompt, **keywords) for prompt in prompts]
    assert set(calls) == {"_bind"}
    prompts.append("past the room " * 10)
    pictures.append(drawn(model, prompts[-1], **keywords))
    for prompt, pixels in zip(prompts, pictures, strict=True):
        assert (pixels == drawn(load(qwen), prompt, **keywords)).all()


def test_branches_that_share_a_plan_keep_their_own_results(qwen):
    model = load(qwen)
    cached = drawn(model, "x", negative="z", guidance=4).astype(int)
    assert np.abs(drawn(model, "x", negative="z", guidance=4, no_prefix_cache=True) - cached).max() <= 1


def test_stages_are_kept_only_where_they_are_wanted_and_fit(qwen, live_stages, small_scale):
    model = load(qwen)
    drawn(model)
    assert {stage.name for stage in live_stages} == {"text_encoder", "prefix", "denoise", "sampler", "vae_decode"}
    drawn(model, size="64x32")
    assert len(live_stages) == 5
    model.pictures.release()
    assert not live_stages
    model.pictures.prepare(ImageRequest(prompt="x", **SMALL), once=True).picture(1)
    assert not live_stages
    tight = load(qwen, max_memory="4MB")
    assert (drawn(tight) == drawn(load(qwen))).all()
    assert not [stage for stage in live_stages if stage.stream.weight_cache is tight.session.weights.cache]


def test_a_drawing_still_draws_after_another_request(qwen):
    pictures = load(qwen).pictures
    first = pictures.prepare(ImageRequest(prompt="x", **SMALL))
    before = first.picture(1)
    pictures.prepare(ImageRequest(prompt="q", **SMALL)).picture(1)
    assert first.picture(1) == before


def test_a_picture_that_the_caller_changes_is_read_again(qwen):
    model = load(qwen)
    reference = picture(32, 32)
    before = drawn(model, image=reference, image_size=32)
    reference.paste("red", (0, 0, 32, 16))
    after = drawn(model, image=reference, image_size=32)
    assert (after != before).any() and (after == drawn(load(qwen), image=reference, image_size=32)).all()


def test_a_lora_leaves_the_loaded_model_as_it_was(sd, tmp_path):
    write_lora(sd, tmp_path / "a.safetensors", "kohya")
    model = load(sd)
    before = drawn(model)
    assert (drawn(model, lora=tmp_path / "a.safetensors") != before).any()
    assert (drawn(model) == before).all()


def test_a_changed_lora_is_refused_once_and_then_read_again(sd, tmp_path):
    file = tmp_path / "a.safetensors"
    write_lora(sd, file, "kohya")
    model = load(sd)
    old = drawn(model, lora=file)
    write_lora(sd, tmp_path / "b.safetensors", "kohya", seed=1)
    (tmp_path / "b.safetensors").replace(file)
    with pytest.raises(ModelError, match="has changed"):
        drawn(model, lora=file)
    new = drawn(model, lora=file)
    assert (new != old).any() and (new == drawn(load(sd), lora=file)).all()


def test_two_models_in_two_threads_do_not_disturb_each_other(sd, qwen):
    def pictures_of(model):
        return np.array([drawn(model, prompt) for prompt in "xqz"])

    models = [load(sd, threads=1), load(qwen, threads=1)]
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(pictures_of, models))
    for model, expected in zip(models, together, strict=True):
        assert (pictures_of(model) == expected).all()


def test_every_field_of_a_request_is_taken_by_some_family():
    families = [resolve(kind.family) for kind in PIPELINES.values()]
    accepted = {name.partition("=")[0] for family in families for name in family.accepts}  # as in size=auto
    assert accepted | {"seed", "count", "no_metadata", "edit"} == set(options_of(ImageRequest))


def test_dry_runs_and_masks_import_neither_torch_nor_numba(sd, qwen, tmp_path):
    picture(40, 40).save(tmp_path / "a.png")
    write_lora(sd, tmp_path / "a.safetensors", "kohya")
    dry_run = ["trace", "--dry-run", "gen-image", "x", "--size", "32x32", "--steps", "2"]
    commands = [
        [*dry_run, "-m", str(sd), "--init", "a.png", "--sampler", "euler-a", "--lora", "a.safetensors"],
        [*dry_run, "-m", str(qwen), "--image", "a.png", "--image-size", "32", "--guidance", "2"],
        [*dry_run, "-m", str(qwen), "--no-prefix-cache"],
        ["mask", "-m", str(qwen), "--prompt", "x", "--image", "a.png", "--size", "32x32"],
    ]
    program = f"""
import sys
from jiuzhang_cli.cli.main import run
for command in {commands!r}:
    assert run(command) == 0, command
    assert not {{"torch", "numba"}} & set(sys.modules), command
"""
    finished = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
