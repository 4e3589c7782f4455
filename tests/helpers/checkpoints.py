"""Small random-weight checkpoints in the layouts that publishers ship, made by the reference libraries.

As a script, it writes the benchmark checkpoint of docs/performance.md to the folder given.
"""

import copy
import json
import sys
from pathlib import Path

import diffusers
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if m.content is string else m.content[0].text }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if hurry %}Quick: {% endif %}{% endif %}"
)
SPECIALS = [
    f"<|{name}|>"
    for name in ("endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")
]
VOCABULARY = 320
VISION_IDS = {"vision_start_token_id": 3, "vision_end_token_id": 4, "image_token_id": 5, "video_token_id": 6}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(file, change):
    """`change` edits the dictionary of tensors in place."""
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(weights)
    save_file(weights, file)


def write_tokenizer(folder):
    """Write a byte-level tokenizer of `VOCABULARY` tokens, with a chat template."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    corpus = "system user assistant Comprehend and analyze the provided prompt. "
    corpus += "Why do ponds freeze from the top? a red apple"
    tokenizer.train_from_iterator([corpus] * 2, trainer)
    assert tokenizer.get_vocab_size() == VOCABULARY
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)


@torch.no_grad()
def randomised(model):
    """Randomises every weight. Norms and biases at their initial values would hide a misplaced norm."""
    for weight in model.parameters():
        if weight.squeeze().ndim <= 1:
            weight.add_(0.2 * torch.randn_like(weight))
        else:
            is_stack_of_experts = weight.ndim == 3
            inputs = weight.shape[-1] if is_stack_of_experts else weight[0].numel()
            weight.normal_(0, inputs**-0.5)
    return model.eval()


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5e4, **settings}}


STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 300}
# For each variant of a text model, the arguments of `llama` that make it.
FAMILIES = {
    "llama": {},
    "tied float16 shards": {"dtype": torch.float16, "tie_word_embeddings": True, "shard_size": "100KB"},
    "biased float32": {"dtype": torch.float32, "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1},
    "llama 2, linear": {"num_key_value_heads": 6, **rope("linear", factor=2.0)},
    "llama 3": rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **STRETCHED),
    "yarn": rope("yarn", **STRETCHED),
    "yarn, tuned": rope(
        "yarn", beta_fast=8.0, beta_slow=2.0, mscale=1.5, mscale_all_dim=0.5, truncate=False, **STRETCHED
    ),
    "mistral": {"kind": "mistral", "sliding_window": 40},
    "mistral, no window": {"kind": "mistral", "sliding_window": None},
    "qwen2": {"kind": "qwen2", "sliding_window": 5, "use_sliding_window": False},
    "qwen2, window": {"kind": "qwen2", "sliding_window": 40, "use_sliding_window": True, "max_window_layers": 1},
    "qwen3": {"kind": "qwen3", "tie_word_embeddings": True},
    "qwen3 moe": {
        "kind": "qwen3_moe",
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
        "norm_topk_prob": True,
    },
    "hunyuan": {"kind": "hunyuan_v1_dense", **rope("dynamic", alpha=1000.0, factor=1.0)},
    "gpt2": {"kind": "gpt2", "n_inner": 150},
    "hunyuan moe": {
        "kind": "hunyuan_v1_moe",
        "num_experts": 8,
        "intermediate_size": 152,
        "moe_topk": [3, 2],
        **rope("dynamic", alpha=1000.0, factor=1.0),
    },
}


def llama(folder, dtype=torch.bfloat16, shard_size="1GB", kind="llama", **changes):
    """Write a text model whose model_type is `kind`. Its sizes are odd on purpose, so that kernels meet their edges."""
    torch.manual_seed(0)
    settings = {"vocab_size": VOCABULARY, "hidden_size": 72, "intermediate_size": 150, "num_hidden_layers": 2}
    settings |= {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 20, "max_position_embeddings": 1200}
    settings |= {"bos_token_id": 1, "pad_token_id": 0, "eos_token_id": 2, "rope_theta": 50000.0, "rms_norm_eps": 1e-5}
    settings |= copy.deepcopy(changes)  # transformers edits the RoPE settings in place
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = randomised(transformers.AutoModelForCausalLM.from_config(config))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    write_tokenizer(folder)
    return folder


def qwen_image(folder, **changes):
    """Write the published structure at a small width: five VAE levels, a sharded bf16 encoder, a dynamic shift."""
    torch.manual_seed(0)
    write_qwen_text_encoder(folder / "text_encoder")
    write_qwen_transformer(folder / "transformer", **changes)
    write_qwen_vae(folder / "vae")
    return with_qwen_extras(folder)


def write_qwen_text_encoder(folder):
    text = {
        "vocab_size": VOCABULARY,
        "hidden_size": 48,
        "intermediate_size": 96,
        "num_hidden_layers": 3,
        "head_dim": 32,
    }
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_theta": 5e6, "max_position_embeddings": 4096}
    text |= {"rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 5, 5]}}
    vision = {"depth": 3, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 48}
    vision |= {"num_position_embeddings": 49, "deepstack_visual_indexes": [0, 1]}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **VISION_IDS)
    encoder = randomised(transformers.Qwen3VLForConditionalGeneration(config)).bfloat16()
    encoder.save_pretrained(folder, max_shard_size="200KB")


def write_qwen_transformer(folder, **changes):
    sizes = {"in_channels": 16, "out_channels": 16, "num_layers": 3, "num_attention_heads": 3, "attention_head_dim": 32}
    sizes |= {"context_in_dim": 48, "axes_dims_rope": (8, 12, 12)} | changes
    transformer = randomised(diffusers.QwenImage21Transformer2DModel(**sizes))
    for name, weight in transformer.state_dict().items():  # louder attention, so that the prefix shows in the picture
        if any(part in name for part in ("modulation", "norm_q", "to_out", "txt_in.out_layer")):
            weight.mul_(3)
    transformer.bfloat16().save_pretrained(folder)


def write_qwen_vae(folder):
    statistics = {"latents_mean": torch.randn(16).tolist(), "latents_std": (2 + torch.rand(16)).tolist()}
    vae = diffusers.AutoencoderKLQwenImage21(base_dim=4, decoder_base_dim=6, z_dim=16, **statistics)
    randomised(vae).save_pretrained(folder)


def with_qwen_extras(folder):
    """Everything of a Qwen-Image checkpoint but its three networks."""
    shift = {"use_dynamic_shifting": True, "max_image_seq_len": 8192, "max_shift": 0.9, "shift_terminal": 0.02}
    diffusers.FlowMatchEulerDiscreteScheduler(**shift).save_pretrained(folder / "scheduler")

    write_tokenizer(folder / "processor")
    patches = {
        "patch_size": 16,
        "merge_size": 2,
        "temporal_patch_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    patches |= {"size": {"shortest_edge": 1024, "longest_edge": 1 << 24}}
    (folder / "processor/preprocessor_config.json").write_text(json.dumps(patches))
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "QwenImage21Pipeline"}))
    return folder


if __name__ == "__main__":
    real_width = {"num_attention_heads": 32, "attention_head_dim": 128, "axes_dims_rope": (16, 56, 56)}
    qwen_image(Path(sys.argv[1]), num_layers=2, **real_width)
