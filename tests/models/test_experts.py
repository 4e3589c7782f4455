"""Mixtures of experts: each way to store and to route them, on a small budget, and on a GPU's kernels."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.gemma4 import modeling_gemma4
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe
from transformers.models.qwen3_moe import modeling_qwen3_moe

from jiuzhang_cli.backends.gpu import kernels
from jiuzhang_cli.backends.gpu.kernels import picked_experts
from jiuzhang_cli.checkpoints.quantised import packed_specs
from jiuzhang_cli.checkpoints.weights import StoredWeights
from jiuzhang_cli.engine.buffers import Buffer, spec_of
from jiuzhang_cli.engine.builder import Builder
from jiuzhang_cli.engine.machine import MACHINES
from jiuzhang_cli.engine.plan import Spec, Step
from jiuzhang_cli.machines.experts import mixture_of_experts
from jiuzhang_cli.models.experts import SEPARATE, STACKED, Experts, routed_experts
from jiuzhang_cli.models.layers import linear
from tests.helpers import checkpoints
from tests.helpers.budgets import tightest
from tests.helpers.cases import cases

EXPERTS = 8
TOP = 2
LAYERS = 2
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_experts": EXPERTS}
PROMPT = ",".join(map(str, range(5, 65)))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """One model in each of the ways that its experts can be stored."""
    folders = {way: tmp_path_factory.mktemp(way) for way in ("separate", "fused", "stacked")}
    for folder in folders.values():
        checkpoints.llama(folder, kind="hunyuan_v1_moe", moe_topk=TOP, **SIZES)
    model = transformers.AutoModelForCausalLM.from_pretrained(folders["separate"])
    model.save_pretrained(folders["fused"], save_original_format=False)
    weights = load_file(folders["fused"] / "model.safetensors")
    for layer in range(LAYERS):
        path = f"model.layers.{layer}.mlp.experts"
        halves = weights.pop(f"{path}.gate_up_proj").chunk(2, dim=1)
        weights[f"{path}.gate_proj"], weights[f"{path}.up_proj"] = (half.contiguous() for half in halves)
    save_file(weights, folders["stacked"] / "model.safetensors")
    return folders


@pytest.mark.parametrize(
    "options", [[], ["--backend", "reference"], ["--quant", "q8"], ["--dtype", "bfloat16"], ["--random-weights"]]
)
def test_neither_storage_nor_streaming_changes_the_result(jz, small_scale, stored, options):
    command = ["gen-text", "--ids", PROMPT, "-n", 3, "--ignore-eos", "--json", "--logprobs", 3, *options, "-m"]
    expected = torch.tensor(jz(*command, stored["separate"]).json["logprobs"])
    for folder in stored.values():
        free = jz(*command, folder).json["logprobs"]
        torch.testing.assert_close(torch.tensor(free), expected, rtol=0, atol=1e-5)
        capped = jz(*command, folder, *tightest(jz, *command, folder))
        assert "streamed" in capped.stderr and capped.json["logprobs"] == free


@pytest.mark.parametrize("options", [[], ["--backend", "reference"], ["--dtype", "bfloat16"]])
@pytest.mark.parametrize("way", ["separate", "fused"])
def test_only_the_chosen_experts_are_streamed(jz, small_scale, stored, monkeypatch, way, options):
    command = ["gen-text", "--ids", 7, "-n", 1, "-m", stored[way], *options]
    cap = tightest(jz, *command)
    read = {"buffer": 0, "read_ahead": 0}

    def count(method):
        original = getattr(StoredWeights, method)

        def counted(weights, name, *piece):
            buffer = original(weights, name, *piece)
            read[method] += buffer.level if ".experts." in name else 0
            return buffer

        monkeypatch.setattr(StoredWeights, method, counted)

    count("buffer")
    count("read_ahead")
    assert jz(*command, *cap).code == 0
    assert read == dict.fromkeys(read, LAYERS * TOP * 3 * 128 * 128)


def test_a_dry_run_needs_room_for_a_few_experts_and_not_for_a_layer(jz, small_scale, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "num_experts": 64, "moe_topk": 8, "vocab_size": 64}
    config = transformers.HunYuanMoEV1Config(num_hidden_layers=2, head_dim=32, dtype="bfloat16", **sizes)
    config.save_pretrained(tmp_path)
    layer_bytes = 64 * 3 * 1024 * 1024 * 2
    command = ["gen-text", "-m", tmp_path, "--ids", "1,2", "-n", 2, "--max-memory", f"{layer_bytes // 8}B"]
    summary = jz("trace", "--dry-run", "--json", *command).json
    assert summary["residency"] == "streamed" and summary["peak_bytes"] <= layer_bytes // 8


def qwen_mixture(router_class, experts_class, config):
    router = checkpoints.randomised(router_class(config))
    experts = checkpoints.randomised(experts_class(config))
    x = torch.randn(20, config.hidden_size)
    scores, shares, chosen = router(x)
    return x, scores, experts, experts(x, chosen, shares)


SMALL = {"hidden_size": 24, "moe_intermediate_size": 10, "num_experts": 7}


def stacks(experts):
    return experts.gate_up_proj.flatten(0, 1), experts.down_proj.flatten(0, 1)


@torch.no_grad()
@pytest.mark.parametrize("renormalise", [True, False])
def test_routing_is_qwen3s(renormalise):
    config = transformers.Qwen3MoeConfig(**SMALL, num_experts_per_tok=3, norm_topk_prob=renormalise)
    classes = modeling_qwen3_moe.Qwen3MoeTopKRouter, modeling_qwen3_moe.Qwen3MoeExperts
    x, scores, experts, expected = qwen_mixture(*classes, config)
    found = mixture_of_experts(x, scores, *stacks(experts), top=3, fused="gate_up", renormalise=renormalise)
    torch.testing.assert_close(found, expected)


@torch.no_grad()
def test_routing_is_qwen3_5s():
    config = transformers.Qwen3_5MoeTextConfig(**SMALL, num_experts_per_tok=3)
    classes = modeling_qwen3_5_moe.Qwen3_5MoeTopKRouter, modeling_qwen3_5_moe.Qwen3_5MoeExperts
    x, scores, experts, expected = qwen_mixture(*classes, config)
    torch.testing.assert_close(mixture_of_experts(x, scores, *stacks(experts), top=3, fused="gate_up"), expected)


@torch.no_grad()
def test_routing_is_gemma_4s():
    config = transformers.Gemma4TextConfig(**SMALL, top_k_experts=3)
    router = checkpoints.randomised(modeling_gemma4.Gemma4TextRouter(config))
    experts = checkpoints.randomised(modeling_gemma4.Gemma4TextExperts(config))
    x = torch.randn(20, config.hidden_size)
    probabilities, shares, chosen = router(x)
    attributes = {"top": 3, "fused": "gate_up", "scaled": True, "activation": "tanh_gelu"}
    found = mixture_of_experts(x, probabilities.log(), router.per_expert_scale, *stacks(experts), **attributes)
    torch.testing.assert_close(found, experts(x, chosen, shares))


@pytest.mark.parametrize(("storage", "inner", "packed"), [(SEPARATE, 128, 3 * 128), (STACKED, 128, 3), (STACKED, 8, 0)])
def test_experts_are_quantised_where_they_fit_and_a_router_never_is(storage, inner, packed):
    builder = Builder("demo", "text")
    x = builder.input("x", 1, 3, 128)
    experts = Experts(total=128, chosen=2, inner=inner, shared=0, storage=storage)
    plan = builder.finish(y=routed_experts(builder.root.experts, x, linear(builder.root.router, x, 128), experts))
    specs = packed_specs([plan], "q8")
    assert len(specs) == packed and "router.weight" not in specs


def test_picking_experts_on_the_device_gives_the_same_mixture():
    picked = 0
    for case in cases("mixture_of_experts", 40):
        x, scores, *weights = case.reads
        reads = [x[:, :3], scores[:, :3], *weights]
        if MACHINES["mixture_of_experts"].selection(*map(spec_of, reads), **case.attributes).stacked > 1:
            expected = mixture_of_experts(*reads, **case.attributes)
            torch.testing.assert_close(picked_experts(*reads, **case.attributes), expected)
            picked += 1
    assert picked >= 10


@pytest.mark.parametrize("tokens", [1, 4, 5, 100])
def test_a_gpu_runs_each_token_through_its_own_experts_alone(tokens):
    tensors = {"x": torch.randn(1, tokens, 32), "scores": torch.randn(1, tokens, EXPERTS)}
    tensors |= {name: torch.randn(EXPERTS * 32, 32) for name in ("gates", "ups", "downs")}
    step = Step("compute", "mixture_of_experts", tuple(tensors), "out", (("top", TOP),))
    buffers = {name: Buffer.of(tensor) for name, tensor in (tensors | {"out": torch.empty(1, tokens, 32)}).items()}
    with FlopCounterMode(display=False) as counter:
        kernels.launch(step, buffers, {}, "float32")()
    assert counter.get_total_flops() == tokens * TOP * 3 * 2 * 32 * 32


def test_temporaries_grow_with_the_tokens_and_not_with_the_experts():
    def temporaries(tokens, experts):
        x = Spec((1, tokens, 512))
        matrices = [Spec((512, 512))] * 3 * experts
        return MACHINES["mixture_of_experts"].temporaries(x, x, Spec((1, tokens, experts)), *matrices, top=2)

    assert temporaries(2000, 8) == 2 * temporaries(1000, 8) and temporaries(1000, 64) < 1.05 * temporaries(1000, 8)
