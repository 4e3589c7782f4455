"""The two sides of a comparison of text: our backends, and transformers in float32."""

import torch
import transformers

BACKENDS = ["tuned", "reference"]


def oracle(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
