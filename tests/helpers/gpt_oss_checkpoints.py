"""Small gpt-oss checkpoints, laid out as OpenAI's folders and as llama.cpp's GGUF files."""

import json

import gguf
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from safetensors.torch import save_file

from tests.helpers import checkpoints, gguf_files, tool_calls

MARKS = tuple(f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call", "return"))
# The published template's layout, without its fixed sentences.
TEMPLATE = """<|start|>system<|message|>Reasoning: {{ reasoning_effort | default("medium") }}
{%- for each in tools or [] %}{{ " " + each.function.name + ": " + each.function.description }}{% endfor %}<|end|>
{%- set last = namespace(name="") %}
{%- for m in messages %}
  {%- if m.tool_calls %}{% set call = m.tool_calls[0].function %}{% set last.name = call.name %}
    {%- if m.content %}<|start|>assistant<|channel|>analysis<|message|>{{ m.content }}<|end|>{% endif -%}
    <|start|>assistant to=functions.{{ call.name }}<|channel|>commentary json<|message|>
    {{- call.arguments | tojson }}<|call|>
  {%- elif m.role == "tool" -%}
    <|start|>functions.{{ last.name }} to=assistant<|channel|>commentary<|message|>{{ m.content | tojson }}<|end|>
  {%- elif m.role == "assistant" %}
    {%- if m.thinking and loop.last -%}
      <|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>
    {%- endif -%}
    <|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>
  {%- else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""
CONFIG = {
    "model_type": "gpt_oss",
    "architectures": ["GptOssForCausalLM"],
    "vocab_size": tool_calls.VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "sliding_window": 24,
    "max_position_embeddings": 4096,
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 128},
    "eos_token_id": 2,
}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}


def gpt_oss(folder, is_packed=True, **changes):
    """Write a folder whose experts are MXFP4 or bfloat16. Their gates and ups often pass the clamp."""
    torch.manual_seed(0)
    config = json.loads(json.dumps(CONFIG | changes))
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    weights = {}
    for name, weight in checkpoints.randomised(model).bfloat16().state_dict().items():
        if name.endswith("_proj") and is_packed:
            experts, inputs, outputs = weight.shape
            shape = (experts, outputs, inputs // 32)
            exponent = 124 if "gate_up" in name else 118
            weights[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            weights[f"{name}_scales"] = torch.randint(exponent - 1, exponent + 2, shape, dtype=torch.uint8)
        else:
            louder = {"gate_up_proj": 6, "down_proj": 0.1, "sinks": 10}.get(name.rpartition(".")[2], 1)
            weights[name] = louder * weight
    plain = folder.with_name(f"{folder.name} weights")
    checkpoints.write_tokenizer(plain)
    save_file(weights, plain / "model.safetensors", {"format": "pt"})
    (plain / "config.json").write_text(
        json.dumps(CONFIG | changes | ({"quantization_config": MXFP4} if is_packed else {}))
    )
    return tool_calls.write_checkpoint(folder, plain, tool_calls.Family(TEMPLATE, MARKS, ()))


def reference(folder):
    """Load it in transformers, in float32 and with any MXFP4 expanded."""
    config = transformers.AutoConfig.from_pretrained(folder)
    if hasattr(config, "quantization_config"):
        config.quantization_config["dequantize"] = True
    return transformers.AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32).float()


def as_gguf(folder, target, experts_type=Type.MXFP4):
    """Convert it as llama.cpp does, which parts the gates from the ups. It has no vocabulary."""
    model = reference(folder)
    config = model.config
    settings = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": config.intermediate_size,
        "expert_feed_forward_length": config.intermediate_size,
        "expert_count": config.num_local_experts,
        "expert_used_count": config.num_experts_per_tok,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": config.sliding_window,
        "rope.freq_base": config.rope_parameters["rope_theta"],
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": config.rope_parameters["factor"],
        "rope.scaling.original_context_length": config.rope_parameters["original_max_position_embeddings"],
    }
    weights = {}
    for name, weight in model.state_dict().items():
        name = name.replace("_bias", ".bias") if name.endswith(("bias", "weight")) else f"{name}.weight"
        pairs = zip(("gate", "up"), (weight[..., ::2], weight[..., 1::2]), strict=True)
        weights |= (
            {name.replace("gate_up", half): part for half, part in pairs} if "gate_up" in name else {name: weight}
        )
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT_OSS, config.num_hidden_layers)
    tensors = {
        names.get_name(name, (".weight", ".bias")): (weight.mT if weight.ndim == 3 else weight).numpy()
        for name, weight in weights.items()
    }
    metadata = {f"gpt-oss.{key}": value for key, value in settings.items()}

    def type_of(name):
        return experts_type if name.endswith("exps.weight") else Type.F32

    return gguf_files.write(target, "gpt-oss", metadata, tensors, type_of)
