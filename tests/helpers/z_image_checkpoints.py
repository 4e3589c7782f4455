"""A small random Z-Image checkpoint, made by the reference libraries.

As a script, it writes the benchmark checkpoint of docs/performance.md to the folder given.
"""

import sys
from pathlib import Path

import diffusers
import torch
import transformers

from tests.helpers.checkpoints import CHAT_TEMPLATE, VOCABULARY, randomised, write_tokenizer
from tests.helpers.comfy_files import joined, renamed
from tests.helpers.klein_checkpoints import THINKING

SINGLE_FILE_NAMES = {
    r"all_(\w+)\.2-1": r"\1",
    "to_q": "qkv",
    r"to_out\.0": "out",
    r"norm_([qk])\.": r"\1_norm.",
}


def z_image(folder, **changes):
    """Write the published structure at a small width, which is still past 256, where the time's embedding stops."""
    torch.manual_seed(0)
    text = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "tie_word_embeddings": True}
    sizes = {"dim": 288, "n_heads": 9, "n_kv_heads": 9, "axes_dims": [8, 12, 12], "cap_feat_dim": 32}
    sizes |= {"n_layers": 2, "n_refiner_layers": 1}
    vae = diffusers.AutoencoderKL(
        block_out_channels=(8, 8, 16, 16),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        latent_channels=16,
        norm_num_groups=4,
        scaling_factor=0.3611,
        shift_factor=0.1159,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )
    write_tokenizer(folder / "tokenizer")
    (folder / "tokenizer/chat_template.jinja").write_text(CHAT_TEMPLATE + THINKING)
    diffusers.ZImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=randomised(vae),
        text_encoder=randomised(transformers.Qwen3Model(transformers.Qwen3Config(**text))).bfloat16(),
        tokenizer=transformers.AutoTokenizer.from_pretrained(folder / "tokenizer"),
        transformer=randomised(diffusers.ZImageTransformer2DModel(**sizes | changes)).bfloat16(),
    ).save_pretrained(folder)
    return folder


def wide_z_image(folder):
    """Write a transformer of the published width, with two main blocks and one refiner of each kind."""
    return z_image(folder, dim=3840, n_heads=30, n_kv_heads=30, axes_dims=[32, 48, 48])


def as_single_file(tensors):
    """Name and join a transformer's tensors as ComfyUI's file does."""
    return renamed(joined(tensors, "to_q", "to_k", "to_v"), SINGLE_FILE_NAMES)


if __name__ == "__main__":
    wide_z_image(Path(sys.argv[1]))
