"""The two sides of a comparison of text: our backends, and transformers in float32."""

import torch
import transformers

from tests.helpers.checkpoints import VOCABULARY

BACKENDS = ["tuned", "reference"]


def oracle(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def random_ids(length):
    return torch.randint(VOCABULARY, (length,), generator=torch.Generator().manual_seed(length)).tolist()


def answer(jz, model, ids, *options):
    options = ["-n", 6, "--ignore-eos", "--logprobs", 5, "--json", *options]
    return jz("gen-text", "-m", model, "--ids", ",".join(map(str, ids)), *options).json


def assert_as_transformers(result, model, tolerance=1e-4):
    with torch.no_grad():
        logits = model(torch.tensor([result["prompt_ids"] + result["token_ids"][:-1]])).logits
    expected = logits[0, -len(result["token_ids"]) :].log_softmax(-1)
    found = torch.tensor(result["logprobs"])
    torch.testing.assert_close(found[..., 1], expected.gather(1, found[..., 0].long()), rtol=0, atol=tolerance)
    torch.testing.assert_close(found[..., 1], expected.topk(5).values, rtol=0, atol=tolerance)
