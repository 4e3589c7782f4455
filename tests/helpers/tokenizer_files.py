"""Small tokenizers in the styles that publishers ship."""

import json
from functools import cache

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

CORPUS = ["system user assistant Why do ponds freeze from the top? a red apple 1234 it's  two\n\nlines <s> </s>"] * 2
CHAT_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
LLAMA_TOKENS = ["<unk>", "<s>", "</s>"]


def write_json(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(values))


def byte_level():
    """Like SmolLM2's, whose file cuts numbers into digits while its class does not."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=CHAT_TOKENS, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), tokenizer.pre_tokenizer])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def llama_2():
    """As Llama 2's was converted: the normaliser puts a space before every run of text. Its merges can spell <s>."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(), pre_tokenizers.Split("<", "merged_with_next")]
    )
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(special_tokens=LLAMA_TOKENS + byte_tokens, show_progress=False)
    trained.train_from_iterator(CORPUS, trainer)
    merges = [tuple(merge) for merge in json.loads(trained.to_str())["model"]["merges"]]

    tokenizer = Tokenizer(models.BPE(trained.get_vocab(), merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.add_special_tokens(LLAMA_TOKENS)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    joining = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(joining)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def unigram():
    """Its control tokens are also its likeliest words, and it has no byte tokens."""
    letters = sorted(set(CORPUS[0].replace(" ", "▁")))
    words = [(token, 0.0) for token in LLAMA_TOKENS] + [(word, -3.0) for word in ["▁ponds", "▁the", *letters]]
    tokenizer = Tokenizer(models.Unigram(words, unk_id=0))
    tokenizer.add_special_tokens(LLAMA_TOKENS)
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    return tokenizer


@cache
def _serialised(style):
    return style().to_str()


def write(folder, style, **options):
    """tokenizer.json in this style, and a tokenizer_config.json with these options."""
    write_json(folder / "tokenizer.json", json.loads(_serialised(style)))
    write_json(folder / "tokenizer_config.json", options)
    return folder


def as_vocabulary_and_merges(folder):
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
