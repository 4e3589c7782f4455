"""Each architecture beside transformers, and the recipes of sentence-transformers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jiuzhang_cli as jz
from jiuzhang_cli.embeddings import model as embedding_model
from jiuzhang_cli.embeddings.model import shared_out
from jiuzhang_cli.errors import ModelError, UsageError
from tests.helpers.checkpoints import edit_json, edit_weights
from tests.helpers.encoder_checkpoints import FAMILIES, as_gguf, reference_logits, reference_states, write_modules
from tests.helpers.tokenizer_files import write_json

LONG = "the ice, the pond. " * 20
TEXTS = ["Why do ponds freeze?", "池塘 Nước ⛸️", "", "ice  [SEP] </s>\tÉ", LONG]


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def scores(model, query, documents):
    return [result.score for result in sorted(model.rank(query, documents, truncate=True))]


@pytest.mark.parametrize("family", FAMILIES)
def test_vectors_are_those_of_transformers(made, family, tmp_path):
    texts = [*TEXTS, "the <pad> pond"]
    states = reference_states(made(family), texts)
    expected = unit(np.stack([text[-1] if family == "qwen3" else text.mean(0) for text in states]))
    for backend in ("tuned", "reference"):
        assert_allclose(jz.load(made(family), backend=backend).embed(texts, truncate=True), expected, atol=3e-6)
    file = as_gguf(made(family), tmp_path / "model.gguf")
    assert_allclose(jz.load(file).embed(TEXTS, truncate=True), expected[:-1], atol=3e-6)


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_scores_are_those_of_transformers_however_a_pair_is_cut(made, family):
    model = jz.load(made(family, True))
    documents = [*TEXTS, "ice " * 23, LONG * 2]
    for query in ("why", "pond " * 23, "pond " * 30, LONG):
        logits = np.array(reference_logits(made(family, True), query, documents))
        assert_allclose(scores(model, query, documents), 1 / (1 + np.exp(-logits)), atol=3e-6)


def test_a_ranker_in_gguf_needs_its_whole_head(made, tmp_path):
    folder = made("xlm-roberta", True)
    whole = jz.load(as_gguf(folder, tmp_path / "whole.gguf", pooling=None))
    assert_allclose(scores(whole, "why", TEXTS), scores(jz.load(folder), "why", TEXTS), atol=1e-6)
    with pytest.raises(ModelError, match="left out a layer"):
        jz.load(as_gguf(made("bert", True), tmp_path / "cut.gguf", pooling=None))


def test_a_ranker_may_give_plain_logits(ranker):
    edit_json(ranker / "config.json", sbert_ce_default_activation_function="torch.nn.modules.linear.Identity")
    assert_allclose(scores(jz.load(ranker), "why", TEXTS), reference_logits(ranker, "why", TEXTS), atol=1e-5)


@pytest.mark.parametrize(("family", "quant"), [("bert", "none"), ("bert", "q8"), ("qwen3", "none")])
def test_a_vector_keeps_its_bits_beside_any_neighbours(made, family, quant, monkeypatch):
    monkeypatch.setattr(embedding_model, "CPU_TOKENS", 32)  # so there are several runs, and the plan has to grow
    model = jz.load(made(family), quant=quant)
    alone = np.concatenate([model.embed(text, truncate=True) for text in TEXTS])
    order = np.random.default_rng(0).integers(len(TEXTS), size=30)
    assert_array_equal(model.embed([TEXTS[index] for index in order], truncate=True), alone[order])
    monkeypatch.setattr(embedding_model, "CPU_TOKENS", 999)
    assert_array_equal(jz.load(made(family), quant=quant).embed(TEXTS * 3, truncate=True), np.tile(alone, (3, 1)))
    cosines = np.vecdot(alone, jz.load(made(family)).embed(TEXTS, truncate=True))
    assert cosines.min() > 0.999 and (cosines.min() < 0.999999) == (quant == "q8")


@given(st.lists(st.integers(1, 40)), st.integers(1, 60))
def test_every_text_is_in_one_run_that_has_room_for_it(lengths, room):
    groups = list(shared_out(lengths, room))
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    assert all(len(group) == 1 or sum(lengths[index] for index in group) <= room for group in groups)


def test_every_pooling_can_leave_out_the_prompt(bert):
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    write_modules(bert, "Transformer", "Pooling", pooling_mode=modes, include_prompt=False)
    write_json(bert / "config_sentence_transformers.json", {"prompts": {"query": "why do "}})
    (states,) = reference_states(bert, ["why do the pond freeze"])
    kept = states[3:]
    weighted = np.average(kept, 0, weights=[4, 5, 6, 7])
    expected = np.concatenate([kept[0], kept.max(0), kept.mean(0), kept.sum(0) / 2, weighted, kept[-1]])
    assert_allclose(jz.load(bert).embed("the pond freeze", kind="query")[0], expected, atol=2e-5)


def test_prompts_are_chosen_by_kind(bert):
    plain = jz.load(bert).embed(["why ice", "the ice", "do ice", "ice"])
    prompts = {"query": "why ", "passage": "the ", "other": "do "}
    write_json(bert / "config_sentence_transformers.json", {"prompts": prompts, "default_prompt_name": "other"})
    model = jz.load(bert)
    choices = [{"kind": "query"}, {"kind": "document"}, {}, {"prefix": ""}]
    assert_array_equal(np.concatenate([model.embed("ice", **choice) for choice in choices]), plain)


def test_shortened_vectors_have_a_length_of_one(made):
    for family, centres in (("bert", False), ("nomic_bert", True)):
        model = jz.load(made(family))
        whole = model.embed(TEXTS[:2])
        expected = unit((whole - centres * whole.mean(1, keepdims=True))[:, :10])
        assert_allclose(model.embed(TEXTS[:2], dimensions=10), expected, atol=1e-6)
    with pytest.raises(UsageError, match="at most 128"):
        model.embed("a", dimensions=129)


def test_the_limit_and_lower_case_come_from_the_files(bert):
    expected = jz.load(bert).embed("ice ice pond")
    edit_json(bert / "tokenizer_config.json", do_lower_case=False)
    write_json(bert / "sentence_bert_config.json", {"max_seq_length": 5, "do_lower_case": True})
    model = jz.load(bert)
    assert_array_equal(model.embed("Ice ICE pond"), expected)
    assert_array_equal(model.embed("ice ice " + "pond " * 20_000, truncate=True), expected)
    with pytest.raises(UsageError, match="Text 2 is longer than the 5 tokens.*`truncate`"):
        model.embed(["ice", "ice ice ice ice"])


def test_old_names_and_a_bare_folder_are_read(bert):
    expected = jz.load(bert).embed(TEXTS[:2])
    older = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}

    def rename(weights):
        for name in list(weights):
            ending = ".".join(name.split(".")[-2:])
            weights["bert." + name.replace(ending, older.get(ending, ending))] = weights.pop(name)

    edit_weights(bert / "model.safetensors", rename)
    (bert / "modules.json").unlink()
    vectors = jz.load(bert).embed(TEXTS[:2])
    assert_allclose(unit(vectors), expected, atol=1e-6)
    assert np.linalg.norm(vectors[0]) > 2


def test_the_calls_take_any_series_of_strings(bert, ranker):
    model = jz.load(bert)
    assert model.embed([]).shape == (0, 128) and model.embed(iter(["a", "b"])).dtype == np.float32
    assert jz.load(ranker).rank("why", []) == []
    for wrong in (None, b"a", [1], {"a": "b"}, ["\ud800"]):
        with pytest.raises(UsageError):
            model.embed(wrong)
