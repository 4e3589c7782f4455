"""Whatever a picture checkpoint's configs say, the result is diffusers' own, or exit 3 with the key's name."""

import inspect
import json
import random
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from jiuzhang_cli.families.qwen_image.oracle import QwenImageOracle
from tests.helpers.checkpoints import edit_json
from tests.helpers.config_changes import QWEN_CHANGES, SCHEDULER, SD_CHANGES, SD_SCHEDULERS
from tests.helpers.pictures import picture

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

STEPS = 3


@pytest.fixture
def own_sd(sd, tmp_path):
    return shutil.copytree(sd, tmp_path / "my sd")


def sd_pipeline(folder):
    """With the scheduler that the folder names, and DDIM in place of PNDM."""
    unchecked = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(folder, **unchecked)
    if isinstance(pipeline.scheduler, diffusers.PNDMScheduler):
        pipeline.scheduler = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def name_scheduler(folder, name, **keys):
    edit_json(folder / "model_index.json", scheduler=["diffusers", name])
    edit_json(folder / SCHEDULER, _class_name=name, **keys)


def draw(jz, folder, *options, prompt="a cat"):
    return jz("gen-image", prompt, "-m", folder, "--seed", 3, "--steps", STEPS, "-o", "out.png", "--json", *options)


def assert_drew_as(outcome, pipeline, prompt="a cat", **settings):
    assert outcome.code == 0, outcome.stderr
    generator = torch.Generator().manual_seed(3)
    expected = np.array(pipeline(prompt, num_inference_steps=STEPS, generator=generator, **settings).images[0])
    ours = np.array(Image.open("out.png")).astype(int)
    assert expected.std() > 10 and ours.shape == expected.shape and np.abs(ours - expected).max() <= 2


@pytest.mark.parametrize(
    ("name", "keys", "sampler"),
    [
        ("EulerDiscreteScheduler", {}, "euler"),
        ("EulerAncestralDiscreteScheduler", {"use_karras_sigmas": True}, "euler-a"),
        ("DPMSolverMultistepScheduler", {"algorithm_type": "dpmsolver++"}, "dpmpp-2m"),
        ("DPMSolverMultistepScheduler", {"use_karras_sigmas": True}, "dpmpp-2m-karras"),
        (
            "DPMSolverSinglestepScheduler",
            {"algorithm_type": "sde-dpmsolver++", "use_karras_sigmas": True},
            "dpmpp-sde-karras",
        ),
        ("LCMScheduler", {}, "lcm"),
    ],
)
def test_the_scheduler_config_sets_the_default_sampler(jz, own_sd, name, keys, sampler):
    name_scheduler(own_sd, name, **keys)
    outcome = draw(jz, own_sd)
    assert outcome.json["sampler"] == sampler
    assert_drew_as(outcome, sd_pipeline(own_sd))


def test_the_index_names_the_scheduler_unless_it_still_says_pndm(jz, own_sd):
    edit_json(own_sd / SCHEDULER, _class_name="LCMScheduler")
    assert draw(jz, own_sd, "--size", "8x8").json["sampler"] == "lcm"
    edit_json(own_sd / "model_index.json", scheduler=["diffusers", "EulerDiscreteScheduler"])
    assert draw(jz, own_sd, "--size", "8x8").json["sampler"] == "euler"
    assert isinstance(sd_pipeline(own_sd).scheduler, diffusers.EulerDiscreteScheduler)


@pytest.mark.parametrize(
    ("name", "keys", "word"),
    [
        ("HeunDiscreteScheduler", {}, "HeunDiscreteScheduler"),
        ("UniPCMultistepScheduler", {"solver_type": "bh1"}, "solver_type"),
        ("EulerDiscreteScheduler", {"use_beta_sigmas": True}, "use_beta_sigmas"),
    ],
)
def test_a_scheduler_that_we_lack_needs_a_sampler(jz, own_sd, name, keys, word):
    name_scheduler(own_sd, name, **keys)
    draw(jz, own_sd).refuses(3, word, "--sampler")
    assert draw(jz, own_sd, "--sampler", "euler", "--size", "8x8").json["sampler"] == "euler"


def test_a_flow_scheduler_that_we_lack_needs_a_sampler(jz, own_qwen):
    edit_json(own_qwen / "model_index.json", scheduler=["diffusers", "FlowMatchHeunDiscreteScheduler"])
    draw(jz, own_qwen, "--size", "32x32").refuses(3, "FlowMatchHeunDiscreteScheduler", "--sampler euler")
    assert draw(jz, own_qwen, "--size", "32x32", "--sampler", "euler").code == 0


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("file", "key", "changes"),
    [
        (SCHEDULER, "shift", {"use_dynamic_shifting": False, "shift": 1e300}),
        (SCHEDULER, "shift", {"use_dynamic_shifting": False, "shift": 1e-20}),
        (SCHEDULER, "base_shift", {"base_shift": -900, "max_shift": -900}),
        (SCHEDULER, "shift_terminal", {"shift_terminal": 2}),
        ("transformer/config.json", "eps", {"eps": 1e300}),
    ],
)
def test_a_number_that_cannot_be_computed_with_is_refused_by_name(jz, own_qwen, file, key, changes):
    edit_json(own_qwen / file, **changes)
    draw(jz, own_qwen, "--size", "32x32").refuses(3, file, key)


@pytest.mark.parametrize("model", ["own_sd", "own_qwen"])
def test_an_unknown_scheduler_key_is_refused(jz, request, model):
    folder = request.getfixturevalue(model)
    edit_json(folder / SCHEDULER, use_new_sigmas=True)
    draw(jz, folder, "--size", "32x32", "--sampler", "euler").refuses(3, "use_new_sigmas")


def test_every_key_of_every_compatible_scheduler_is_known(jz, own_sd):
    """A config keeps the keys of any scheduler that it was made from."""
    keys = {}
    for kind in diffusers.DDIMScheduler._get_compatibles():
        parameters = inspect.signature(kind.__init__).parameters.values()
        keys |= {key.name: key.default for key in parameters if key.default is not key.empty}
    assert len(keys) > 35
    edit_json(
        own_sd / SCHEDULER, **keys | {"timestep_spacing": "leading"} | json.loads((own_sd / SCHEDULER).read_text())
    )
    assert draw(jz, own_sd, "--size", "8x8").code == 0


@pytest.mark.parametrize(
    ("changes", "size"),
    [
        ({"sample_size": 32, "_diffusers_version": "0.6.0"}, (512, 512)),
        ({"sample_size": 32, "_diffusers_version": "0.9.0.dev0"}, (256, 256)),
        ({"sample_size": 32, "_diffusers_version": "0.10.2"}, (256, 256)),
        ({"sample_size": 96, "_diffusers_version": "0.8.0"}, (768, 768)),
        ({"sample_size": [8, 16], "_diffusers_version": "0.6.0"}, (128, 64)),
    ],
)
def test_the_default_size_is_the_one_that_diffusers_takes(jz, own_sd, changes, size):
    edit_json(own_sd / "unet/config.json", **changes)
    height, width = np.broadcast_to(sd_pipeline(own_sd).unet.config.sample_size, 2)
    assert (8 * width, 8 * height) == size
    assert jz("trace", "--dry-run", "--log", "log.jsonl", "gen-image", "x", "-m", own_sd, "--steps", 1).code == 0
    records = map(json.loads, Path("log.jsonl").read_text().splitlines())
    written = [pond for record in records for pond in record.get("writes", ())]
    assert [pond["shape"] for pond in written if pond["pond"] == "image"] == [[1, size[1], size[0], 3]]


@pytest.mark.parametrize(
    ("component", "entry"),
    [("vae", ["diffusers", "AsymmetricAutoencoderKL"]), ("unet", ["my_unet", "UNet2DConditionModel"])],
)
def test_a_component_of_another_class_is_refused(jz, own_sd, component, entry):
    edit_json(own_sd / "model_index.json", **{component: entry})
    draw(jz, own_sd).refuses(3, "model_index.json", component)


def test_stable_diffusion_as_it_is_saved_today(jz, sd, tmp_path):
    sd_pipeline(sd).save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved/tokenizer/vocab.json").exists()
    assert_drew_as(draw(jz, tmp_path / "saved"), sd_pipeline(tmp_path / "saved"))


def test_stable_diffusion_with_a_textual_inversion_in_added_tokens(jz, own_sd):
    encoder = transformers.CLIPTextModel.from_pretrained(own_sd / "text_encoder")
    size = encoder.config.vocab_size
    encoder.resize_token_embeddings(size + 2, mean_resizing=False)
    with torch.no_grad():
        encoder.get_input_embeddings().weight[size:].normal_(0, 0.3, generator=torch.Generator().manual_seed(0))
    encoder.save_pretrained(own_sd / "text_encoder")
    (own_sd / "tokenizer/added_tokens.json").write_text(json.dumps({"<toy>": size, "<toy>_1": size + 1}))
    assert_drew_as(draw(jz, own_sd, prompt="a <toy> cat"), sd_pipeline(own_sd), "a <toy> cat")


def test_qwen_image_as_it_is_saved_today(jz, qwen, tmp_path, monkeypatch):
    pipeline = QwenImageOracle().load(qwen)
    attributes = ["image_processor", "tokenizer"]  # the reference here has no video processor to save
    monkeypatch.setattr(type(pipeline.processor), "get_attributes", classmethod(lambda _: attributes))
    pipeline.save_pretrained(tmp_path / "saved")
    # The reference here has a subclass of the processor, and saving names that.
    edit_json(tmp_path / "saved/model_index.json", processor=["transformers", "Qwen3VLProcessor"])
    assert not (tmp_path / "saved/processor/preprocessor_config.json").exists()
    picture(32, 64).save("a.png")
    outcome = draw(jz, tmp_path / "saved", "--image", "a.png", "--image-size", 48)
    assert_drew_as(outcome, pipeline, image=Image.open("a.png"), output_resolution=48)


def shuffled_share(changes, share, shares):
    """One of several equal shares of the changes, as (file, key, value), with a value for each key."""
    every = [(file, key, value) for file, keys in changes.items() for key, values in keys.items() for value in values]
    random.Random(0).shuffle(every)
    return every[share::shares]


def apply_unless_refused(jz, folder, changes, *options):
    """Make each change, and take back any that is refused by name. Give the count of those that stay."""
    kept = 0
    for file, dotted_key, value in changes:
        before = (folder / file).read_text()
        config = json.loads(before)
        section, _, key = dotted_key.rpartition(".")
        (config[section] if section else config)[key] = value
        (folder / file).write_text(json.dumps(config))
        outcome = jz("mask", "-m", folder, "--prompt", "x", *options)  # which makes every check, and runs nothing
        if outcome.code == 0 or "in a UNet" in outcome.stderr:
            kept += 1
        else:
            outcome.refuses(3, key)
            (folder / file).write_text(before)
    return kept


@pytest.mark.parametrize("share", range(len(SD_SCHEDULERS)))
def test_varied_stable_diffusion_configs_agree_or_are_refused(jz, own_sd, share):
    name_scheduler(own_sd, f"{SD_SCHEDULERS[share]}Scheduler")
    assert apply_unless_refused(jz, own_sd, shuffled_share(SD_CHANGES, share, len(SD_SCHEDULERS))) > 2
    assert_drew_as(draw(jz, own_sd), sd_pipeline(own_sd))


@pytest.mark.parametrize("share", range(3))
def test_varied_qwen_image_configs_agree_or_are_refused(jz, own_qwen, share):
    picture(64, 64).save("a.png")
    options = ["--image", "a.png", "--size", "32x64"]
    assert apply_unless_refused(jz, own_qwen, shuffled_share(QWEN_CHANGES, share, 3), *options) > 2
    outcome = draw(jz, own_qwen, *options, "--image-size", 64)
    settings = {"image": Image.open("a.png"), "output_resolution": 64, "width": 32, "height": 64}
    assert_drew_as(outcome, QwenImageOracle().load(own_qwen), **settings)
