"""How BERT and XLM-RoBERTa are spelled in GGUF files, and how they cut text into tokens."""

from collections.abc import Mapping
from typing import Any

from jiuzhang_cli.checkpoints.formats.stored import StoredTensor, Tensors
from jiuzhang_cli.checkpoints.gguf.conversion import POOLING, Conversion, in_layers
from jiuzhang_cli.checkpoints.gguf.reading import Entry
from jiuzhang_cli.checkpoints.tokenizers.rules import (
    SENTENCEPIECE_TOKENS,
    TokenizerClass,
    unigram_rules,
    word_piece_rules,
)
from jiuzhang_cli.models.config import Config


def _not_causal(settings: Config) -> dict[str, Any]:
    settings.insist(**{"attention.causal": False})
    return {}


def _from_tensors(config: Config, entries: Mapping[str, Entry]) -> dict[str, Any]:
    """Count the token types, and see whether there is a ranker's head."""
    found: dict[str, Any] = {}
    if types := entries.get("token_types.weight"):
        found["type_vocab_size"] = _height(types)
    if "cls.weight" in entries or "cls.output.weight" in entries:
        if not ("cls.weight" in entries and "cls.output.weight" in entries):
            raise config.fault("the converter left out a layer of this ranker's head. Use the model's own folder")
        found |= {
            "architectures": ["BertForSequenceClassification"],
            "num_labels": _height(entries["cls.output.weight"]),
        }
    return found


def _height(entry: Entry) -> int:
    return entry.spec.shape[0] if len(entry.spec.shape) > 1 else 1


def _as_matrix(name: str, tensor: StoredTensor, config: Config) -> Tensors:
    """Give back the first axis that a matrix of one row may have lost."""
    is_flat = name.endswith(".weight") and len(tensor.spec.shape) == 1
    return {name: tensor.reshaped((1, *tensor.spec.shape)) if is_flat else tensor}


KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_epsilon": "layer_norm_eps",
}
TABLE_NAMES = {"token_embd": "embeddings.word_embeddings", "token_types": "embeddings.token_type_embeddings"}
NAMES = {
    **TABLE_NAMES,
    "position_embd": "embeddings.position_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
    "cls": "pooler.dense",
    "cls.output": "classifier",
    **in_layers(
        "encoder.layer",
        attn_q="attention.self.query",
        attn_k="attention.self.key",
        attn_v="attention.self.value",
        attn_output="attention.output.dense",
        attn_output_norm="attention.output.LayerNorm",
        ffn_up="intermediate.dense",
        ffn_down="output.dense",
        layer_output_norm="output.LayerNorm",
    ),
}
# XLM-RoBERTa's files say "bert". The converter cuts their table of positions so that it starts as BERT's does.
GGUF = Conversion(
    {"model_type": "bert"},
    KEYS,
    NAMES,
    restore={"token_types": _as_matrix, "cls.output": _as_matrix},
    derive=_not_causal,
    derived_from=("attention.causal", POOLING, "classifier.output_labels"),
    finish=_from_tensors,
    may_rank=True,
)


BERT_TOKENS = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}
ROBERTA_TOKENS = SENTENCEPIECE_TOKENS | {
    "sep_token": "</s>",
    "cls_token": "<s>",
    "pad_token": "<pad>",
    "mask_token": "<mask>",
}

TOKENIZER = TokenizerClass(
    word_piece_rules,
    {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
    BERT_TOKENS,
    has_unknown_token=True,
    model="WordPiece",
    pair_frame="cls_token $A sep_token $B:1 sep_token:1",
)
ROBERTA_TOKENIZER = TokenizerClass(
    unigram_rules,
    default_tokens=ROBERTA_TOKENS,
    model="Unigram",
    pair_frame="bos_token $A eos_token eos_token $B eos_token",
)
