"""gpt-oss in GGUF files, and Harmony, the format of its chats."""

import json
from typing import Any

from jiuzhang_cli.checkpoints.formats.stored import StoredTensor, Tensors
from jiuzhang_cli.checkpoints.gguf.conversion import (
    DECODER_KEYS,
    DECODER_NAMES,
    EXPERT_NAMES,
    Conversion,
    in_layers,
    stack_of_experts,
)
from jiuzhang_cli.checkpoints.tokenizers.continuation import REASONING_KEYS
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.text.channels import ChannelFormat
from jiuzhang_cli.text.messages import Message
from jiuzhang_cli.text.tools.definitions import Tool
from jiuzhang_cli.text.tools.formats import CallFormat


def _experts(name: str, tensor: StoredTensor, config: Config) -> Tensors:
    if name.endswith(".bias"):
        return {name.replace(".bias", "_bias"): tensor.reshaped((tensor.spec.level,))}
    return stack_of_experts(name, tensor, config)


def _sinks(name: str, tensor: StoredTensor, config: Config) -> Tensors:
    return {name.removesuffix(".weight"): tensor}


def _rope(settings: Config) -> dict[str, Any]:
    """Keep YaRN from truncating in a file that does not say, as the first published ones do not."""
    return {"rope_parameters": {"truncate": settings.get("rope.scaling.yarn_truncate", bool, False)}}


GGUF = Conversion(
    fixed={"model_type": "gpt_oss"},
    keys={key: original for key, original in DECODER_KEYS.items() if key != "feed_forward_length"}
    | {
        "expert_feed_forward_length": "intermediate_size",
        "expert_count": "num_local_experts",
        "expert_used_count": "num_experts_per_tok",
        "attention.sliding_window": "sliding_window",
    },
    names=DECODER_NAMES
    | EXPERT_NAMES
    | in_layers(
        "model.layers",
        attn_sinks="self_attn.sinks",
        post_attention_norm="post_attention_layernorm",
        ffn_gate_inp="mlp.router",
    ),
    restore={**dict.fromkeys(EXPERT_NAMES, _experts), "blk.{}.attn_sinks": _sinks},
    switches={"attention_bias": "blk.0.attn_q.bias"},
    derive=_rope,
    derived_from=("feed_forward_length",),
    has_reference=False,
)

CHANNELS = ChannelFormat(
    start="<|start|>",
    role="assistant",
    channel="<|channel|>",
    body="<|message|>",
    end="<|end|>",
    recipient=" to",
    namespace="functions",
    reasoning="analysis",
    calls="commentary",
    answers=("final", "final <|constrain|>json"),
    efforts={"none": "low", "minimal": "low", "xhigh": "high", "max": "high"},
)


def _one_call_a_turn(chat: list[Message]) -> list[Message]:
    """Put each result just after its own call. The template writes a turn's first call, and names a result after it."""
    fitted: list[Message] = []
    calls: list[Message] = []  # whose results have not come
    remark = ""  # the reasoning and any words before them, for which the template has one place

    def add_call(index: int) -> None:
        nonlocal remark
        fitted.append({"role": "assistant", "content": remark, "tool_calls": [calls.pop(index)]})
        remark = ""

    for message in chat:
        ids = [call.get("id") for call in calls]
        if message["role"] == "tool" and calls:
            add_call(ids.index(message.get("tool_call_id")) if message.get("tool_call_id") in ids else 0)
        while calls and message["role"] != "tool":
            add_call(0)
        if "tool_calls" in message:
            calls = list(message["tool_calls"])
            reasoning = next((message[key] for key in REASONING_KEYS if key in message), "")
            remark = "\n\n".join(filter(None, [reasoning, message["content"]]))
        else:
            fitted.append(message)
    while calls:
        add_call(0)
    return fitted


def _described(tool: Tool) -> Tool:
    """Give the template text wherever it needs some: a description, and the default of a choice among values."""
    function = {**tool["function"], "description": tool["function"].get("description") or ""}
    properties = (function.get("parameters") or {}).get("properties")
    if isinstance(properties, dict):
        with_texts = {key: _with_default_as_text(schema) for key, schema in properties.items()}
        function["parameters"] = function["parameters"] | {"properties": with_texts}
    return tool | {"function": function}


def _with_default_as_text(schema: Any) -> Any:
    is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if is_choice and not isinstance(schema.get("default", ""), str):
        return schema | {"default": json.dumps(schema["default"])}
    return schema


# The tool is named in a message's header, either before its channel or after it. The kind of content may follow.
CALLS = CallFormat(
    opening=CHANNELS.recipient,
    before_name=(f"={CHANNELS.namespace}.",),
    before_arguments=tuple(
        f"{channel}{kind}<|message|>"
        for channel in ("", "<|channel|>commentary", "<|channel|>analysis")
        for kind in ("", " json", " code", " <|constrain|>json", "<|constrain|>json")
    ),
    spelling="json",
    closing=("",),
    next_opening=None,
    fit_history=_one_call_a_turn,
    fit_tool=_described,
)
