"""The measured rise in memory counts weights however they arrive."""

import json
import subprocess
import sys
from pathlib import Path

import checkpoints
import pytest


@pytest.mark.parametrize("options", [[], ["--random-weights"], ["--quant", "q8"]])
def test_the_measured_rise_includes_the_weights(tmp_path, options):
    model = checkpoints.llama(tmp_path, hidden_size=1024, intermediate_size=4096, num_attention_heads=4, head_dim=64)
    command = [Path(sys.executable).with_name("jz"), "trace", "--json", "gen-text", "-m", model, "--ids", "1,2,3"]
    result = subprocess.run([*command, "--max-tokens", "2", *options], capture_output=True, check=True)
    report = json.loads(result.stdout)
    assert report["measured_bytes"] > 0.85 * report["weight_bytes"]
