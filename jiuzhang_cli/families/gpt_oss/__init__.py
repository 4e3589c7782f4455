"""OpenAI's gpt-oss: a mixture of MXFP4 experts, whose answers are messages on channels."""

from jiuzhang_cli.families.family import Family, ModelType, Published

FAMILY = Family(
    "gpt-oss",
    model_types={"gpt_oss": ModelType("gpt_oss.decoder:read", stop_tokens=("<|return|>", "<|call|>"))},
    gguf={"gpt-oss": "gpt_oss.formats:GGUF"},
    call_formats=("gpt_oss.formats:CALLS",),
    channels={"<|channel|>final<|message|>": "gpt_oss.formats:CHANNELS"},
    aliases={"gpt-oss": Published("openai/gpt-oss-20b", "text", 13_760_000_000, "Apache-2.0")},
)
