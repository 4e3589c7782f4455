"""Nomic's embedding models."""

from jiuzhang_cli.families.family import Family, ModelType

FAMILY = Family(
    "Nomic",
    model_types={
        "nomic_bert": ModelType(
            encoder="nomic.encoder:NomicBert.read",
            tokenizer="BertTokenizer",
            oracle_names="nomic.encoder:RENAMED_ON_LOADING",
        )
    },
    gguf={"nomic-bert": "nomic.encoder:GGUF"},
    builds_on=("bert",),
)
