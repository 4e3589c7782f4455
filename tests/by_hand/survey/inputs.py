"""The files that the jobs read, written into the current folder. The models among them have random weights."""

import json
from pathlib import Path
from pydoc_data.topics import topics

import diffusers
import torch
from safetensors.torch import save_file

from tests.helpers import checkpoints, full_size, klein_checkpoints
from tests.helpers.pictures import picture

POND = {"name": {"type": "string", "maxLength": 16}, "depth": {"enum": [1, 2, 3]}, "frozen": {"type": "boolean"}}


def write_texts():
    words = topics["types"].split() + topics["compound"].split()
    for count in (30, 1200, 3500):
        Path(f"{count}.txt").write_text(" ".join(words[:count]))
    for count in (2, 5, 12, 120):
        rows = [" ".join(["Explain", *words[30 * row : 30 * row + 4 + row % 17]]) for row in range(count)]
        Path(f"{count}-rows.txt").write_text("\n".join(rows) + "\n")
    pond = {"type": "object", "properties": POND, "required": list(POND), "additionalProperties": False}
    Path("small.schema.json").write_text(json.dumps(pond))
    Path("large.schema.json").write_text(json.dumps({"type": "array", "items": pond, "minItems": 12, "maxItems": 12}))


def write_wide_vocabulary():
    """Small but for its vocabulary, like Gemma 3 270M. The logits spread about as a trained model's do."""
    sizes = {"vocab_size": 262144, "hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 8}
    sizes |= {"num_attention_heads": 8, "head_dim": 64, "max_position_embeddings": 8192, "tie_word_embeddings": True}
    folder = checkpoints.llama(Path("wide-vocabulary"), **sizes)

    def spread(weights):
        weights["model.embed_tokens.weight"].normal_(std=4 / 512**0.5)
        return weights

    checkpoints.edit_weights(folder / "model.safetensors", spread)


def write_loras():
    """On every linear layer of the UNet's transformer blocks, as most published ones are."""
    with torch.device("meta"):
        unet = diffusers.UNet2DConditionModel.from_config(diffusers.UNet2DConditionModel.load_config("full-sd/unet"))
    for rank in (4, 128):
        tensors = {}
        for name, layer in unet.named_modules():
            if isinstance(layer, torch.nn.Linear) and "transformer_blocks" in name:
                tensors[f"unet.{name}.lora_A.weight"] = torch.randn(rank, layer.in_features).half() / 100
                tensors[f"unet.{name}.lora_B.weight"] = torch.randn(layer.out_features, rank).half() / 100
        save_file(tensors, f"rank-{rank}.safetensors")


def write_inputs():
    write_texts()
    write_wide_vocabulary()
    for width, height in [(200, 136), (640, 448)]:
        picture(width, height, "RGB").save(f"{width}x{height}.png")
    if not Path("full-sd").exists():
        full_size.full_size("sd15", Path("full-sd"))
    write_loras()
    klein_checkpoints.wide_klein(Path("wide-klein"))
