"""HunyuanImage-3.0, whose one decoder both writes and draws."""

from jiuzhang_cli.families.family import Family, ModelType, Pipeline, Published

LICENCE = "Tencent Hunyuan; excludes EU, UK, South Korea"

FAMILY = Family(
    "HunyuanImage",
    model_types={
        "hunyuan_image_3_moe": ModelType(
            "hunyuan_image.backbone:Backbone.read",
            prompter="hunyuan_image.prompter:HunyuanImagePrompter",
            generation_keys=(
                *("sequence_template", "use_system_prompt", "bot_task", "drop_think", "moe_impl"),
                *("diff_infer_steps", "diff_guidance_scale", "flow_shift"),
            ),
        )
    },
    pictures={
        "hunyuan_image_3_moe": Pipeline(
            "HunyuanImage-3.0", "hunyuan-image-distil", "hunyuan_image.pipeline:HunyuanImage"
        )
    },
    aliases={
        "hunyuan-image": Published("tencent/HunyuanImage-3.0", "both", 169_000_000_000, LICENCE),
        "hunyuan-image-distil": Published("tencent/HunyuanImage-3.0-Instruct-Distil", "both", 169_000_000_000, LICENCE),
    },
    option_help={
        "size": "auto lets HunyuanImage choose.",
        "system": "For HunyuanImage.",
        "reason": "For HunyuanImage.",
    },
    builds_on=("hunyuan",),
)
