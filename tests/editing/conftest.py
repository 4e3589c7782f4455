from functools import cache

import pytest

from jiuzhang_cli import load
from tests.helpers import checkpoints, gemma_checkpoints, qwen_checkpoints
from tests.helpers.gpt_oss_checkpoints import gpt_oss
from tests.helpers.text_parity import oracle

# How each is made, and the width of its first layer's heads.
DECODERS = {
    "llama": (checkpoints.llama, 20),
    "gpt2": (lambda folder: checkpoints.llama(folder, **checkpoints.FAMILIES["gpt2"]), 12),
    "gemma": (lambda folder: gemma_checkpoints.gemma(folder, "gemma 4 e2b"), 16),
    "qwen3.5": (lambda folder: qwen_checkpoints.qwen(folder, "qwen3_5"), 40),
    "gpt-oss": (lambda folder: gpt_oss(folder, is_packed=False), 16),
}


@pytest.fixture(scope="session")
def decoders(tmp_path_factory):
    """Give a decoder's folder, our model and transformers'."""

    @cache
    def made(name):
        folder = tmp_path_factory.mktemp("decoder") / "model"
        DECODERS[name][0](folder)
        return folder, load(folder), qwen_checkpoints.oracle(folder) if name == "qwen3.5" else oracle(folder)

    return made
