"""How GPT-2 is spelled in GGUF files, and how it cuts text into tokens."""

from typing import Any

from tokenizers import decoders, pre_tokenizers

from jiuzhang_cli.checkpoints.gguf.conversion import (
    Conversion,
    in_layers,
)
from jiuzhang_cli.checkpoints.tokenizers.rules import (
    END_OF_TEXT,
    PLAIN_WORDS,
    TokenizerClass,
    WordRules,
)
from jiuzhang_cli.models.config import Config

KEYS = {
    "context_length": "n_positions",
    "embedding_length": "n_embd",
    "feed_forward_length": "n_inner",
    "block_count": "n_layer",
    "attention.head_count": "n_head",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
}
NAMES = {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f", "output": "lm_head"} | in_layers(
    "h",
    attn_norm="ln_1",
    attn_qkv="attn.c_attn",
    attn_output="attn.c_proj",
    ffn_norm="ln_2",
    ffn_up="mlp.c_fc",
    ffn_down="mlp.c_proj",
)

GGUF = Conversion({"model_type": "gpt2", "transposed_matrices": False}, KEYS, NAMES)

WORDS = WordRules((PLAIN_WORDS,))
TOKENS = {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT, "unk_token": END_OF_TEXT, "pad_token": None}


def _text_rules(backend: Any, options: Config) -> None:
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=options.get("add_prefix_space", bool, False))
    backend.decoder = decoders.ByteLevel()


TOKENIZER = TokenizerClass(_text_rules, default_tokens=TOKENS, reads_vocab_json=True)
