"""GPT-2, which is the manual's worked example of a family."""

from jiuzhang_cli.families.family import Family, ModelType

FAMILY = Family(
    "GPT-2",
    model_types={"gpt2": ModelType("gpt2.decoder:Gpt2.read", tokenizer="GPT2Tokenizer")},
    gguf={"gpt2": "gpt2.formats:GGUF"},
    word_rules=dict.fromkeys(("gpt-2", "phi-2", "olmo"), "gpt2.formats:WORDS"),
    tokenizers={"GPT2Tokenizer": "gpt2.formats:TOKENIZER"},
)
