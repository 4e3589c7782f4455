"""Qwen3.5, Qwen3-VL and Qwen3-MoE from GGUF files, laid out as llama.cpp's converter does it."""

import re
import shutil

import gguf
import pytest
import torch
import transformers
from safetensors.torch import load_file

from jiuzhang_cli.model import Model
from jiuzhang_cli.runtime.options import Options
from tests.helpers import checkpoints, gguf_files, qwen_checkpoints
from tests.helpers.engines import logits_after_each
from tests.helpers.gguf_files import Type
from tests.helpers.qwen_checkpoints import KINDS, PREPROCESSOR, assert_agrees, expected_prompt, noise_picture, oracle

ARCHITECTURES = {
    "qwen3_5": gguf.MODEL_ARCH.QWEN35,
    "qwen3_5_moe": gguf.MODEL_ARCH.QWEN35MOE,
    "qwen3_vl": gguf.MODEL_ARCH.QWEN3VL,
    "qwen3_vl_moe": gguf.MODEL_ARCH.QWEN3VLMOE,
}
ANSWER = ["-n", 4, "--ignore-eos", "--logprobs", 5, "--json"]
IDS = ",".join(str(7 * index % checkpoints.VOCABULARY) for index in range(1, 60))
# Newer converters join these, in dense models.
JOINED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


def settings_of(c):
    settings = {
        "block_count": c.num_hidden_layers,
        "context_length": c.max_position_embeddings,
        "embedding_length": c.hidden_size,
        "feed_forward_length": getattr(c, "intermediate_size", None),
        "attention.head_count": c.num_attention_heads,
        "attention.head_count_kv": c.num_key_value_heads,
        "attention.key_length": c.head_dim,
        "attention.layer_norm_rms_epsilon": c.rms_norm_eps,
        "rope.freq_base": c.rope_parameters["rope_theta"],
        "rope.dimension_sections": [*c.rope_parameters["mrope_section"], 0],
    }
    if "moe" in c.model_type:
        settings |= {"expert_count": c.num_experts, "expert_used_count": c.num_experts_per_tok}
        settings["expert_feed_forward_length"] = c.moe_intermediate_size
    if "vl" in c.model_type:
        return settings | {"n_deepstack_layers": 2}
    if "moe" in c.model_type:
        settings["expert_shared_feed_forward_length"] = c.shared_expert_intermediate_size
    return settings | {
        "block_count": c.num_hidden_layers + 1,
        "nextn_predict_layers": 1,
        "ssm.conv_kernel": c.linear_conv_kernel_dim,
        "ssm.state_size": c.linear_key_head_dim,
        "ssm.group_count": c.linear_num_key_heads,
        "ssm.time_step_rank": c.linear_num_value_heads,
        "ssm.inner_size": c.linear_num_value_heads * c.linear_value_head_dim,
        "attention.recurrent_layers": [kind == "linear_attention" for kind in c.layer_types] + [False],
        "rope.dimension_count": c.head_dim // 4,
    }


def as_converted(name, tensor, c):
    """One of Qwen3.5's tensors: the key heads take turns among the value heads, and some values are changed."""

    def in_turns(rows):
        groups = rows.unflatten(0, (c.linear_num_key_heads, c.linear_num_value_heads // c.linear_num_key_heads, -1))
        return groups.transpose(0, 1).flatten(0, 2)

    if re.search("in_proj_qkv|conv1d", name):
        keys_end = 2 * c.linear_num_key_heads * c.linear_key_head_dim
        return torch.cat([tensor[:keys_end], in_turns(tensor[keys_end:])]).squeeze(1)
    if "A_log" in name:
        return -in_turns(tensor).exp()
    if re.search("in_proj|dt_bias", name):
        return in_turns(tensor)
    if "out_proj" in name:
        return in_turns(tensor.T).T
    return tensor + 1 if name.endswith("norm.weight") and "linear_attn" not in name else tensor


def convert(folder, target, matrix_type=Type.F32, replaced=None):
    config = transformers.AutoConfig.from_pretrained(folder)
    text = config.text_config
    architecture = ARCHITECTURES[config.model_type]
    names = gguf.get_tensor_name_map(architecture, text.num_hidden_layers)
    stored = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name in [name for name in stored if name.endswith("gate_up_proj")]:
        halves = stored.pop(name).chunk(2, dim=1)
        stored[name.replace("gate_up_proj", "gate_proj.weight")] = halves[0]
        stored[name.replace("gate_up_proj", "up_proj.weight")] = halves[1]
        stored[name.replace("gate_up_proj", "down_proj.weight")] = stored.pop(name.replace("gate_up", "down"))
    tensors = {}
    for name, tensor in stored.items():
        if re.search(r"visual|^mtp|experts\.[1-9]", name):
            continue
        if ".experts.0." in name:
            tensor = torch.stack([stored[name.replace("experts.0", f"experts.{n}")] for n in range(text.num_experts)])
        elif "vl" not in config.model_type:
            tensor = as_converted(name, tensor, text)
        name = name.replace("language_model.", "").replace("experts.0", "experts").replace("dt_bias", "dt_proj.bias")
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = tensor
    if config.model_type == "qwen3_5":
        tensors["blk.4.attn_norm.weight"] = torch.ones(text.hidden_size)  # of the head that drafts
        for joined, parts in JOINED.items():
            tensors[f"blk.0.{joined}.weight"] = torch.cat([tensors.pop(f"blk.0.{part}.weight") for part in parts])
    if config.model_type == "qwen3_5_moe":  # as the converter's --fuse-gate-up-exps leaves them
        for gate in [name for name in tensors if "gate_exps" in name]:
            halves = [tensors.pop(gate), tensors.pop(gate.replace("gate", "up"))]
            tensors[gate.replace("gate", "gate_up")] = torch.cat(halves, dim=1)
    prefix = gguf.MODEL_ARCH_NAMES[architecture]
    keys = {f"{prefix}.{key}": value for key, value in settings_of(text).items()} | gguf_files.vocabulary(folder)
    arrays = replaced or {name: tensor.numpy() for name, tensor in tensors.items()}
    return gguf_files.write(target, prefix, keys, arrays, matrix_type)


def convert_tower(folder, target, name="Small"):
    config = transformers.AutoConfig.from_pretrained(folder).vision_config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, config.depth)
    spellings = {
        r"visual.merger.norm": "v.post_ln",
        r"visual.merger.linear_fc1": "mm.0",
        r"visual.merger.linear_fc2": "mm.2",
        r"visual.deepstack_merger_list.(\d).(?:linear_)?": r"v.deepstack.\1.",
    }
    tensors = {}
    for original, tensor in load_file(folder / "model.safetensors").items():
        stored = original.removeprefix("model.")
        for pattern, spelling in spellings.items():
            stored = re.sub(pattern, spelling, stored)
        if "visual" in original:
            tensors[names.get_name(stored, try_suffixes=(".weight", ".bias")) or stored] = tensor.float().numpy()
    patches = tensors["v.patch_embd.weight"]
    tensors |= {"v.patch_embd.weight": patches[:, :, 0], "v.patch_embd.weight.1": patches[:, :, 1]}
    settings = {"projection_dim": config.out_hidden_size, "image_size": 7 * 16, "patch_size": 16}
    settings |= {"embedding_length": config.hidden_size, "feed_forward_length": config.intermediate_size}
    settings |= {"block_count": config.depth, "attention.head_count": config.num_heads, "spatial_merge_size": 2}
    settings |= {key: PREPROCESSOR[key] for key in ("image_mean", "image_std")}
    settings["is_deepstack_layers"] = [bool(config.deepstack_visual_indexes)] * config.depth
    keys = {f"clip.vision.{key}": value for key, value in settings.items()}
    gguf_files.write(target, "clip", keys | {"clip.projector_type": "qwen3vl_merger", "general.name": name}, tensors)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: qwen_checkpoints.qwen(tmp_path_factory.mktemp(kind), kind) for kind in KINDS}


@pytest.mark.parametrize("kind", KINDS)
def test_text_agrees_with_transformers_on_the_original(jz, folders, tmp_path, kind):
    file = convert(folders[kind], tmp_path / "model.gguf")
    assert_agrees(jz("gen-text", "-m", file, "--ids", IDS, *ANSWER).json, oracle(folders[kind]))


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
def test_a_quantised_file_agrees_within_its_rounding(jz, folders, tmp_path, kind):
    """The `gguf` package widens the same values to F32. The reference backend does not round the activations."""
    folder = folders[kind]
    quantised = convert(folder, tmp_path / "quantised.gguf", Type.Q8_0)
    values = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(quantised).tensors}
    widened = convert(folder, tmp_path / "widened.gguf", replaced=values)
    found, expected = (
        torch.tensor(jz("gen-text", "-m", file, "--ids", IDS, *ANSWER, "--backend", "reference").json["logprobs"])
        for file in (quantised, widened)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    if kind == "qwen3_5":  # with experts, a rounding can change which are chosen
        assert_agrees(jz("gen-text", "-m", quantised, "--ids", IDS, *ANSWER).json, oracle(folder), tolerance=0.3)


def test_in_a_quantised_mixture_only_near_ties_change_experts(folders, tmp_path):
    """A near tie between two experts goes either way once earlier layers have rounded, as it does in llama.cpp.

    One such change disturbs every later layer and token, and which ties flip depends on the processor. So the exact run
    is made to take the rounded run's experts, and then the two differ by rounding alone. Random weights magnify that
    from layer to layer, so ties are judged in a third run, where each layer also starts from the rounded run's input.
    """
    file = convert(folders["qwen3_5_moe"], tmp_path / "quantised.gguf", Type.Q8_0)
    ids = torch.randint(7, checkpoints.VOCABULARY, (100,), generator=torch.Generator().manual_seed(0)).tolist()
    routes, shortfalls, inputs = {}, [], {}

    def record_route(router, scores):
        routes[router] = scores.topk(3).indices

    def follow_route(router, scores):
        taken = scores.gather(-1, routes[router])
        shortfalls.append((scores.topk(3).values.amin(-1) - taken.amin(-1)) / scores.std())
        scores.fill_(-torch.inf).scatter_(-1, routes[router], taken)

    def logprobs(backend, on_scores, shares_inputs=True):
        def watch(event):
            if shares_inputs and event.step.write.endswith("input_layernorm"):
                for name in (event.step.reads[0], event.step.write):
                    values = event.buffers[name].torch()
                    values.copy_(inputs.setdefault(name, values.clone()))
            if event.step.write.endswith("mlp.gate"):
                x, router = (event.buffers[name].torch() for name in event.step.reads)
                scores = event.buffers[event.step.write].torch()
                torch.testing.assert_close(scores, x @ router.T)  # so the router itself rounds nothing
                on_scores(event.step.write, scores)

        model = Model(str(file), Options(backend=backend), observer=watch)
        rows = logits_after_each(model.text, ids)
        return torch.stack([torch.tensor(row) for row in rows]).log_softmax(-1)

    rounded = logprobs("tuned", record_route)
    exact = logprobs("reference", follow_route, shares_inputs=False)
    errors = (rounded - exact).gather(1, exact.topk(5).indices).abs().amax(1)
    is_rerouted = torch.cat(shortfalls).any(0)
    assert errors[~is_rerouted].max() < 0.5 and errors.quantile(0.95) < 0.5 and errors.median() < 0.1

    shortfalls.clear()
    logprobs("reference", follow_route)
    shortfall = torch.cat(shortfalls)  # by layer and token, in units of the scores' spread
    assert shortfall.shape == (4, 100) and shortfall.quantile(0.99) < 0.05 and shortfall.max() < 0.25


def test_qwen3_moe(jz, tmp_path):
    folder = checkpoints.llama(tmp_path / "model", **checkpoints.FAMILIES["qwen3 moe"])
    result = jz("gen-text", "-m", gguf_files.convert(folder, tmp_path / "model.gguf"), "--ids", IDS, *ANSWER).json
    assert_agrees(result, transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_vl"])
def test_a_picture_goes_through_the_tower_beside_the_file(jz, folders, tmp_path, kind):
    folder = shutil.copytree(folders[kind], tmp_path / "original")
    published_limits = {"shortest_edge": 65536, "longest_edge": 16777216}
    checkpoints.edit_json(folder / "preprocessor_config.json", size=published_limits)
    picture = noise_picture(tmp_path / "picture.png", 90, 60)
    command = ["gen-text", "What?", "-m", convert(folder, tmp_path / "model.gguf"), "--image", picture, *ANSWER]
    jz(*command).refuses(3, "mmproj")

    convert_tower(folder, tmp_path / "mmproj-F32.gguf")
    ids, inputs = expected_prompt(folder, "What?", [picture])
    result = jz(*command).json
    assert result["prompt_ids"] == ids
    assert_agrees(result, oracle(folder), **inputs)

    convert_tower(folder, tmp_path / "other-mmproj.gguf", name="Another")
    jz(*command).refuses(3, "mmproj-F32.gguf", "other-mmproj.gguf")


def test_the_tower_is_a_part_of_the_model(jz, folders, tmp_path):
    """So a batch does not resume with another, and no output replaces it."""
    tower = tmp_path / "mmproj.gguf"
    convert_tower(folders["qwen3_vl"], tower)
    (tmp_path / "prompts.txt").write_text("hi\n")
    command = ["gen-text", "-m", convert(folders["qwen3_vl"], tmp_path / "model.gguf"), "-n", 1]
    jz(*command, "hi", "-o", tower).refuses(2, "mmproj.gguf")
    command += ["--batch", tmp_path / "prompts.txt", "-o", "results.jsonl"]
    assert jz(*command).code == jz(*command, "--resume").code == 0
    convert_tower(folders["qwen3_5"], tower)
    jz(*command, "--resume").refuses(2, "the model changed")


def test_a_pull_fetches_the_tower(hub, folders, tmp_path):
    convert_tower(folders["qwen3_5"], tmp_path / "mmproj-F32.gguf")
    convert(folders["qwen3_5"], tmp_path / "model-F32.gguf")
    hub.files = {file.name: file.read_bytes() for file in tmp_path.glob("*.gguf")}
    hub.command = []
    assert hub.jz("pull", "some/model:F32").returncode == 0
    assert {file.name for file in tmp_path.glob("hub/*/snapshots/*/*")} == set(hub.files)
