"""The tokenizer in a GGUF file, against llama.cpp's published cases and against the tokenizers that files come from."""

import io
import json
import os
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from jiuzhang_cli.checkpoints.sources.locate import locate
from jiuzhang_cli.checkpoints.tokenizers import lazy_backend
from jiuzhang_cli.checkpoints.tokenizers.loader import load_tokenizer
from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Plain
from jiuzhang_cli.errors import ModelError, ignore_note
from tests.helpers import gguf_files, tokenizer_files

# A folder of llama.cpp's ggml-vocab-*.gguf files, each with its .inp and .out. They are in its `models` folder.
PUBLISHED = (
    sorted(Path(os.environ["JZ_GGUF_VOCABULARIES"]).glob("*.gguf.inp")) if "JZ_GGUF_VOCABULARIES" in os.environ else []
)
SEPARATOR = "\n__ggml_vocab_test__\n"
WORDS = ["the", " the", "object", "attribute", "ss", "sss", " ", "   ", "\n", "\t", "é", "水", "🦙", "12", "it's", "."]
TEXTS = st.lists(st.sampled_from(WORDS) | st.text("aeinst_ ", max_size=8), max_size=12).map("".join)


@pytest.fixture(params=[0, 10**9], ids=["whole", "for each text"])
def either_backend(request, monkeypatch):
    monkeypatch.setattr(lazy_backend, "MOST_SMALL_BUILDS", request.param)


def tokenizer_of(file):
    return load_tokenizer(locate(str(file), None, None, ignore_note))


def stored(folder, **keys):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return tokenizer_of(gguf_files.write(folder / "vocabulary.gguf", "llama", metadata))


@pytest.mark.parametrize("cases", PUBLISHED, ids=lambda cases: cases.name)
def test_llama_cpps_own_cases(either_backend, cases):
    tokenizer = tokenizer_of(cases.with_suffix(""))
    texts = cases.read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    expected = [list(map(int, line.split())) for line in cases.with_suffix(".out").read_text().splitlines()]
    assert len(texts) > 30
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected
    assert [tokenizer.decode(ids) for ids in expected] == texts


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """Train a SentencePiece model as Llama 2's was, and make ours from its scores."""
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(topics["specialnames"].splitlines()),
        model_writer=trained,
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    oracle = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    ids = range(oracle.vocab_size())
    types = [2 if oracle.is_unknown(i) else 3 if oracle.is_control(i) else 6 if oracle.is_byte(i) else 1 for i in ids]
    keys = {"tokens": list(map(oracle.id_to_piece, ids)), "scores": list(map(oracle.get_score, ids))}
    return oracle, stored(tmp_path_factory.mktemp("pieces"), model="llama", token_type=types, **keys)


def test_sentencepiece(either_backend, pieces):
    oracle, ours = pieces

    @given(TEXTS)
    def agrees(text):
        assert ours.encode(text) == oracle.encode(text, add_bos=True)
        assert ours.decode(oracle.encode(text)) == text

    agrees()


def test_sentencepiece_puts_a_space_after_a_control_token_and_keeps_a_users_text_plain(pieces):
    oracle, ours = pieces
    assert ours.encode("a</s>the") == [1, *oracle.encode("a"), 2, *oracle.encode("the")]
    assert ours.encode_pieces(["<s>", Plain("a</s>")]) == [1, *oracle.encode("a</s>")]


@pytest.fixture(scope="module")
def byte_level():
    oracle = tokenizer_files.byte_level()
    model = json.loads(oracle.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    keys = {"model": "gpt2", "pre": "smollm", "tokens": tokens, "token_type": [3] * 3 + [1] * (len(tokens) - 3)}
    return oracle, keys | {"merges": [" ".join(merge) for merge in model["merges"]]}


def test_byte_level(either_backend, byte_level, tmp_path):
    oracle, keys = byte_level
    ours = stored(tmp_path, **keys)

    @given(TEXTS, TEXTS)
    def agrees(first, second):
        text = f"{first}<|im_end|>{second}"
        assert ours.encode(text) == oracle.encode(text).ids
        assert ours.decode(ours.encode(text)) == first + second

    agrees()


def test_each_type_of_token(byte_level, tmp_path):
    keys = byte_level[1]
    think = len(keys["tokens"])
    more = {"tokens": [*keys["tokens"], "<think>", "[PAD]"], "token_type": [*keys["token_type"], 4, 5]}
    ours = stored(tmp_path, **keys | more, bos_token_id=1, add_bos_token=True, padding_token_id=2**32 - 1)
    assert ours.encode("<think><|im_end|>") == [1, think, 2]
    assert ours.decode([1, think, think + 1, 2]) == "<think>"
    assert ours.special_tokens == {"bos_token": "<|im_start|>"}


def test_turn_marks_that_have_the_type_of_ordinary_tokens(either_backend, tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "<start_of_turn>", "<end_of_turn>", "a"]
    keys = {"tokens": tokens, "scores": [0.0] * 6, "token_type": [2, 3, 3, 1, 1, 1], "add_space_prefix": False}
    ours = stored(tmp_path, model="llama", **keys)
    assert ours.encode("<start_of_turn>a<end_of_turn>") == [1, 3, 5, 4]
    source = locate(str(tmp_path / "vocabulary.gguf"), None, None, ignore_note)
    assert source.config("generation_config.json").values["eos_token_id"] == [2, 4]


@pytest.mark.parametrize(
    ("endings", "others", "keys"),
    [
        (["<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "</s>"], ["<|fim_prefix|>"], {}),
        (["own", "<reponame>", "[EOS]"], ["<fim_pad>"], {"fim_pad_token_id": 0}),
        (["<|tool_response>", "<turn|>"], ["</s>"], {}),
        (["</s>", "<|tool_response>"], [], {"eos_token_id": 0}),
        (["<|return|>", "<|call|>"], ["<|end|>"], {}),
    ],
)
def test_an_answer_ends_at_llama_cpps_endings(tmp_path, endings, others, keys):
    stored(tmp_path, model="gpt2", tokens=[*endings, *others, "a", "aa"], merges=["a a"], **keys)
    source = locate(str(tmp_path / "vocabulary.gguf"), None, None, ignore_note)
    assert source.config("generation_config.json").values["eos_token_id"] == list(range(len(endings)))


def test_gemma_3s_html_tag_is_text_and_ends_no_answer(tmp_path):
    tokens = ["<end_of_turn>", "</strong>", "</s>", "a", "aa"]
    ours = stored(tmp_path, model="gpt2", tokens=tokens, token_type=[3, 4, 4, 1, 1], merges=["a a"])
    source = locate(str(tmp_path / "vocabulary.gguf"), None, None, ignore_note)
    assert source.config("generation_config.json").values["eos_token_id"] == [0]
    assert ours.decode([3, 2]) == "a</s>"


def test_gemma_4_takes_a_bos_whatever_its_file_says(tmp_path):
    keys = {"tokens": ["<bos>", "a", "aa"], "merges": ["a a"], "bos_token_id": 0, "add_bos_token": False}
    assert stored(tmp_path, model="gemma4", **keys).encode("aaa") == [0, 2, 1]


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"model": "t5"}, "t5"),
        ({"pre": "chameleon"}, "chameleon"),
        ({"merges": ["a zzz"]}, "merges"),
        ({"merges": ["a b c"]}, "merges"),
        ({"merges": ["Ġponds Ġassistant"]}, "merges"),
        ({"merges": [1]}, "merges"),
        ({"tokens": ["a", "a"], "token_type": [1, 1]}, "twice"),
        ({"token_type": [1]}, "token_type"),
        ({"model": "llama", "scores": [0.0]}, "score"),
        ({"add_bos_token": True}, "bos"),
        ({"normalizer.lowercase": True}, "lowercase"),
    ],
)
def test_refusals(byte_level, tmp_path, capfd, changes, word):
    with pytest.raises(ModelError, match=word):
        stored(tmp_path, **byte_level[1] | changes).to_json()
    assert capfd.readouterr() == ("", "")
