"""Phi-3, Phi-3.5 and Phi-4, which share one architecture."""

from jiuzhang_cli.families.family import Family, ModelType, Published

FAMILY = Family(
    "Phi",
    model_types={
        "phi3": ModelType(
            "phi.configs:phi3", tokenizer="TokenizersBackend", overrules_tokenizer=True, stop_tokens=("<|end|>",)
        ),
    },
    gguf={"phi3": "phi.formats:GGUF"},
    call_formats=("phi.formats:CALLS",),
    tool_templates={"'<|tool|>' + message['tools']": "phi.formats:TOOL_TEMPLATE"},
    aliases={
        "phi3.5-mini": Published("microsoft/Phi-3.5-mini-instruct", "text", 7_640_000_000, "MIT"),
        "phi4-mini": Published("microsoft/Phi-4-mini-instruct", "text", 7_670_000_000, "MIT"),
    },
)
