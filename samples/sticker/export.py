"""Write a training run as a checkpoint in the Qwen-Image-2.1 layout. usage: export.py RUN FOLDER"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from autoencoder import new_vae
from diffusers import FlowMatchEulerDiscreteScheduler
from subjects import SIZE
from text_encoder import new_text_encoder, stem_ids
from trainer import restored
from transformer import LAST_SIGMA, STEPS, Student
from vocabulary import SPECIALS, subject_words, tokenizer

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% for part in message.content %}{{ part.text }}{% endfor %}<|im_end|>\n{% endfor %}"
)


def write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def export(run: Path, folder: Path) -> None:
    encoder = new_text_encoder()
    embeddings = restored(encoder.model.language_model, run / "text.pt").embed_tokens.weight.data
    embeddings.copy_(embeddings[stem_ids()])
    vae = restored(new_vae(), run / ("decoder.pt" if (run / "decoder.pt").exists() else "vae.pt"))
    transformer = restored(Student(), run / "transformer.pt").transformer
    # Float16 keeps three more bits than bfloat16, and nothing here comes near its range.
    for name, model in {"text_encoder": encoder, "transformer": transformer, "vae": vae}.items():
        model.to(torch.float16).save_pretrained(folder / name)
    # Any --steps then stays within the noise levels that the transformer was trained on.
    FlowMatchEulerDiscreteScheduler(shift_terminal=LAST_SIGMA).save_pretrained(folder / "scheduler")

    processor = folder / "processor"
    processor.mkdir(exist_ok=True)
    tokenizer().save(str(processor / "tokenizer.json"), pretty=False)
    (processor / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    tokens = {"pad_token": SPECIALS[0], "eos_token": "<|im_end|>", "unk_token": "<unk>"}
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
    limits = {"width": SIZE, "height": SIZE, "guidance": False, "references": False}
    write_json(folder / "jiuzhang.json", limits | {"subject_words": " ".join(subject_words())})


if __name__ == "__main__":
    export(Path(sys.argv[1]), Path(sys.argv[2]))
