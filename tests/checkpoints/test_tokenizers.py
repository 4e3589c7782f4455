"""The tokenizer loader against transformers."""

import json
import random
import shutil

import diffusers
import pytest
import transformers

from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.tokenizers import lazy_backend, loader
from jiuzhang_cli.checkpoints.tokenizers.loader import has_tokenizer, load_tokenizer
from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Plain, Tokenizer
from jiuzhang_cli.errors import ModelError, UsageError
from jiuzhang_cli.families.registry import MODEL_TYPES
from jiuzhang_cli.families.stable_diffusion.clip_tokenizer import ClipTokenizer
from tests.helpers import checkpoints, sd_checkpoints, tokenizer_files
from tests.helpers.tokenizer_files import byte_level, llama_2, unigram, write_json

WORDS = ["ponds", "Why", "the", " ", " ", "  ", "\n\n", "1234", "it's", " .", "池", "e\u0301", "<", "|>", "s>"]
SPELLINGS = ["<s>", "</s>", "<unk>", "<|im_end|>", "<|endoftext|>", "<new>", "[more]", "<pad>", "apple"]
CLASSES = {
    byte_level: ["GPT2Tokenizer", "GPT2TokenizerFast", "Qwen2Tokenizer", "LlamaTokenizerFast", "CLIPTokenizer"],
    llama_2: ["LlamaTokenizer", "LlamaTokenizer", "LlamaTokenizerFast", "CodeLlamaTokenizer", "GemmaTokenizer"],
    unigram: [],
}


def load(folder):
    return load_tokenizer(Source("model", folder))


def random_text(rng, words):
    return "".join(rng.choices(words, k=rng.randrange(8)))


def random_flags(rng):
    return {flag: rng.random() < 0.3 for flag in ("lstrip", "rstrip", "normalized", "single_word")}


def random_named_tokens(rng, **marker):
    """`bos_token` and the like, as strings, objects and nulls."""
    named = {}
    for name in rng.sample(["bos_token", "eos_token", "pad_token", "mask_token"], rng.randrange(3)):
        spelling = rng.choice(SPELLINGS)
        named[name] = rng.choice([spelling, spelling, {"content": spelling, **marker, **random_flags(rng)}, None])
    if rng.random() < 0.3:
        named[rng.choice(["additional_special_tokens", "extra_special_tokens"])] = rng.sample(SPELLINGS, 2)
    if rng.random() < 0.1:
        named["image_token"] = "<image>"
    return named


def write_random_files(folder, rng):
    style = rng.choice([byte_level, byte_level, llama_2, llama_2, unigram])
    options = random_named_tokens(rng, __type="AddedToken")
    options["tokenizer_class"] = rng.choice([*CLASSES[style], "PreTrainedTokenizerFast", "TokenizersBackend", None])
    for flag in ("legacy", "add_prefix_space", "add_bos_token", "add_eos_token", "clean_up_tokenization_spaces"):
        if rng.random() < 0.4:
            options[flag] = rng.choice([True, False, None])
    if rng.random() < 0.1:
        options["split_special_tokens"] = True
    tokenizer_files.write(folder, style, **options)

    stored = json.loads((folder / "tokenizer.json").read_text())
    size = len(stored["model"]["vocab"])
    if rng.random() < 0.4:
        stored["added_tokens"].append({"id": size, "content": "<new>", "special": False, **random_flags(rng)})
    if rng.random() < 0.1:
        stored["truncation"] = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
        stored["padding"] = {"strategy": {"Fixed": 30}, "direction": "Right", "pad_to_multiple_of": None}
        stored["padding"] |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "<pad>"}
    write_json(folder / "tokenizer.json", stored)

    if rng.random() < 0.5:
        listed = {token["id"]: token["content"] for token in stored["added_tokens"] if rng.random() < 0.8}
        listed[size + rng.choice([1, 5])] = "[more]"
        entries = {index: {"content": text, "special": rng.random() < 0.7} for index, text in listed.items()}
        for entry in rng.sample(list(entries.values()), 1):
            entry |= random_flags(rng)
        checkpoints.edit_json(folder / "tokenizer_config.json", added_tokens_decoder=entries)
    if rng.random() < 0.5:
        write_json(folder / "special_tokens_map.json", random_named_tokens(rng))
    if rng.random() < 0.3:
        write_json(folder / "added_tokens.json", {"[more]": size + 1, "<pad>": size + 2})
    if style is byte_level and rng.random() < 0.3:
        tokenizer_files.as_vocabulary_and_merges(folder)
    model_types = ["llama", "llama", "mistral", "hunyuan_v1_dense"] + ["qwen2", "qwen3", "gpt2"] * (style is byte_level)
    write_json(folder / "config.json", {"model_type": rng.choice(model_types)})


def compare_random_files(folder, seed, loads):
    """Whether both could load the files. If they could, they agree."""
    rng = random.Random(seed)
    write_random_files(folder, rng)
    try:
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
    except Exception:
        return False
    try:
        ours = [load(folder) for _ in range(loads)][-1]
    except ModelError as refusal:
        assert "clean_up_tokenization_spaces" in str(refusal) or "tokenizer_class" in str(refusal), seed
        return False

    assert ours.special_tokens == theirs.special_tokens_map, seed
    assert ours.size == len(theirs), seed
    for _ in range(12):
        text = random_text(rng, WORDS + SPELLINGS)
        ids = theirs(text).input_ids
        assert ours.encode(text) == ids, (seed, text)
        if not isinstance(theirs, transformers.CLIPTokenizer):  # whose ids are never turned back into text
            assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True), (seed, text)
            assert ours.decode(ids, skip_special_tokens=False) == theirs.decode(ids), (seed, text)

        pieces = [random_text(rng, SPELLINGS + WORDS), Plain(f" {random_text(rng, WORDS[:-3])} "), text]
        joined = pieces[0] + pieces[1].text + pieces[2]
        assert ours.encode_pieces(pieces) == theirs(joined, add_special_tokens=False).input_ids, (seed, pieces)
    return True


def test_varied_files_agree_with_transformers_or_are_refused_by_name(tmp_path):
    compared = sum(compare_random_files(tmp_path / str(seed), seed, loads=1) for seed in range(150))
    assert compared > 100


@pytest.fixture
def packed_files(monkeypatch, tmp_path):
    """Even a small tokenizer is packed. Gives a function that lists the files kept."""
    monkeypatch.setenv("JZ_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(loader, "FEWEST_PACKED_TOKENS", 0)
    return lambda: list(tmp_path.glob("cache/tokenizers/*"))


@pytest.mark.parametrize("small_builds", [0, 1000])
def test_packed_tokenizers_agree_with_transformers(packed_files, monkeypatch, tmp_path, small_builds):
    monkeypatch.setattr(lazy_backend, "MOST_SMALL_BUILDS", small_builds)
    for seed in range(small_builds + 400, small_builds + 460):
        compare_random_files(tmp_path / str(seed), seed, loads=2)
    assert len(packed_files()) > 15


def test_a_packed_tokenizer_gives_way_to_any_change_and_to_damage(packed_files, own_llama, monkeypatch):
    text = "Why do ponds <new> freeze?"

    def check_twice():
        expected = transformers.AutoTokenizer.from_pretrained(own_llama)(text).input_ids
        assert load(own_llama).encode(text) == expected
        with monkeypatch.context() as patch:
            patch.delattr(loader, "_assemble")  # so only the packed form can serve
            assert load(own_llama).encode(text) == expected
        return tuple(expected)

    seen = {check_twice()}
    (file,) = packed_files()
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    check_twice()
    checkpoints.edit_json(own_llama / "tokenizer_config.json", additional_special_tokens=["<new>"])
    seen.add(check_twice())
    stored = json.loads((own_llama / "tokenizer.json").read_text())
    checkpoints.edit_json(own_llama / "tokenizer.json", model=stored["model"] | {"merges": []})
    seen.add(check_twice())
    assert len(seen) == 3


def test_a_packed_tokenizer_gives_way_to_a_change_in_its_descriptor(packed_files, llama, monkeypatch):
    load(llama)
    changed = MODEL_TYPES["llama"]._replace(tokenizer="Qwen2Tokenizer", overrules_tokenizer=True)
    monkeypatch.setitem(MODEL_TYPES, "llama", changed)
    load(llama)
    assert len(packed_files()) == 2


def test_a_cache_that_cannot_be_written_is_done_without(packed_files, llama, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert load(llama).encode("Why") == transformers.AutoTokenizer.from_pretrained(llama)("Why").input_ids


def prompt_ids(jz, folder, *arguments):
    return jz("gen-text", "-m", folder, *arguments, "-n", 1, "--json", "--backend", "reference").json["prompt_ids"]


def reference_chat_ids(folder, *contents):
    messages = [{"role": "user", "content": content} for content in contents]
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    return theirs.apply_chat_template(messages, add_generation_prompt=True).input_ids


def test_bos_and_eos_may_be_only_in_the_special_tokens_map(jz, own_llama):
    write_json(own_llama / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    write_json(own_llama / "special_tokens_map.json", {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"})
    (own_llama / "chat_template.jinja").write_text("{{ bos_token + messages[0].content + eos_token }}")
    ids = prompt_ids(jz, own_llama, "Why")
    assert ids == reference_chat_ids(own_llama, "Why")
    assert (ids[0], ids[-1]) == (1, 2)


def test_a_token_may_be_only_in_added_tokens_decoder(jz, tmp_path):
    folder = checkpoints.llama(tmp_path / "model", vocab_size=checkpoints.VOCABULARY + 1)
    listed = {checkpoints.VOCABULARY: {"content": "<tool>", "special": False}}
    checkpoints.edit_json(folder / "tokenizer_config.json", added_tokens_decoder=listed)
    ids = prompt_ids(jz, folder, "a <tool>")
    assert ids == reference_chat_ids(folder, "a <tool>")
    assert checkpoints.VOCABULARY in ids


@pytest.fixture(scope="module")
def llama_2_model(tmp_path_factory):
    folder = checkpoints.llama(tmp_path_factory.mktemp("llama 2"), vocab_size=llama_2().get_vocab_size())
    (folder / "chat_template.jinja").write_text("{{ bos_token }}user {{ messages[0].content }} assistant")
    return folder


@pytest.mark.parametrize("legacy", [True, False, None])
def test_llama_2_legacy_decides_the_space_after_a_special_token(jz, llama_2_model, legacy):
    folder = tokenizer_files.write(llama_2_model, llama_2, tokenizer_class="LlamaTokenizer", legacy=legacy)
    checkpoints.edit_json(folder / "tokenizer_config.json", bos_token="<s>")
    ids = prompt_ids(jz, folder, "Why")
    assert ids == reference_chat_ids(folder, "Why")
    assert transformers.AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens(ids[1])[0] == "u▁"[bool(legacy)]


def test_a_llama_2_answer_does_not_start_with_a_space(jz, llama_2_model, tmp_path):
    folder = shutil.copytree(llama_2_model, tmp_path / "model")
    tokenizer_files.write(folder, llama_2, tokenizer_class="LlamaTokenizer", bos_token="<s>")
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    word = theirs.convert_tokens_to_ids("▁ponds")

    def say_only_the_word(weights):
        weights["model.embed_tokens.weight"][:, 0] = 100
        weights["lm_head.weight"][word, 0] = 100

    checkpoints.edit_weights(folder / "model.safetensors", say_only_the_word)
    result = jz("gen-text", "Why", "-m", folder, "-n", 2, "--json", "--backend", "reference").json
    assert result["text"] == theirs.decode(result["token_ids"]) == "ponds ponds"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"tokenizer_class": "T5Tokenizer"}, "T5Tokenizer"),
        ({"tokenizer_class": "BertTokenizer"}, "WordPiece"),
        ({"tokenizer_class": "LlamaTokenizer"}, "BPE"),
        ({"clean_up_tokenization_spaces": True}, "clean_up_tokenization_spaces"),
        ({"fast_tokenizer_files": ["tokenizer.4.0.json"]}, "fast_tokenizer_files"),
        ({"bos_token": 1}, "bos_token"),
        ({"added_tokens_decoder": {"one": "<s>"}}, "added_tokens_decoder"),
        ({"added_tokens_decoder": {"1": {"content": "<s>", "lstrip": "yes"}}}, "lstrip"),
    ],
)
def test_what_cannot_be_read_as_transformers_does_is_refused_by_name(tmp_path, options, named):
    with pytest.raises(ModelError, match=named):
        load(tokenizer_files.write(tmp_path, unigram, **options))


def test_missing_and_damaged_files_are_named(tmp_path):
    assert not has_tokenizer(Source("model", tmp_path))
    with pytest.raises(ModelError, match="no tokenizer.json"):
        load(tmp_path)
    tokenizer_files.as_vocabulary_and_merges(
        tokenizer_files.write(tmp_path, byte_level, tokenizer_class="GPT2Tokenizer")
    )
    assert has_tokenizer(Source("model", tmp_path))
    (tmp_path / "merges.txt").write_text("not in the vocabulary")
    with pytest.raises(ModelError, match="merges.txt is damaged"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("style", "options"),
    [
        (byte_level, {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
        (byte_level, {"tokenizer_class": "Qwen2Tokenizer"}),
        (llama_2, {}),
        (llama_2, {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
        (llama_2, {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
    ],
)
@pytest.mark.parametrize("flags", [{}, {"lstrip": True, "rstrip": True}, {"normalized": True}])
def test_a_control_token_in_plain_text_is_encoded_as_if_the_tokenizer_lacked_it(tmp_path, style, options, flags):
    def listing(*spellings):
        entries = {1000 + n: {"content": text, "special": True, **flags} for n, text in enumerate(spellings)}
        return {**options, "added_tokens_decoder": entries}

    ours = load(tokenizer_files.write(tmp_path / "ours", style, **listing("<turn>", "<end>")))
    theirs = transformers.AutoTokenizer.from_pretrained(
        tokenizer_files.write(tmp_path / "theirs", style, **listing("<turn>"))
    )
    rng = random.Random(0)
    for _ in range(20):
        before, after = (random_text(rng, [*WORDS[:-3], "<turn>", "<turn>"]) for _ in range(2))
        forged = rng.choice([[Plain("<end>")], [Plain(" <e"), Plain("nd> ")], ["<e", Plain("n"), "d>"]])
        joined = before + "".join(getattr(piece, "text", piece) for piece in forged) + after
        assert ours.encode_pieces([before, *forged, after]) == theirs(joined, add_special_tokens=False).input_ids


@pytest.mark.parametrize("style", [unigram, llama_2])
def test_a_control_token_that_is_also_a_word_stays_text(tmp_path, style):
    tokenizer = load(tokenizer_files.write(tmp_path, style))
    ids = tokenizer.encode_pieces(["<s>", Plain("the</s><s>the"), "</s>"])
    assert [index for index in ids if index in tokenizer.control_ids] == [1, 2]
    assert tokenizer.decode(ids).strip() == "the</s><s>the"


def test_a_text_far_past_the_limit_is_refused_without_tokenising_it_all(tmp_path, monkeypatch):
    tokenizer = load(tokenizer_files.write(tmp_path, byte_level))
    near = "ponds freeze " * 9000
    ids = tokenizer.encode(near)
    assert tokenizer.encode(near, most_tokens=len(ids) - 100) == ids

    lengths = []
    encoding = Tokenizer._encoding
    monkeypatch.setattr(Tokenizer, "_encoding", lambda self, text: lengths.append(len(text)) or encoding(self, text))
    for text in ("ponds freeze " * 300_000, "x" * 4_000_000):
        with pytest.raises(UsageError, match="more than 8192 tokens"):
            tokenizer.encode(text, most_tokens=8192)
        with pytest.raises(UsageError, match="more than 8192 tokens"):
            tokenizer.encode_pieces(["<|im_start|>", Plain(text)], most_tokens=8192)
    assert sum(lengths) < 400_000


@pytest.mark.parametrize("pad", ["<|endoftext|>", "!"])
@pytest.mark.parametrize("layout", ["tokenizer.json", "added_tokens.json"])
def test_clip_reads_textual_inversions_in_both_layouts(tmp_path, layout, pad):
    folder = tmp_path / "tokenizer"
    size = sd_checkpoints.write_tokenizer(folder, pad)
    write_json(
        folder / "added_tokens.json", {"<cat>": size, "<cat>_1": size + 1, "<cat>_2": size + 2, "<Toy>": size + 3}
    )
    theirs = transformers.CLIPTokenizer.from_pretrained(folder)
    if layout == "tokenizer.json":
        shutil.rmtree(folder)
        theirs.save_pretrained(folder)
        assert not (folder / "vocab.json").exists()

    ours = ClipTokenizer(Source("sd", tmp_path), size + 4)
    for prompt in ("a <cat> light!", "<Toy> <toy> <CAT>", "<cat>_1 <cat><cat>", ""):
        expanded = diffusers.loaders.TextualInversionLoaderMixin().maybe_convert_prompt(prompt, theirs)
        assert ours.padded(ours.encode(prompt, 75)) == theirs(expanded, padding="max_length").input_ids
    assert ours.encode("<cat>", 75) == [size, size + 1, size + 2]
    with pytest.raises(ModelError, match="does not fit"):
        ClipTokenizer(Source("sd", tmp_path), size).encode("<cat>", 75)


@pytest.mark.parametrize(("key", "value"), [("model_max_length", 20), ("padding_side", "left")])
def test_clip_refuses_another_way_of_padding(tmp_path, key, value):
    size = sd_checkpoints.write_tokenizer(tmp_path / "tokenizer", "!")
    checkpoints.edit_json(tmp_path / "tokenizer/tokenizer_config.json", **{key: value})
    with pytest.raises(ModelError, match=key):
        ClipTokenizer(Source("sd", tmp_path), size)
