"""Small Qwen3.5 and Qwen3-VL checkpoints in the published layout, with the decoder beside a vision tower."""

import copy
import json

import numpy as np
import torch
import transformers
from PIL import Image

from tests.helpers.checkpoints import VISION_IDS, VOCABULARY, edit_weights, randomised, write_tokenizer

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PREPROCESSOR = {
    "size": {"shortest_edge": 64 * 64, "longest_edge": 160 * 160},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5, 0.4, 0.6],
    "image_std": [0.5, 0.6, 0.4],
    "image_processor_type": "Qwen2VLImageProcessorFast",
}
# Rows are whole blocks of 32, for GGUF.
TEXT = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 4, "max_position_embeddings": 1200}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 48, "eos_token_id": 0}
ROPE = {"rope_type": "default", "rope_theta": 300.0, "mrope_interleaved": True}
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 20}
DELTA_NET |= {"linear_value_head_dim": 40, "layer_types": ["linear_attention", "full_attention"] * 2}
DELTA_NET |= {"rope_parameters": ROPE | {"mrope_section": [3, 2, 1], "partial_rotary_factor": 0.25}}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
KINDS = {
    "qwen3_5": DELTA_NET | {"intermediate_size": 160},
    "qwen3_5_moe": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 96},
    "qwen3_vl": {"intermediate_size": 160, "rope_parameters": ROPE | {"mrope_section": [10, 7, 7]}},
}
KINDS["qwen3_vl_moe"] = KINDS["qwen3_vl"] | EXPERTS
VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "num_position_embeddings": 49}


def qwen(folder, kind, **changes):
    torch.manual_seed(0)
    text = copy.deepcopy(TEXT | KINDS[kind] | changes)
    vision = VISION | {"out_hidden_size": text["hidden_size"]}
    vision["deepstack_visual_indexes"] = [0, 1] if "vl" in kind else []
    tied = text["tie_word_embeddings"] = "moe" not in kind
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=vision, tie_word_embeddings=tied, **VISION_IDS
    )
    model = randomised(transformers.AutoModelForImageTextToText.from_config(config))
    for name, weight in model.state_dict().items():
        if name.endswith("A_log"):  # from heads that remember the whole prompt to heads that forget at once
            weight.copy_(torch.linspace(-6, 2, len(weight)))
    model.bfloat16().save_pretrained(folder)
    if "vl" not in kind:
        drafting = {"mtp.norm.weight": torch.zeros(text["hidden_size"])}
        edit_weights(folder / "model.safetensors", lambda weights: weights.update(drafting))
    write_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))
    return folder


def oracle(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def noise_picture(file, width, height):
    Image.fromarray(np.random.default_rng(width).integers(256, size=(height, width, 3), dtype=np.uint8)).save(file)
    return file


def expected_prompt(folder, question, files):
    """Give transformers' ids for a question about pictures, and the other inputs of its model."""
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    inputs = processor([Image.open(file) for file in files], return_tensors="pt")
    places = [
        f"<|vision_start|>{'<|image_pad|>' * int(grid.prod() // 4)}<|vision_end|>" for grid in inputs.image_grid_thw
    ]
    chat = [{"role": "user", "content": "".join(places) + question}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids, inputs


@torch.no_grad()
def assert_agrees(result, model, tolerance=1e-4, **picture_inputs):
    """Assert that transformers agrees with `result`, which is gen-text's JSON with log-probabilities."""
    ids = torch.tensor([result["prompt_ids"] + result["token_ids"][:-1]])
    if picture_inputs:
        picture_inputs["mm_token_type_ids"] = (ids == VISION_IDS["image_token_id"]).long()
    found = torch.tensor(result["logprobs"])
    expected = model(ids, **picture_inputs).logits[0, -len(found) :].log_softmax(-1)
    torch.testing.assert_close(found[..., 1], expected.gather(1, found[..., 0].long()), rtol=0, atol=tolerance)
    torch.testing.assert_close(found[..., 1], expected.topk(found.shape[1]).values, rtol=0, atol=tolerance)
