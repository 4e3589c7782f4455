"""Nomic's embedding models."""

from jiuzhang_cli.families.family import Family, ModelType

FAMILY = Family(
    "Nomic",
    model_types={"nomic_bert": ModelType(encoder="nomic.encoder:NomicBert.read", tokenizer="BertTokenizer")},
    gguf={"nomic-bert": "nomic.encoder:GGUF"},
    builds_on=("bert",),
)
