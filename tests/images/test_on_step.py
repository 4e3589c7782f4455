"""`draw(on_step=...)`."""

import diffusers
import numpy as np
import pytest
import torch

import jiuzhang_cli as jz
from jiuzhang_cli.families.qwen_image.oracle import QwenImageOracle
from jiuzhang_cli.families.stable_diffusion.oracle import StableDiffusionOracle


def watched_in_diffusers(pipeline, estimate, **keywords):
    """Give the latents after each step, and the estimate that `estimate` makes of the scheduler's arguments."""
    steps = []
    scheduler = pipeline.scheduler
    take_step = scheduler.step

    def spy(prediction, timestep, latents, **others):
        result = take_step(prediction, timestep, latents, **others)
        steps.append((result[0], estimate(prediction, timestep, latents, result)))
        return result

    scheduler.step = spy
    pipeline("a fox", width=64, height=32, num_inference_steps=3, generator=torch.manual_seed(1), **keywords)
    return steps


def watched(model, **keywords):
    steps = []
    result = jz.load(model).draw("a fox", size="64x32", steps=3, seed=1, on_step=steps.append, **keywords)
    assert [(step.seed, step.index, step.steps) for step in steps] == [(1, 0, 3), (1, 1, 3), (1, 2, 3)]
    return steps, result


def test_a_flows_estimates_are_those_of_diffusers(qwen):
    def estimate(velocity, timestep, latents, result):
        return latents - timestep / 1000 * velocity

    expected = watched_in_diffusers(QwenImageOracle().load(qwen), estimate)
    steps, result = watched(qwen)
    for step, (latents, clean) in zip(steps, expected, strict=True):
        assert np.allclose(step.latents.ravel(), latents.ravel(), atol=1e-3)
        assert np.allclose(step.estimate.ravel(), clean.ravel(), atol=1e-3)
    assert steps[-1].picture().tobytes() == result.images[0].tobytes() != steps[0].picture().tobytes()


def test_a_unets_estimates_are_those_of_diffusers(sd):
    pipeline = StableDiffusionOracle().load(sd)
    pipeline.scheduler = diffusers.EulerDiscreteScheduler.from_config(pipeline.scheduler.config)
    expected = watched_in_diffusers(pipeline, lambda prediction, timestep, latents, result: result[1])
    for step, (_, clean) in zip(watched(sd, sampler="euler")[0], expected, strict=True):
        assert np.abs(step.estimate - clean[0].permute(1, 2, 0).numpy()).max() < 1e-3 * clean.abs().max()


@pytest.mark.parametrize("family", ["qwen", "klein", "sd"])
@pytest.mark.parametrize("keeps_stages", [True, False])
def test_decoding_a_step_at_any_time_changes_nothing(request, monkeypatch, family, keeps_stages):
    monkeypatch.setattr("jiuzhang_cli.multimodal.runner.Runner._has_room_for_every_stage", lambda *_: keeps_stages)
    model = jz.load(request.getfixturevalue(family))
    settings = {"size": "32x32", "steps": 2, "seed": 1}
    seen = []
    result = model.draw("a fox", on_step=lambda step: seen.append((step, step.picture())), **settings)
    assert model.draw("a fox", **settings).images == result.images
    model.draw("a hen", size="64x32", steps=1)
    assert len(seen) == 2 and all(step.picture() == picture for step, picture in seen)


def test_a_watcher_that_fails_or_draws_leaves_the_model_whole(qwen):
    model = jz.load(qwen)
    settings = {"size": "32x32", "steps": 2, "seed": 1}
    expected = model.draw("a fox", **settings).images
    for prompt in ("a fox", "a hen"):
        with pytest.raises(jz.UsageError, match="other work"):
            model.draw("a fox", on_step=lambda step, prompt=prompt: model.draw(prompt, **settings), **settings)
    with pytest.raises(ZeroDivisionError):
        model.draw("a fox", on_step=lambda step: 1 / 0, **settings)
    with pytest.raises(jz.UsageError, match="function"):
        model.draw("a fox", on_step=1)
    assert model.draw("a fox", **settings).images == expected
