"""Tencent's Hunyuan text models, dense or with experts."""

from jiuzhang_cli.families.family import Family, ModelType

FAMILY = Family(
    "Hunyuan",
    model_types={
        "hunyuan": ModelType("hunyuan.configs:hunyuan"),
        "hunyuan_v1_dense": ModelType("hunyuan.configs:hunyuan_dense"),
        "hunyuan_v1_moe": ModelType("hunyuan.configs:hunyuan_moe"),
    },
    gguf={"hunyuan-dense": "hunyuan.formats:DENSE_GGUF", "hunyuan-moe": "hunyuan.formats:MOE_GGUF"},
    word_rules={"hunyuan": "qwen.formats:QWEN2_WORDS", "hunyuan-dense": "hunyuan.formats:DENSE_WORDS"},
    builds_on=("qwen",),
)
