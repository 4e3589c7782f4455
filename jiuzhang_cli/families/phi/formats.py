"""How Phi is spelled: in GGUF files, and when it calls a tool."""

from typing import Any

from jiuzhang_cli.checkpoints.gguf.conversion import DECODER_KEYS, DECODER_NAMES, Conversion, in_layers
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.text.tools.formats import CallFormat

# The marks that take the whitespace after them. A GGUF file does not record which do.
SWALLOWING_MARKS = (
    *("</s>", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>", "<|tag|>"),
    *("<|tool|>", "<|/tool|>", "<|tool_call|>", "<|/tool_call|>", "<|tool_response|>"),
    *(f"<|placeholder{number}|>" for number in range(1, 7)),
)


def _derived(settings: Config) -> dict[str, Any]:
    """Read the settings of RoPE and of the window. The converter writes a window of 0 where there is none."""
    usual_width = settings.size("embedding_length") // settings.size("attention.head_count")
    head_width = settings.size("attention.key_length", usual_width)
    return {
        "partial_rotary_factor": settings.size("rope.dimension_count", head_width) / head_width,
        "rope_parameters": {"attention_factor": settings.positive("rope.scaling.attn_factor", 1.0)},
        "sliding_window": settings.get("attention.sliding_window", int, 0) or None,
    }


GGUF = Conversion(
    {"model_type": "phi3"},
    DECODER_KEYS,
    DECODER_NAMES | in_layers("model.layers", attn_qkv="self_attn.qkv_proj", ffn_up="mlp.gate_up_proj"),
    derive=_derived,
    derived_from=("rope.dimension_count", "rope.scaling.attn_factor", "attention.sliding_window"),
    optional_keys={"rope.scaling.original_context_length": "original_max_position_embeddings"},
    swallowing_marks=SWALLOWING_MARKS,
)

CALLS = CallFormat(
    opening="<|tool_call|>",
    before_name=('[{"name": "', ' {"name": "'),
    before_arguments=('", "arguments": ',),
    spelling="json",
    closing=("}",),
    next_opening=",",
    ending="]<|/tool_call|>",
    sign="<|/tool_call|>",
    result_marks=("<|/tool_call|>", "<|tool_response|>", "<|tool|>", "<|/tool|>"),
)
# Phi-4-mini's own template takes tools only as a string in the system message, and cannot write calls or results.
# This one lays a chat out as that does, and adds those.
TOOL_TEMPLATE = """
{%- set has_system = messages[0].role == 'system' -%}
<|system|>{{ messages[0].content if has_system else 'You are a helpful assistant with some tools.' -}}
<|tool|>{{ tools | map(attribute='function') | list | tojson }}<|/tool|><|end|>
{%- for message in (messages[1:] if has_system else messages) -%}
    {{- '<|tool_response|>' if message.role == 'tool' else '<|' + message.role + '|>' }}{{ message.content }}
    {%- for call in message.tool_calls or [] -%}
        {{- '<|tool_call|>[' if loop.first else ', ' -}}
        {"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
        {{- ']<|/tool_call|>' if loop.last -}}
    {%- endfor -%}
    <|end|>
{%- endfor -%}
{{- '<|assistant|>' if add_generation_prompt else eos_token -}}
"""
