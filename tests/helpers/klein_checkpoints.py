"""A small random FLUX.2 klein checkpoint, made by the reference libraries.

As a script, it writes the benchmark checkpoint of docs/performance.md to the folder given.
"""

import sys
from pathlib import Path

import diffusers
import torch
import transformers

from tests.helpers.checkpoints import CHAT_TEMPLATE, VOCABULARY, randomised, write_tokenizer

THINKING = "{% if enable_thinking is defined and not enable_thinking %}<think>\n\n</think>\n\n{% endif %}"


def klein(folder, **changes):
    """Write the published structure at a small width. The text encoder is deep enough for its 27th layer to be read."""
    torch.manual_seed(0)
    text = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 29}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "tie_word_embeddings": True}
    sizes = {"in_channels": 32, "num_layers": 2, "num_single_layers": 2, "joint_attention_dim": 96}
    sizes |= {"num_attention_heads": 2, "attention_head_dim": 32, "axes_dims_rope": (8,) * 4, "guidance_embeds": False}
    vae = diffusers.AutoencoderKLFlux2(
        block_out_channels=(8, 8, 16, 16), layers_per_block=1, latent_channels=8, norm_num_groups=4
    )
    vae.bn.running_mean.normal_(0, 0.3)
    vae.bn.running_var.uniform_(0.5, 2)
    write_tokenizer(folder / "tokenizer")
    (folder / "tokenizer/chat_template.jinja").write_text(CHAT_TEMPLATE + THINKING)
    diffusers.Flux2KleinPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        vae=randomised(vae),
        text_encoder=randomised(transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**text))).bfloat16(),
        tokenizer=transformers.AutoTokenizer.from_pretrained(folder / "tokenizer"),
        transformer=randomised(diffusers.Flux2Transformer2DModel(**sizes | changes)).bfloat16(),
        is_distilled=True,
    ).save_pretrained(folder)
    return folder


def wide_klein(folder):
    """Its transformer has the 4B's width, in three blocks."""
    real_width = {"num_attention_heads": 24, "attention_head_dim": 128, "axes_dims_rope": (32,) * 4}
    return klein(folder, num_layers=1, num_single_layers=2, **real_width)


if __name__ == "__main__":
    wide_klein(Path(sys.argv[1]))
