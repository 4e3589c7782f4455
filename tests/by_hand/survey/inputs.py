"""The files that the jobs read, written into the current folder. The models among them have random weights."""

import csv
import json
from pathlib import Path
from pydoc_data.topics import topics

import diffusers
import peft
import torch
import transformers
from safetensors.torch import save_file

from jiuzhang_cli.checkpoints.sources.source import ALIASES
from tests.helpers import checkpoints, full_size, klein_checkpoints
from tests.helpers.pictures import picture

POND = {"name": {"type": "string", "maxLength": 16}, "depth": {"enum": [1, 2, 3]}, "frozen": {"type": "boolean"}}


def write_texts():
    words = topics["types"].split() + topics["compound"].split()
    for count in (6, 30, 200, 1200, 2000):
        Path(f"{count}.txt").write_text(" ".join(words[:count]))
    for count in (2, 5, 12, 48, 120, 600):
        rows = [("Explain", " ".join(words[10 * row : 10 * row + 4 + row % 17])) for row in range(count)]
        Path(f"{count}-rows.txt").write_text("".join(f"{verb} {rest}\n" for verb, rest in rows))
        with Path(f"{count}-rows.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("verb", "words"), *rows])


def write_schemas():
    pond = {"type": "object", "properties": POND, "required": list(POND), "additionalProperties": False}
    Path("small.schema.json").write_text(json.dumps(pond))
    Path("large.schema.json").write_text(json.dumps({"type": "array", "items": pond, "minItems": 12, "maxItems": 12}))
    for count in (2, 20):
        functions = [
            {"name": f"pond_{i}", "description": f"Record pond {i}.", "parameters": pond} for i in range(count)
        ]
        tools = [{"type": "function", "function": function} for function in functions]
        Path(f"{count}-tools.json").write_text(json.dumps(tools))


def write_wide_vocabulary():
    """Write a model that is small but for its vocabulary. The logits spread about as a trained model's do."""
    sizes = {"vocab_size": 262144, "hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 8}
    sizes |= {"num_attention_heads": 8, "head_dim": 64, "max_position_embeddings": 8192, "tie_word_embeddings": True}
    folder = checkpoints.llama(Path("wide-vocabulary"), **sizes)

    def spread(weights):
        weights["model.embed_tokens.weight"].normal_(std=4 / 512**0.5)
        return weights

    checkpoints.edit_weights(folder / "model.safetensors", spread)


def write_text_loras():
    for rank in (4, 32):
        model = transformers.AutoModelForCausalLM.from_pretrained(ALIASES["smollm2"])
        config = peft.LoraConfig(r=rank, lora_alpha=0.1, target_modules="all-linear", init_lora_weights=False)
        peft.get_peft_model(model, config).save_pretrained(f"adapter-{rank}")


def write_picture_loras():
    """Write LoRAs for every linear layer of the UNet's transformer blocks, as most published ones are."""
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
    write_schemas()
    write_text_loras()
    write_wide_vocabulary()
    for width, height in [(200, 136), (640, 448)]:
        picture(width, height, "RGB").save(f"{width}x{height}.png")
    if not Path("full-sd").exists():
        full_size.full_size("sd15", Path("full-sd"))
    if not Path("control").exists():
        full_size.controlnet(Path("control"))
    write_picture_loras()
    klein_checkpoints.wide_klein(Path("wide-klein"))
