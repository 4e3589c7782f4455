"""The one tokenizer loader. It reads all of a tokenizer's files as transformers does, or refuses by name."""

import json
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from posixpath import join
from typing import TYPE_CHECKING, Any

import tokenizers
from tokenizers import AddedToken, models, processors

from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.tokenizers import packed
from jiuzhang_cli.checkpoints.tokenizers.settings import STANDARD_NAMES, Settings, Token, read_settings
from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer
from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.families.registry import model_type, resolve
from jiuzhang_cli.models.config import Config

if TYPE_CHECKING:
    from jiuzhang_cli.checkpoints.tokenizers.rules import TokenizerClass

PLAIN_BPE = {
    "dropout": None,
    "unk_token": None,
    "end_of_word_suffix": None,
    "fuse_unk": False,
    "byte_fallback": False,
    "ignore_merges": False,
}
# A smaller vocabulary is parsed as quickly as a packed one is opened.
FEWEST_PACKED_TOKENS = 8000


def has_tokenizer(source: Source, folder: str = "") -> bool:
    return any(source.find(join(folder, file)) for file in ("tokenizer.json", "vocab.json"))


def load_tokenizer(source: Source, folder: str = "", class_name: str | None = None) -> Tokenizer:
    """Load the tokenizer in one of a model's folders.

    `class_name` is for a pipeline that fixes its tokenizer's class.
    """
    if not has_tokenizer(source, folder):
        raise source.lacks(join(folder, "tokenizer.json"))
    if embedded := source.embedded_tokenizer():
        return embedded
    settings = read_settings(source, folder)
    model_config = Config({}, source.name) if folder else source.config("config.json", optional=True)
    other_controls = settings.options.items("chat_control_tokens", str, ())
    tokens = (settings.named, settings.extra, settings.added)
    declared = model_type(model_config.get("model_type", str, ""))
    described = repr((class_name, declared, model_config.values, settings.options.values, tokens))
    cache_file = packed.cache_file([described.encode(), *_vocabulary_files(source, folder)])
    if kept := packed.load(cache_file):
        return Tokenizer(kept.backend(), kept.special_tokens, other_controls, source.name)

    backend, special_tokens = _assemble(source, folder, class_name, settings, model_config)
    is_large = backend.get_vocab_size() >= FEWEST_PACKED_TOKENS
    if is_large and (kept := packed.PackedTokenizer.of(backend, special_tokens)):
        packed.save(kept, cache_file)
    return Tokenizer(backend, special_tokens, other_controls, source.name)


def _vocabulary_files(source: Source, folder: str) -> list[bytes]:
    is_one_file = source.has(join(folder, "tokenizer.json"))
    files = ["tokenizer.json"] if is_one_file else ["vocab.json", "merges.txt"]
    return [source.content(join(folder, file)) for file in files]


def _assemble(
    source: Source, folder: str, class_name: str | None, settings: Settings, model_config: Config
) -> tuple[Any, dict[str, str]]:
    """Build a `tokenizers.Tokenizer`, and find the spellings of `bos_token` and the like."""
    from jiuzhang_cli.checkpoints.tokenizers.rules import choose_class, class_named  # a packed one needs neither

    stored = _read_tokenizer_json(source, folder)
    is_byte_level = stored is not None and _is_byte_level(stored)
    kind = class_named(class_name or choose_class(settings.options, model_config, is_byte_level))
    if stored is None and not kind.reads_vocab_json:
        raise settings.options.fault("its tokenizer_class needs a tokenizer.json, and there is only a vocab.json")

    added = _added_tokens(settings, stored)
    named = _named_tokens(settings, kind, stored)
    backend = stored
    if kind.set_text_rules is not None:
        backend = _bare_backend(source, folder, stored, kind, named)
        kind.set_text_rules(backend, settings.options)

    # Some files carry settings left over from training, which would cut or pad a prompt.
    backend.no_truncation()
    backend.no_padding()
    _add_tokens(backend, added, named, settings.extra)
    if kind.resets_special_tokens:
        backend.add_tokens([AddedToken(str(token), special=True) for token in [*named.values(), *settings.extra]])
    backend.encode_special_tokens = settings.options.get("split_special_tokens", bool, False)

    special_tokens = {name: str(token) for name, token in named.items()}
    if kind.pair_frame:
        frame_texts(backend, special_tokens, kind.pair_frame, settings.options)
    elif kind.always_adds:
        surround_texts(backend, special_tokens, kind.always_adds)
    elif stored is None:  # with a tokenizer.json, its post-processor alone says what is added
        wanted = [name for name in ("bos_token", "eos_token") if settings.options.get(f"add_{name}", bool, False)]
        surround_texts(backend, special_tokens, tuple(wanted))

    _refuse_unsupported_options(settings.options, model_config, backend)
    return backend, special_tokens


@contextmanager
def _reading(source: Source, files: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"{source.name}/{files} is damaged ({error}). Fetch it again.") from error


def _read_tokenizer_json(source: Source, folder: str) -> Any:
    """Parse any tokenizer.json as a `tokenizers.Tokenizer`. That is most of the time that loading takes."""
    file = join(folder, "tokenizer.json")
    if not source.has(file):
        return None
    content = source.content(file)
    with _reading(source, file):
        return tokenizers.Tokenizer.from_buffer(content.removeprefix(BOM_UTF8))


def _is_byte_level(stored: Any) -> bool:
    return "ByteLevel" in repr([stored.normalizer, stored.pre_tokenizer, stored.post_processor, stored.decoder])


def _added_tokens(settings: Settings, stored: Any) -> list[Token]:
    by_id = settings.added
    if stored is not None and not settings.lists_every_added_token:
        by_id = by_id | stored.get_added_tokens_decoder()
    return [by_id[index] for index in sorted(by_id)]


def _named_tokens(settings: Settings, kind: "TokenizerClass", stored: Any) -> dict[str, Token]:
    """Collect `bos_token` and the like, in the order in which any that the vocabulary lacks are given ids."""
    named: dict[str, Token | None] = dict.fromkeys(STANDARD_NAMES)
    if stored is not None and stored.padding:
        named["pad_token"] = stored.padding["pad_token"]
    named |= kind.default_tokens
    named |= settings.named
    return {name: token for name, token in named.items() if token is not None}


def _bare_backend(source: Source, folder: str, stored: Any, kind: "TokenizerClass", named: Mapping[str, Token]) -> Any:
    """Build a `tokenizers.Tokenizer` with only the files' vocabulary, merges and post-processor."""
    if stored is None:
        vocabulary, merges = (source.text(join(folder, file)) for file in ("vocab.json", "merges.txt"))
        lines = [line for line in merges.split("\n") if line and not line.startswith("#version")]
        pairs: list[Any] = [tuple(line.split(" ")) for line in lines]
        with _reading(source, join(folder, "vocab.json or merges.txt")):
            model = models.BPE(json.loads(vocabulary), pairs)
    else:
        model = stored.model
        if type(model).__name__ != kind.model or (kind.model == "BPE" and model.continuing_subword_prefix):
            file = join(source.name, folder, "tokenizer.json")
            raise ModelError(f"{file} does not hold the plain {kind.model} model that its tokenizer_class needs.")

    for option, value in {**(PLAIN_BPE if kind.model == "BPE" else {}), **kind.model_options}.items():
        setattr(model, option, value)
    if kind.has_unknown_token:
        model.unk_token = str(named.get("unk_token"))
    backend = tokenizers.Tokenizer(model)
    if stored is not None:
        backend.post_processor = stored.post_processor
    if kind.model == "Unigram":  # whose class takes a table of characters from it
        backend.normalizer = stored.normalizer
    return backend


def _add_tokens(backend: Any, added: list[Token], named: Mapping[str, Token], extra: list[Token]) -> None:
    """Add the tokens. A known one takes the new flags. Any other gets the next free id, whatever id its file gave."""
    tokens = list(added)
    known = {str(token) for token in [*backend.get_added_tokens_decoder().values(), *added]}
    for token in [*named.values(), *extra]:
        if str(token) not in known:
            tokens.append(AddedToken(token, special=True) if isinstance(token, str) else token)

    named_spellings = {str(token) for token in named.values()}
    for token in tokens:
        if token.content in named_spellings:
            token.special = True
    backend.add_tokens(tokens)


def surround_texts(backend: Any, special_tokens: Mapping[str, str], names: tuple[str, ...]) -> None:
    """Have `bos_token` put before every text and `eos_token` after it, if they are among `names`."""
    ids = {name: backend.token_to_id(special_tokens[name]) for name in names if special_tokens.get(name)}
    layout = [part for part in ("bos_token", "$A", "eos_token") if part == "$A" or part in ids]
    backend.post_processor = processors.TemplateProcessing(single=layout, special_tokens=list(ids.items()))


def frame_texts(backend: Any, special_tokens: Mapping[str, str], pair_frame: str, origin: Config) -> None:
    """Have an encoder's marks put around every pair of texts. A lone text gets those on either side of the first."""
    pair = pair_frame.split()
    names = {part.partition(":")[0] for part in pair if not part.startswith("$")}
    if lacking := sorted(names - set(special_tokens)):
        raise origin.fault(f"texts must be given a {lacking[0]}, and the tokenizer names none")
    ids = [(name, backend.token_to_id(special_tokens[name])) for name in sorted(names)]
    backend.post_processor = processors.TemplateProcessing(single=pair[:3], pair=pair, special_tokens=ids)


def _refuse_unsupported_options(options: Config, model_config: Config, backend: Any) -> None:
    options.insist(fast_tokenizer_files=[], init_inputs=[])
    kind = model_type(model_config.get("model_type", str, ""))
    if kind.check_tokenizer:
        resolve(kind.check_tokenizer)(options, backend.get_vocab_size())
    # The clean-up takes back spaces that a streamed answer has already printed. transformers skips it for BPE.
    forces_clean_up = options.values.get("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output")
    is_only_read = kind.encoder and not kind.text
    if (forces_clean_up or not isinstance(backend.model, models.BPE)) and not is_only_read:
        options.insist(clean_up_tokenization_spaces=False)
