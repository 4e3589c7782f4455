"""gen-text against transformers in float32."""

import copy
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


def published_spelling(folder):
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "torch_dtype": config.pop("dtype"), "layer_types": None}
    kind = rope.pop("rope_type")
    config["rope_scaling"] = None if kind == "default" else rope | {"rope_type" if kind == "llama3" else "type": kind}
    if config["model_type"] == "hunyuan_v1_moe":
        config |= {"model_type": "hunyuan", "attention_head_dim": config.pop("head_dim"), "moe_topk": [3, 2]}
        config |= {
            "moe_intermediate_size": [152] * 2,
            "num_shared_expert": [1] * 2,
            "use_cla": False,
            "cla_share_factor": 2,
        }
    (folder / "config.json").write_text(json.dumps(config))


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5e4, **settings}}


TRAINED = {"factor": 4.0, "original_max_position_embeddings": 300}
FAMILIES = {
    "llama": {},
    "tied float16 shards": {"dtype": torch.float16, "tie_word_embeddings": True, "shard_size": "100KB"},
    "biased float32": {"dtype": torch.float32, "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1},
    "llama 2, linear": {"num_key_value_heads": 6, **rope("linear", factor=2.0)},
    "llama 3": rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **TRAINED),
    "yarn": rope("yarn", **TRAINED),
    "yarn, tuned": rope(
        "yarn", beta_fast=8.0, beta_slow=2.0, mscale=1.5, mscale_all_dim=0.5, truncate=False, **TRAINED
    ),
    "mistral": {"kind": "mistral", "sliding_window": 40},
    "mistral, no window": {"kind": "mistral", "sliding_window": None},
    "qwen2": {"kind": "qwen2", "sliding_window": 5, "use_sliding_window": False},
    "qwen2, window": {"kind": "qwen2", "sliding_window": 40, "use_sliding_window": True, "max_window_layers": 1},
    "qwen3": {"kind": "qwen3", "tie_word_embeddings": True},
    "hunyuan": {"kind": "hunyuan_v1_dense", **rope("dynamic", alpha=1000.0, factor=1.0)},
    "hunyuan moe": {
        "kind": "hunyuan_v1_moe",
        "num_experts": 8,
        "intermediate_size": 152,
        "moe_topk": [3, 2],
        **rope("dynamic", alpha=1000.0, factor=1.0),
    },
}


@pytest.mark.parametrize("respell", [lambda folder: None, published_spelling])
@pytest.mark.parametrize("family", FAMILIES)
def test_log_probabilities_through_prefill_and_decode(jz, tmp_path, family, respell):
    folder = checkpoints.llama(tmp_path / "model", **copy.deepcopy(FAMILIES[family]))
    model = oracle(folder)
    respell(folder)
    for length in (1, 38, 60, 515, 700):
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
