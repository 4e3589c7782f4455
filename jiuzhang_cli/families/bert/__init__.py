"""BERT and XLM-RoBERTa, as embedding models and rankers."""

from jiuzhang_cli.families.family import Family, ModelType, Published

FAMILY = Family(
    "BERT",
    model_types={
        "bert": ModelType(encoder="bert.encoder:Bert.read", tokenizer="BertTokenizer"),
        "xlm-roberta": ModelType(encoder="bert.encoder:Bert.read_roberta", tokenizer="XLMRobertaTokenizer"),
    },
    gguf={"bert": "bert.formats:GGUF"},
    tokenizers={"BertTokenizer": "bert.formats:TOKENIZER", "XLMRobertaTokenizer": "bert.formats:ROBERTA_TOKENIZER"},
    aliases={
        "minilm": Published(
            "sentence-transformers/all-MiniLM-L6-v2",
            "embedding",
            91_000_000,
            "Apache-2.0",
            onnx="Xenova/all-MiniLM-L6-v2",
        ),
        "minilm-rank": Published("cross-encoder/ms-marco-MiniLM-L6-v2", "rank", 91_000_000, "Apache-2.0"),
    },
)
