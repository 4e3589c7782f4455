"""gen-text against transformers in float32."""

import json
from pydoc_data.topics import topics

import pytest
import torch
import transformers

from tests.helpers import checkpoints
from tests.helpers.checkpoints import FAMILIES
from tests.helpers.text_parity import BACKENDS, oracle

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"


def respell_as_published(folder):
    """Rewrites a config that transformers 5 saved with the older keys that publishers ship."""
    config = json.loads((folder / "config.json").read_text())
    if "rope_parameters" not in config:
        return
    rope = config.pop("rope_parameters")
    kind = rope.pop("rope_type")
    kind_key = "rope_type" if kind == "llama3" else "type"
    config["rope_theta"] = rope.pop("rope_theta")
    config["rope_scaling"] = None if kind == "default" else rope | {kind_key: kind}
    config["torch_dtype"] = config.pop("dtype")
    config["layer_types"] = None
    if config["model_type"] == "hunyuan_v1_moe":
        config["model_type"] = "hunyuan"
        config["attention_head_dim"] = config.pop("head_dim")
        config |= {"moe_topk": [3, 2], "moe_intermediate_size": [152] * 2, "num_shared_expert": [1] * 2}
        config |= {"use_cla": False, "cla_share_factor": 2}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("spelling", ["saved", "published"])
@pytest.mark.parametrize("family", FAMILIES)
def test_log_probabilities_through_prefill_and_decode(jz, tmp_path, family, spelling):
    folder = checkpoints.llama(tmp_path / "model", **FAMILIES[family])
    model = oracle(folder)
    if spelling == "published":
        respell_as_published(folder)
    for length in (1, 38, 60, 515, 700):
        generator = torch.Generator().manual_seed(length)
        ids = torch.randint(checkpoints.VOCABULARY, (length,), generator=generator).tolist()
        for backend in BACKENDS:
            options = ["-n", 6, "--ignore-eos", "--logprobs", 5, "--json", "--backend", backend]
            result = jz("gen-text", "-m", folder, "--ids", ",".join(map(str, ids)), *options).json
            with torch.no_grad():
                logits = model(torch.tensor([ids + result["token_ids"][:-1]])).logits
            expected = logits[0, -6:].log_softmax(-1).topk(5)
            found = torch.tensor(result["logprobs"])
            assert found[..., 0].long().tolist() == expected.indices.tolist()
            assert result["token_ids"] == expected.indices[:, 0].tolist()
            torch.testing.assert_close(found[..., 1], expected.values, rtol=0, atol=1e-4)


def prose(tokenizer, tokens):
    """Give this many tokens of Python's own manual."""
    return tokenizer.decode(tokenizer(topics["specialnames"][:9000]).input_ids[:tokens])


@pytest.fixture(scope="module")
def smollm():
    return oracle(SMOLLM), transformers.AutoTokenizer.from_pretrained(SMOLLM)


@pytest.mark.parametrize("prompt", ["Why do ponds freeze from the top?", "池塘为什么从表面开始结冰？", None])
def test_real_smollm2_is_token_identical(jz, smollm, prompt):
    model, tokenizer = smollm
    prompt = prompt or f"Summarise this.\n\n{prose(tokenizer, 1000)}"
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    prompt_ids = inputs["input_ids"][0].tolist()
    expected = model.generate(**inputs, do_sample=False, max_new_tokens=32)[0, len(prompt_ids) :].tolist()
    for backend in BACKENDS:
        result = jz("gen-text", prompt, "-n", 32, "--json", "--backend", backend).json
        assert result["prompt_ids"] == prompt_ids
        assert result["token_ids"] == expected
        assert result["text"] == tokenizer.decode(expected, skip_special_tokens=True).rstrip("\ufffd")


@pytest.mark.parametrize("length", [5, 700])
def test_real_gpt2_is_token_identical(jz, length):
    model = oracle(GPT2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    prompt = prose(tokenizer, length)
    inputs = tokenizer(prompt, return_tensors="pt")
    expected = model.generate(**inputs, do_sample=False, max_new_tokens=32)[0].tolist()
    for backend in BACKENDS:
        result = jz("gen-text", prompt, "-m", GPT2, "--raw", "-n", 32, "--json", "--backend", backend).json
        assert result["prompt_ids"] + result["token_ids"] == expected
