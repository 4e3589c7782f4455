"""A loaded tokenizer, packed into arrays and kept in the cache folder.

Parsing a tokenizer.json takes longer than reading a short prompt does. The packed form opens in a few milliseconds,
whatever the vocabulary's size, and `LazyBackend` builds from it only what a text needs.
"""

import json
import marshal
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from xxhash import xxh3_128, xxh3_128_digest

from jiuzhang_cli import system
from jiuzhang_cli.checkpoints.tokenizers.lazy_backend import BYTE_TOKENS, LazyBackend
from jiuzhang_cli.checkpoints.tokenizers.token_lists import PackedTokens
from jiuzhang_cli.errors import RunError
from jiuzhang_cli.families.registry import TOKENIZERS, file_of
from jiuzhang_cli.files import write_whole

CHECKSUM_BYTES = 16
BPE_OPTIONS = ("unk_token", "fuse_unk", "byte_fallback", "ignore_merges")


class PackedTokenizer(NamedTuple):
    special_tokens: dict[str, str]
    outline: str  # a tokenizer.json whose vocabulary holds only the added tokens
    bpe_options: dict[str, Any]
    symbols: list[str]  # what a text is cut into before any merge
    model_size: int  # the tokens past this count are added ones, which BPE itself does not know
    tokens: PackedTokens
    merges: np.ndarray  # the ids of each one's left part, right part and result, the most urgent first

    @classmethod
    def of(cls, backend: Any, special_tokens: dict[str, str]) -> "PackedTokenizer | None":
        """Pack a tokenizer, if it is plain BPE with ids that count up, and would read back the same."""
        if not _is_plain_bpe(backend):
            return None
        outline = json.loads(backend.to_str())
        model = outline["model"]
        added = {token["content"]: token["id"] for token in outline["added_tokens"]}
        ids = model["vocab"] | added
        if list(ids.values()) != list(range(backend.get_vocab_size())):
            return None
        merges = [(ids[left], ids[right], ids[left + right]) for left, right in model["merges"]]
        letters = [token for token in model["vocab"] if len(token) == 1]
        outline["model"] = model | {"vocab": added, "merges": []}
        reread = tokenizers.Tokenizer.from_str(json.dumps(outline))
        if _readings(reread, added.values()) != _readings(backend, added.values()):
            return None
        return cls(
            special_tokens=special_tokens,
            outline=json.dumps(outline),
            bpe_options={name: model[name] for name in BPE_OPTIONS if model[name] is not None},
            symbols=[*letters, *BYTE_TOKENS, model["unk_token"] or ""],
            model_size=len(model["vocab"]),
            tokens=PackedTokens.of(list(ids)),
            merges=np.array(merges, np.int32).reshape(-1, 3),
        )

    def backend(self) -> LazyBackend:
        return LazyBackend(self._build, self.tokens, self.symbols)

    def _build(self, ids: dict[str, int]) -> Any:
        """Build a `tokenizers.Tokenizer` for these tokens of the vocabulary, and all the added ones."""
        spellings = {index: token for token, index in ids.items() if index < self.model_size}
        is_known = np.zeros(self.tokens.size(), bool)
        is_known[list(spellings)] = True
        making_known = self.merges[is_known[self.merges[:, 2]]]
        lefts, rights, _ = making_known[is_known[making_known].all(axis=1)].T.tolist()
        merges = [(spellings[left], spellings[right]) for left, right in zip(lefts, rights, strict=True)]
        vocabulary = {token: index for index, token in spellings.items()}
        backend = tokenizers.Tokenizer.from_str(self.outline)
        backend.model = tokenizers.models.BPE(vocabulary, merges, **self.bpe_options)
        return backend


def _is_plain_bpe(backend: Any) -> bool:
    model = backend.model
    if not isinstance(model, tokenizers.models.BPE) or backend.decoder is None or backend.encode_special_tokens:
        return False
    return not (model.dropout or model.continuing_subword_prefix or model.end_of_word_suffix)


def _readings(backend: Any, ids: Iterable[int]) -> list[tuple[str, str]]:
    """List how each id is spelled and decoded, for comparing two tokenizers.

    A token that two files flag differently keeps some of its first flags, which the library does not save.
    """
    return [(backend.id_to_token(index), backend.decode([index])) for index in ids]


def cache_file(inputs: Iterable[bytes]) -> Path:
    """Name the cache's file by a hash of the tokenizer's `inputs`, and of all the code that makes it."""
    code_files = {*Path(__file__).parent.glob("*.py"), *map(file_of, TOKENIZERS.values())}
    code = [path.read_bytes() for path in sorted(code_files)]
    key = xxh3_128(f"{tokenizers.__version__} {marshal.version}".encode())
    for content in [*code, *inputs]:
        key.update(xxh3_128_digest(content))
    return system.cache_folder() / "tokenizers" / key.hexdigest()


def save(packed: PackedTokenizer, path: Path) -> None:
    """Save a packed tokenizer. Where the cache cannot be written, later runs only start more slowly."""
    arrays = [array.tobytes() for array in (packed.tokens.bounds, packed.tokens.hashes, packed.merges)]
    plain = packed._replace(tokens=None, merges=None)._asdict()  # type: ignore[arg-type]
    content = marshal.dumps((plain, packed.tokens.joined, arrays))
    with suppress(OSError, RunError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, xxh3_128_digest(content) + content)


def load(path: Path) -> PackedTokenizer | None:
    """Load a packed tokenizer, or return None if the file is missing or damaged."""
    try:
        stored = memoryview(path.read_bytes())
    except OSError:
        return None
    content = stored[CHECKSUM_BYTES:]
    if stored[:CHECKSUM_BYTES] != xxh3_128_digest(content):
        return None
    plain, joined, arrays = marshal.loads(content)
    bounds, hashes, merges = (np.frombuffer(array, np.int32) for array in arrays)
    return PackedTokenizer(**plain | {"tokens": PackedTokens(joined, bounds, hashes), "merges": merges.reshape(-1, 3)})
