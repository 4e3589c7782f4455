"""gen-text against transformers in float32."""

import json
from pydoc_data.topics import topics

import checkpoints
import pytest
import torch
import transformers

BACKENDS = ["tuned", "reference"]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def oracle(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def old_spelling(folder):
    config = json.loads((folder / "config.json").read_text())
    config |= {"rope_theta": config.pop("rope_parameters")["rope_theta"], "rope_scaling": None}
    (folder / "config.json").write_text(json.dumps(config | {"torch_dtype": config.pop("dtype"), "dtype": None}))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"dtype": torch.float16, "tie_word_embeddings": True, "shard_size": "100KB"},
        {"dtype": torch.float32, "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1},
        {"num_key_value_heads": 6, "respell": old_spelling},
    ],
)
def test_log_probabilities_through_prefill_and_decode(jz, tmp_path, changes):
    changes = dict(changes)
    respell = changes.pop("respell", lambda folder: None)
    folder = checkpoints.llama(tmp_path / "model", **changes)
    model = oracle(folder)
    respell(folder)
    for length in (1, 7, 60, 515, 700):
        ids = torch.randint(checkpoints.VOCABULARY, (length,), generator=torch.Generator().manual_seed(length)).tolist()
        for backend in BACKENDS:
            options = ["-n", 6, "--ignore-eos", "--logprobs", 5, "--json", "--backend", backend]
            result = jz("gen-text", "-m", folder, "--ids", ",".join(map(str, ids)), *options).json
            with torch.no_grad():
                expected = model(torch.tensor([ids + result["token_ids"][:-1]])).logits[0, -6:].log_softmax(-1).topk(5)
            found = torch.tensor(result["logprobs"])
            assert found[..., 0].long().tolist() == expected.indices.tolist()
            assert result["token_ids"] == expected.indices[:, 0].tolist()
            torch.testing.assert_close(found[..., 1], expected.values, rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def smollm():
    return oracle(SMOLLM), transformers.AutoTokenizer.from_pretrained(SMOLLM)


@pytest.mark.parametrize("prompt", ["Why do ponds freeze from the top?", "池塘为什么从表面开始结冰？", None])
def test_real_smollm2_is_token_identical(jz, smollm, prompt):
    model, tokenizer = smollm
    prompt = prompt or "Summarise this.\n\n" + tokenizer.decode(
        tokenizer(topics["specialnames"][:9000]).input_ids[:1000]
    )
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    expected = model.generate(**inputs, do_sample=False, max_new_tokens=32)[0, inputs["input_ids"].shape[1] :].tolist()
    for backend in BACKENDS:
        result = jz("gen-text", prompt, "-n", 32, "--json", "--backend", backend).json
        assert result["prompt_ids"] == inputs["input_ids"][0].tolist()
        assert result["token_ids"] == expected
        assert result["text"] == tokenizer.decode(expected, skip_special_tokens=True).rstrip("\ufffd")
