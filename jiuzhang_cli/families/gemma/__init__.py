"""Gemma 3 and Gemma 4, and the assistants that draft for Gemma 4."""

from jiuzhang_cli.families.family import Family, ModelType, Published

ASSISTANT = ModelType(assistant="gemma.assistant:Assistant.read")

FAMILY = Family(
    "Gemma",
    model_types={
        **dict.fromkeys(("gemma3", "gemma3_text"), ModelType("gemma.configs:gemma3", tokenizer="GemmaTokenizer")),
        **dict.fromkeys(("gemma4", "gemma4_text"), ModelType("gemma.configs:gemma4")),
        **dict.fromkeys(("gemma4_unified", "gemma4_unified_text"), ModelType("gemma.configs:gemma4_unified")),
        **dict.fromkeys(("gemma4_assistant", "gemma4_unified_assistant"), ASSISTANT),
    },
    gguf={
        "gemma3": "gemma.formats:GEMMA3_GGUF",
        "gemma4": "gemma.formats:GEMMA4_GGUF",
        "gemma4-assistant": "gemma.formats:ASSISTANT_GGUF",
    },
    tokenizers={"GemmaTokenizer": "gemma.formats:TOKENIZER"},
    call_formats=("gemma.formats:CALLS",),
    aliases={
        "gemma4-e2b": Published("google/gemma-4-E2B-it", "text", 10_200_000_000, "Apache-2.0"),
        "gemma4-12b": Published("google/gemma-4-12B-it", "text", 23_900_000_000, "Apache-2.0"),
    },
)
