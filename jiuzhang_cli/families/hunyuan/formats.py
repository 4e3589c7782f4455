"""What llama.cpp's converter does to Hunyuan."""

from jiuzhang_cli.checkpoints.gguf.conversion import (
    BIASES,
    DECODER_KEYS,
    DECODER_NAMES,
    EXPERT_NAMES,
    Conversion,
    in_layers,
    stack_of_experts,
)
from jiuzhang_cli.checkpoints.tokenizers.rules import (
    OTHER_WORD_RULES,
)

NAMES = DECODER_NAMES | in_layers(
    "model.layers", attn_q_norm="self_attn.query_layernorm", attn_k_norm="self_attn.key_layernorm"
)
MOE_KEYS = DECODER_KEYS | {
    "expert_count": "num_experts",
    "expert_used_count": "moe_topk",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_count": "num_shared_expert",
}
MOE_NAMES = in_layers(
    "model.layers",
    ffn_gate_inp="mlp.gate.wg",
    ffn_gate_shexp="mlp.shared_mlp.gate_proj",
    ffn_up_shexp="mlp.shared_mlp.up_proj",
    ffn_down_shexp="mlp.shared_mlp.down_proj",
)


DENSE_GGUF = Conversion({"model_type": "hunyuan_v1_dense"}, DECODER_KEYS, NAMES, switches=BIASES)
MOE_GGUF = Conversion(
    {"model_type": "hunyuan_v1_moe"},
    MOE_KEYS,
    NAMES | MOE_NAMES | EXPERT_NAMES,
    restore=dict.fromkeys(EXPERT_NAMES, stack_of_experts),
    switches=BIASES,
    also_made_from=("hunyuan",),
)

DENSE_WORDS = OTHER_WORD_RULES["deepseek-v3"]
