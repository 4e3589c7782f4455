"""Random scheduler configs against diffusers' schedulers, with a simple function in place of the UNet."""

import json
import random
from math import inf

import diffusers
import numpy as np
import pytest
import torch

from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.families.stable_diffusion.oracle import scheduler_for
from jiuzhang_cli.images.schedules.diffusion import Schedule
from jiuzhang_cli.images.schedules.diffusion_config import DIFFUSION_RULES, choose_sampler, read_schedule
from jiuzhang_cli.images.schedules.diffusion_samplers import SAMPLERS, DiffusionSampler
from jiuzhang_cli.images.schedules.scheduler_config import SchedulerConfig
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.samplers import linear_step_plan
from tests.helpers.config_changes import SCHEDULER, SD_CHANGES, SD_SCHEDULERS
from tests.helpers.sd_checkpoints import write_json

SHAPE = (1, 4, 2, 2)
CHANGES = SD_CHANGES[SCHEDULER] | {"prediction_type": ["v_prediction"], "lambda_min_clipped": [-inf, -1.0]}


def predict(latents, timestep):
    return torch.sin(latents + float(timestep) / 300)


def ours(folder, steps):
    scheduler = SchedulerConfig(Source("test", folder), None, DIFFUSION_RULES)
    name = choose_sampler(scheduler, None)
    prediction_type = scheduler.config.get("prediction_type", str, "epsilon")
    plan = linear_step_plan("unet", SHAPE[1:], 1)
    sampler = DiffusionSampler(plan, name, read_schedule(scheduler, name, steps, 0), prediction_type)
    generator = torch.Generator().manual_seed(0)
    latents = torch.randn(SHAPE, generator=generator) * sampler.first_noise_scale
    earlier = 0
    carried = 0
    for update in sampler.updates:
        on_latents, on_prediction = update.estimate_weights(prediction_type)
        estimate = on_latents * latents + on_prediction * predict(latents, update.interval.timestep)
        terms = (latents, estimate, earlier, torch.randn(SHAPE, generator=generator), carried)
        carried = sum(weight * term for weight, term in zip(update.carry_weights(), terms, strict=True))
        latents = sum(weight * term for weight, term in zip(update.update_weights(), terms, strict=True))
        earlier = estimate
    return latents


def theirs(config, steps):
    kind = getattr(diffusers, config["_class_name"].replace("PNDM", "DDIM"))
    scheduler = kind.from_config(config | {"steps_offset": 1, "clip_sample": False})  # as the pipeline forces
    scheduler.set_timesteps(steps)
    generator = torch.Generator().manual_seed(0)
    latents = torch.randn(SHAPE, generator=generator) * scheduler.init_noise_sigma
    for timestep in scheduler.timesteps:
        prediction = predict(scheduler.scale_model_input(latents, timestep), timestep)
        random_numbers = {} if kind is diffusers.UniPCMultistepScheduler else {"generator": generator}
        latents = scheduler.step(prediction, timestep, latents, **random_numbers).prev_sample
    return latents


@pytest.mark.parametrize("name", [*SD_SCHEDULERS, "DPMSolverSinglestep", "UniPCMultistep"])
def test_a_config_gives_diffusers_latents_or_is_refused_by_name(tmp_path, name):
    generator = random.Random(name)
    agreed = 0
    for key in CHANGES:
        keys = [key, *generator.sample(list(CHANGES), 2)]
        config = {"_class_name": f"{name}Scheduler"} | {key: generator.choice(CHANGES[key]) for key in keys}
        steps = generator.choice([1, 2, 5, 16])
        write_json(tmp_path / SCHEDULER, config)
        try:
            latents = ours(tmp_path, steps)
        except ModelError as error:
            assert any(key in str(error) for key in keys)
            continue
        expected = theirs(config, steps)
        np.testing.assert_allclose(
            latents, expected, atol=1e-4 * expected.abs().max().item(), err_msg=json.dumps(config)
        )
        agreed += 1
    assert agreed >= 5


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_each_sampler_that_a_config_can_name_and_karras_sigmas_on_the_rest(tmp_path, sampler):
    base = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012, "timestep_spacing": "leading"}
    if sampler in ("ddim-karras", "euler-a-karras", "lcm-karras"):
        schedule = Schedule.read(Config(base, "test"), 9, 0)
        usual, spaced = (
            [interval.sigma for interval in SAMPLERS[name].intervals(schedule)]
            for name in (sampler.removesuffix("-karras"), sampler)
        )
        np.testing.assert_allclose(spaced, diffusers.EulerDiscreteScheduler()._convert_to_karras(np.array(usual), 9))
        return
    scheduler = scheduler_for(sampler, base)
    config = {key: value for key, value in scheduler.config.items() if not key.startswith("_")}
    config["_class_name"] = type(scheduler).__name__
    write_json(tmp_path / SCHEDULER, config)
    assert choose_sampler(SchedulerConfig(Source("test", tmp_path), None, DIFFUSION_RULES), None) == sampler
    for steps in (1, 2, 3, 8, 21):
        expected = theirs(config, steps)
        np.testing.assert_allclose(ours(tmp_path, steps), expected, atol=1e-4 * expected.abs().max().item())
