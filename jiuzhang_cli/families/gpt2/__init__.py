"""GPT-2, which is the manual's worked example of a family."""

from jiuzhang_cli.families.family import Family, ModelType

FAMILY = Family(
    "GPT-2",
    model_types={"gpt2": ModelType("gpt2.decoder:Gpt2.read", tokenizer="GPT2Tokenizer")},
)
