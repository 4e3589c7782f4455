"""Write a training run as a checkpoint in the Qwen-Image-2.1 layout."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from autoencoder import new_vae
from diffusers import FlowMatchEulerDiscreteScheduler
from latents import (
    ADDED_SCALE,
    ARTWORK_CHANNELS,
    BRIGHTNESS,
    CHANNELS,
    DENOISED_CHANNELS,
    REFERENCE_CHANNELS,
    REFERENCE_SCALE,
)
from lexicon import lexicon
from phrasings import choices, fixed_words
from subjects import LANGUAGES, SIZE
from text_encoder import Reader, new_text_encoder
from torch import nn
from trainer import DEFAULT_RUN, latest, restored
from transformer import LAST_SIGMA, REFERENCE_GAIN, new_transformer
from transformer_stage import trained_painter
from vocabulary import SPECIALS, UNKNOWN, template_words, tokenizer, vocabulary

STEPS = 8
ALL_CHANNELS = CHANNELS + REFERENCE_CHANNELS
LOG_VARIANCE = -20  # so that sampling from the encoder gives its mean
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% for part in message.content %}{{ part.text }}{% endfor %}<|im_end|>\n{% endfor %}"
)


def write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def finished_text_encoder(run: Path) -> nn.Module:
    reader = restored(Reader(), latest(run, "text.pt"))
    encoder = new_text_encoder()
    embeddings = reader.embedded(torch.arange(len(vocabulary())))
    encoder.model.language_model.layers.load_state_dict(reader.layers.state_dict())
    encoder.model.language_model.embed_tokens.weight.copy_(embeddings)
    # The tower's last layer gives every picture the embedding that stood for one in training.
    encoder.model.visual.merger.linear_fc2.weight.zero_()
    encoder.model.visual.merger.linear_fc2.bias.copy_(embeddings[vocabulary()["<|image_pad|>"]])
    return encoder


def load_widened(model: nn.Module, narrow: nn.Module) -> None:
    """Copy each weight into the leading corner of the model's own, which is zero elsewhere."""
    own = model.state_dict()
    for name, weight in narrow.state_dict().items():
        own[name].zero_()
        own[name][tuple(slice(length) for length in weight.shape)] = weight


def finished_transformer(run: Path) -> nn.Module:
    student = trained_painter(run).student
    transformer = new_transformer(ALL_CHANNELS)
    load_widened(transformer, student.transformer)
    transformer.img_in.weight[:, DENOISED_CHANNELS:CHANNELS] = 0
    transformer.img_in.weight[:, CHANNELS:] = student.reference_in.weight * REFERENCE_GAIN / REFERENCE_SCALE
    transformer.proj_out.weight[DENOISED_CHANNELS:] *= ADDED_SCALE
    return transformer


def finished_vae(run: Path) -> nn.Module:
    """Give the VAE the channels that only a reference fills, and every channel its scale."""
    trained = trained_painter(run).vae
    vae = new_vae(ALL_CHANNELS)
    load_widened(vae, trained)
    for name in ("weight", "bias"):
        rows = getattr(vae.quant_conv, name)
        full = rows[: BRIGHTNESS + 1].clone()
        half = rows[CHANNELS : CHANNELS + ARTWORK_CHANNELS].clone()
        rows[BRIGHTNESS + 1 :] = 0
        rows[CHANNELS : ALL_CHANNELS - 1] = torch.cat([full, half])
    vae.quant_conv.bias[ALL_CHANNELS - 1] = 1
    vae.quant_conv.bias[ALL_CHANNELS:] = LOG_VARIANCE
    scales = [1] * DENOISED_CHANNELS + [ADDED_SCALE] * (CHANNELS - DENOISED_CHANNELS)
    vae.register_to_config(latents_std=[1 / scale for scale in scales + [REFERENCE_SCALE] * REFERENCE_CHANNELS])
    return vae


def write_processor(processor: Path) -> None:
    processor.mkdir(exist_ok=True)
    tokenizer().save(str(processor / "tokenizer.json"), pretty=False)
    (processor / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    tokens = {"pad_token": SPECIALS[0], "eos_token": "<|im_end|>", "unk_token": UNKNOWN}
    classes = {"tokenizer_class": "PreTrainedTokenizerFast", "processor_class": "Qwen3VLProcessor"}
    write_json(processor / "tokenizer_config.json", classes | tokens)
    vision = {
        "patch_size": 16,
        "merge_size": 2,
        "temporal_patch_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    vision |= {"size": {"shortest_edge": 1024, "longest_edge": SIZE**2}, "processor_class": "Qwen3VLProcessor"}
    write_json(processor / "preprocessor_config.json", vision | {"image_processor_type": "Qwen2VLImageProcessor"})
    write_json(processor / "video_preprocessor_config.json", vision | {"video_processor_type": "Qwen3VLVideoProcessor"})


def write_index(folder: Path) -> None:
    index = {
        "_class_name": "QwenImage21Pipeline",
        "_diffusers_version": "0.44.0",
        "processor": ["transformers", "Qwen3VLProcessor"],
        "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
        "text_encoder": ["transformers", "Qwen3VLForConditionalGeneration"],
        "transformer": ["diffusers", "QwenImage21Transformer2DModel"],
        "vae": ["diffusers", "AutoencoderKLQwenImage21"],
        "sample_sigmas": [1 - step / STEPS for step in range(STEPS)],
    }
    write_json(folder / "model_index.json", index)


def with_role(*roles: str) -> set[str]:
    return {token for token, word in lexicon().items() if word.role in roles}


def with_meaning(*meanings: str) -> set[str]:
    return {token for token, word in lexicon().items() if word.meaning in meanings}


def listed(kind: str) -> set[str]:
    return {token for language in LANGUAGES for token in choices(language, kind) if token}


def used_in(*kinds: str) -> set[str]:
    return {token for language in LANGUAGES for token in fixed_words(language, kinds)}


def word_kinds() -> dict[str, str]:
    """List the tokens of each kind that the warnings of `jz` go by."""
    subjects = with_role("name", "part", "orange")
    kinds = {
        "unknown": {UNKNOWN, *template_words()},
        "subject": subjects,
        "part": with_role("part"),
        "head_first": {token for token in subjects if lexicon()[token].language == "vi"},
        "hint": with_role("hint"),
        "colour": with_role("colour", "orange"),
        "background": listed("background_words"),
        "count": with_meaning("2", "3", "4") - with_role("label"),
        "large_count": with_meaning("more"),
        "ignored": listed("ignored"),
        "negation": {"no", "không"},
        "joiner": {"of"},
        "link": listed("links") | listed("colour_links"),
        "colour_link": listed("colour_links"),
        "edit": with_role("edit"),
        "reference": used_in("it", "first", "second", "both", "together", "add_below"),
        "pointer": used_in("pointer_words"),
        "classifier": used_in("classifier_words"),
        "late_pointer": used_in("late_pointer_words"),
        "adding": used_in("adding_words"),
        "giving": used_in("giving_words"),
        "change": used_in("change_words"),
        "copy": used_in("copy_words"),
        "arrangement": used_in("arrangement_words"),
    }
    return {kind: " ".join(sorted(tokens)) for kind, tokens in kinds.items()}


def write_limits(folder: Path) -> None:
    """Write what the model cannot do, and the words from which `jz` can tell what a picture leaves out."""
    limits = {"width": SIZE, "height": SIZE, "guidance": False, "most_references": 2, "reference_side": SIZE}
    limits |= {"strength": False, "drawn_channels": CHANNELS}
    write_json(folder / "jiuzhang.json", limits | {"words": word_kinds()})


@torch.no_grad()
def export(run: Path, folder: Path) -> None:
    parts = {"text_encoder": finished_text_encoder, "transformer": finished_transformer, "vae": finished_vae}
    for name, finished in parts.items():
        # Float16 keeps three more bits than bfloat16, and nothing here comes near its range.
        finished(run).to(torch.float16).save_pretrained(folder / name)
    # Any --steps then stays within the noise levels that the transformer was trained on.
    FlowMatchEulerDiscreteScheduler(shift_terminal=LAST_SIGMA).save_pretrained(folder / "scheduler")
    write_processor(folder / "processor")
    write_index(folder)
    write_limits(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the checkpoint")
    parser.add_argument("--run", type=Path, default=DEFAULT_RUN, help="the training run (default: %(default)s)")
    arguments = parser.parse_args()
    export(arguments.run, arguments.folder)
