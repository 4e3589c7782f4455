"""Qwen2, Qwen3, Qwen3-VL and Qwen3.5, dense or with experts."""

from jiuzhang_cli.families.family import Family, ModelType, Published

VL = ModelType(
    "qwen.vl:Qwen3Vl.read",
    picture_prompter="qwen.prompter:Qwen3VlPrompter",
    oracle_pictures="qwen.oracle:picture_inputs",
)
HYBRID = ModelType("qwen.hybrid:Qwen35.read", tokenizer="Qwen3_5Tokenizer", overrules_tokenizer=True)
HYBRID_VL = HYBRID._replace(picture_prompter=VL.picture_prompter, oracle_pictures=VL.oracle_pictures)

FAMILY = Family(
    "Qwen",
    model_types={
        "qwen2": ModelType("qwen.configs:qwen2", tokenizer="Qwen2Tokenizer", overrules_tokenizer=True),
        "qwen3": ModelType("qwen.configs:qwen3", encoder="qwen.configs:qwen3_encoder", tokenizer="Qwen2Tokenizer"),
        "qwen3_moe": ModelType("qwen.configs:qwen3_moe", tokenizer="Qwen2Tokenizer"),
        "qwen3_vl": VL._replace(tokenizer="Qwen2Tokenizer"),
        "qwen3_vl_moe": VL,
        "qwen3_5": HYBRID_VL,
        "qwen3_5_text": HYBRID._replace(overrules_tokenizer=False),
        "qwen3_5_moe": HYBRID_VL,
        "qwen3_5_moe_text": HYBRID,
    },
    gguf={
        "qwen2": "qwen.gguf:QWEN2",
        "qwen3": "qwen.gguf:QWEN3",
        "qwen3moe": "qwen.gguf:QWEN3_MOE",
        "qwen3vl": "qwen.gguf:QWEN3_VL",
        "qwen3vlmoe": "qwen.gguf:QWEN3_VL_MOE",
        "qwen35": "qwen.gguf:QWEN35",
        "qwen35moe": "qwen.gguf:QWEN35_MOE",
    },
    word_rules={
        **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), "qwen.formats:QWEN2_WORDS"),
        "qwen35": "qwen.formats:QWEN35_WORDS",
    },
    tokenizers={"Qwen2Tokenizer": "qwen.formats:QWEN2_TOKENIZER", "Qwen3_5Tokenizer": "qwen.formats:QWEN35_TOKENIZER"},
    call_formats=("qwen.formats:JSON_CALLS", "qwen.formats:TAGGED_CALLS"),
    aliases={
        "qwen3.5-0.8b": Published("Qwen/Qwen3.5-0.8B", "text", 1_700_000_000, "Apache-2.0"),
        "qwen3.5-9b": Published("Qwen/Qwen3.5-9B", "text", 19_000_000_000, "Apache-2.0"),
    },
)
