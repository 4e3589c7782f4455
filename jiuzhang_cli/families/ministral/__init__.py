"""Ministral 3, and Devstral 2, which shares its decoder. Only their text is read, and not their pictures."""

from jiuzhang_cli.families.family import Family, ModelType, Published

DECODER = ModelType(
    "ministral.configs:alone",
    tokenizer="TokenizersBackend",
    overrules_tokenizer=True,
    check_tokenizer="llama.formats:refuse_mended_words",
)

FAMILY = Family(
    "Ministral",
    model_types={"ministral3": DECODER, "mistral3": DECODER._replace(text="ministral.configs:with_tower")},
    gguf={"mistral3": "ministral.formats:GGUF"},
    aliases={
        "ministral3-3b": Published("mistralai/Ministral-3-3B-Instruct-2512", "text", 4_670_000_000, "Apache-2.0"),
    },
    builds_on=("llama",),
)
