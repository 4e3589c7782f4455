"""The tokenizer that a GGUF file's metadata describes. It gives the ids that llama.cpp gives."""

from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from jiuzhang_cli.checkpoints.gguf.conversion import conversion_named, keys_under
from jiuzhang_cli.checkpoints.tokenizers.lazy_backend import BYTE_TOKENS, LazyBackend
from jiuzhang_cli.checkpoints.tokenizers.loader import frame_texts, surround_texts
from jiuzhang_cli.checkpoints.tokenizers.rules import (
    SENTENCEPIECE_BPE,
    SPACE_MARK,
    WordRules,
    sentencepiece_decoder,
    unigram_rules,
    word_piece_rules,
    word_rules_named,
)
from jiuzhang_cli.checkpoints.tokenizers.token_lists import ListedTokens
from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer
from jiuzhang_cli.models.config import Config

# The types of token. A control token gives a prompt its structure. A user-defined one is text that is never cut.
NORMAL = 1
UNKNOWN = 2
CONTROL = 3
USER_DEFINED = 4
UNUSED = 5

# The values of `tokenizer.ggml.model`. The format names each algorithm after the first model that used it.
BYTE_LEVEL = "gpt2"
SCORED = "llama"  # SentencePiece
MERGED = "gemma4"  # BPE that marks spaces as SentencePiece does
WORD_PIECE = "bert"
UNIGRAM = "t5"
KINDS = (BYTE_LEVEL, SCORED, MERGED)
# The kinds that encoders have, and what goes around a pair of texts in each.
ENCODER_FRAMES = {
    WORD_PIECE: "bos_token $A sep_token $B:1 sep_token:1",
    UNIGRAM: "bos_token $A eos_token eos_token $B eos_token",
}
NAMED_TOKENS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "sep_token": "seperator_token_id",  # sic
    "pad_token": "padding_token_id",
    "mask_token": "mask_token_id",
}
USUAL_IDS = {
    SCORED: {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    WORD_PIECE: {"unknown_token_id": 100, "bos_token_id": 101, "seperator_token_id": 102},
}
ENDING_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
# A file names one EOS where its original may list several, so llama.cpp knows the others by their spelling.
ENDINGS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|eot|>", "</s>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<｜end▁of▁sentence｜>", "<end_of_utterance>"),
    *("<|return|>", "<|call|>", "<|flush|>", "<|calls|>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~["),
    "<|ifm|im_end|>",
)
# Models that fill in code end at padding, and where another repository or file would start. If a file lacks one of
# these keys, the token is known by its spelling.
CODE_ENDINGS = {
    "fim_pad_token_id": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep_token_id": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep_token_id": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
# A vocabulary that has all of the first spellings uses the second for something else: an HTML tag, or the end of one
# message of a longer answer. llama.cpp overlooks the first entry, and cuts answers there.
NOT_ENDINGS = {
    ("<end_of_turn>", "</strong>"): "</s>",
    ("<|tool_response>",): "</s>",
    ("<|return|>", "<|call|>"): "<|end|>",
    ("<|flush|>", "<|calls|>"): "<|end|>",
}
# Published files often give these, and those above, the type of an ordinary token. A chat would then be garbled.
OPENINGS = ("<|im_start|>", "<start_of_turn>")
NOT_IMPLEMENTED = {"remove_extra_whitespaces": False, "normalizer.lowercase": False, "normalizer.strip_accents": False}
# Finding how a token can be merged takes the square of its length. Published ones have up to 256 characters.
LONGEST_MERGED = 512


class Vocabulary:
    def __init__(self, metadata: Config) -> None:
        settings = keys_under(metadata, "tokenizer.ggml")
        self.kind = settings.get("model", str, "none")
        self.settings = settings.over(**USUAL_IDS.get(self.kind, {}))
        conversion = conversion_named(metadata.get("general.architecture", str, ""))
        self.swallowing_marks = conversion.swallowing_marks if conversion else ()

    @property
    def exists(self) -> bool:
        """Say whether the file has a vocabulary. One with none can still be given token ids."""
        return self.kind not in ("none", "no_vocab")

    def ending_ids(self) -> list[int]:
        if not self.exists:
            return []
        named = [self._named_id(key) for key in (*ENDING_KEYS, *CODE_ENDINGS)]
        return sorted({index for index in [*named, *self._spelled_endings()] if index is not None})

    def _spelled_endings(self) -> list[int]:
        spellings = set(ENDINGS)
        for key, usual in CODE_ENDINGS.items():
            if self._named_id(key) is None:
                spellings.update(usual)
        for marks, spelling in NOT_ENDINGS.items():
            if all(mark in self._ids for mark in marks):
                spellings.discard(spelling)
        return self._ids_spelled(*spellings)

    def tokenizer(self) -> Tokenizer:
        if self.kind in ENCODER_FRAMES:
            return self._encoder_tokenizer()
        self.settings.insist(**NOT_IMPLEMENTED)
        if self.kind not in KINDS:
            raise self.settings.fault(f"the tokenizer {self.kind[:40]!r} is not supported")
        unmerged = [token for token in self._tokens if len(token) == 1]
        symbols = [*unmerged, *BYTE_TOKENS, *self._named.values(), *(token.content for token in self._added)]
        backend = LazyBackend(self._backend, ListedTokens(self._ids), symbols)
        return Tokenizer(backend, self._named, (), self.settings.origin)

    def _encoder_tokenizer(self) -> Tokenizer:
        self.settings.insist(add_bos_token=True)
        if "unk_token" not in self._named:
            raise self.settings.fault("the vocabulary names no token for an unknown word")
        backend = self._word_piece() if self.kind == WORD_PIECE else self._unigram()
        marks = {*self._ids_of_types(CONTROL, UNKNOWN), *self._ids_spelled(*self._named.values())}
        backend.add_special_tokens([backend.id_to_token(index) for index in sorted(marks)])
        named = {name: backend.id_to_token(self._ids[token]) for name, token in self._named.items()}
        frame_texts(backend, named, ENCODER_FRAMES[self.kind], self.settings)
        return Tokenizer(backend, named, (), self.settings.origin)

    def _word_piece(self) -> Any:
        """Build a WordPiece tokenizer. The converter marks a word's start, where WordPiece marks what continues one."""

        def original(token: str) -> str:
            is_mark = (token.startswith("[") and token.endswith("]")) or self._types[self._ids[token]] == CONTROL
            return token.removeprefix(SPACE_MARK) if is_mark or token.startswith(SPACE_MARK) else f"##{token}"

        ids = {original(token): index for token, index in self._ids.items()}
        if len(ids) < len(self._ids):
            raise self.settings.fault("the vocabulary holds a token twice")
        backend = tokenizers.Tokenizer(models.WordPiece(ids, unk_token=original(self._named["unk_token"])))
        keys = {"normalizer.lowercase": "do_lower_case", "normalizer.strip_accents": "strip_accents"}
        word_piece_rules(backend, self.settings.with_aliases(**keys))
        return backend

    def _unigram(self) -> Any:
        self.settings.insist(add_eos_token=True, **{"normalizer.lowercase": False})
        scores = self._scores
        model = models.Unigram(list(zip(self._ids, scores, strict=False)), self._ids[self._named["unk_token"]])
        backend = tokenizers.Tokenizer(model)
        if "precompiled_charsmap" in self.settings:
            table = np.array(self._array("precompiled_charsmap", int)).astype(np.uint8).tobytes()
            try:
                backend.normalizer = normalizers.Precompiled(table)
            except Exception as error:  # the library raises nothing narrower
                raise self.settings.fault("the tokenizer's table of characters is damaged") from error
        unigram_rules(backend, self.settings.with_aliases(add_space_prefix="add_prefix_space"))
        return backend

    def _backend(self, ids: dict[str, int]) -> Any:
        """Build a `tokenizers.Tokenizer` for these tokens of the vocabulary."""
        backend = self._byte_level(ids) if self.kind == BYTE_LEVEL else self._marking_spaces(ids)
        backend.add_tokens(self._added)
        around = self._added_around()
        if lacking := [name for name in around if name not in self._named]:
            raise self.settings.fault(f"texts must be given a {lacking[0]}, and the vocabulary names none")
        surround_texts(backend, self._named, around)
        return backend

    def _added_around(self) -> tuple[str, ...]:
        """List which of `bos_token` and `eos_token` every text is given."""
        settings = self.settings
        if self.kind == MERGED:  # whose first files wrongly say that it takes no BOS, so llama.cpp overrules them
            settings = settings.with_values(add_bos_token=True)
        usual = {"bos_token": self.kind != BYTE_LEVEL or self._word_rules.adds_bos, "eos_token": False}
        return tuple(name for name in usual if settings.get(f"add_{name}", bool, usual[name]))

    def _byte_level(self, ids: dict[str, int]) -> Any:
        backend = self._bpe(ids, self._stored_merges(ids), ignore_merges=self._word_rules.takes_whole_words)
        if self.settings.get("normalizer.nfc", bool, False):
            backend.normalizer = normalizers.NFC()
        cuts = [pre_tokenizers.Split(Regex(pattern), behavior="isolated") for pattern in self._word_rules.patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([*cuts, as_bytes])
        backend.decoder = decoders.ByteLevel()
        return backend

    def _marking_spaces(self, ids: dict[str, int]) -> Any:
        """Build a tokenizer that marks spaces as SentencePiece does.

        With `add_space_prefix`, a space goes before the text and after every added token.
        """
        is_scored = self.kind == SCORED
        merges = self._merges_by_score(ids) if is_scored else self._stored_merges(ids)
        unknown = {"unk_token": self._named["unk_token"]} if "unk_token" in self._named else {}
        backend = self._bpe(ids, merges, **SENTENCEPIECE_BPE, **unknown)
        adds_space = is_scored and self.settings.get("add_space_prefix", bool, True)
        prefix = [normalizers.Prepend(SPACE_MARK)] if adds_space else []
        backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE_MARK)])
        backend.decoder = sentencepiece_decoder(stripped_spaces=int(adds_space))
        return backend

    def _bpe(self, ids: dict[str, int], merges: list[Any], **options: Any) -> Any:
        try:
            return tokenizers.Tokenizer(models.BPE(ids, merges, **options))
        except Exception as error:  # the library raises nothing narrower
            raise self.settings.fault(f"the tokenizer's merges are damaged ({str(error)[:200]!r})") from error

    def _stored_merges(self, ids: dict[str, int]) -> list[tuple[str, ...]]:
        """List the file's merges that make one of these tokens."""
        self.settings.insist(**{"metaspace.prepend_scheme": "never"})
        stored = self._array("merges", str)
        if len(ids) < len(self._ids):
            ways = {f"{left} {right}" for token in ids for left, right in _halves(token, ids)}
            stored = list(filter(ways.__contains__, stored))
        merges = [tuple(merge.split(" ")) for merge in stored]
        if not all(map(ids.__contains__, map("".join, merges))):  # on which the library may abort
            raise self.settings.fault("one of the tokenizer's merges makes a token that its vocabulary lacks")
        return merges

    def _merges_by_score(self, ids: dict[str, int]) -> list[tuple[str, ...]]:
        """Derive merges from the scores, since SentencePiece stores none.

        It joins the two neighbours that make the token with the best score. Among equal scores it takes the leftmost
        pair, so a run of spaces grows from its start: longer tokens win.
        """
        scores = self._scores
        is_normal = self._types == NORMAL
        merged = [token for token, index in ids.items() if is_normal[index]]
        merged.sort(key=lambda token: (-scores[ids[token]], -len(token), ids[token]))
        return [halves for token in merged for halves in _halves(token, ids)]

    @cached_property
    def _word_rules(self) -> WordRules:
        name = self.settings.get("pre", str, "default")
        rules = word_rules_named(name)
        if rules is None:
            raise self.settings.fault(f"the pre-tokenizer {name[:40]!r} is not supported")
        return rules

    @cached_property
    def _named(self) -> dict[str, str]:
        """Find the spellings of `bos_token` and the like."""
        ids = {name: self._named_id(key) for name, key in NAMED_TOKENS.items()}
        if self.kind == UNIGRAM and ids["unk_token"] is None:  # the converter may mark it only by its type
            ids["unk_token"] = next(iter(self._ids_of_types(UNKNOWN)), None)
        return {name: self._tokens[index] for name, index in ids.items() if index is not None}

    @cached_property
    def _added(self) -> list[AddedToken]:
        """List the tokens that are found in a text before it is cut up.

        BOS, EOS and turn marks are, whatever their type.
        """
        ends = {self._named_id("bos_token_id"), self._named_id("eos_token_id")}
        controls = {*self._ids_of_types(CONTROL, UNKNOWN), *(index for index in ends if index is not None)}
        controls.update(self._ids_spelled(*OPENINGS), self._spelled_endings())
        ids = sorted(controls.union(self._ids_of_types(USER_DEFINED)))
        swallowing = self._ids_spelled(*self.swallowing_marks)
        return [
            AddedToken(self._tokens[index], special=index in controls, normalized=False, rstrip=index in swallowing)
            for index in ids
        ]

    @cached_property
    def _tokens(self) -> list[str]:
        return self._array("tokens", str)

    @cached_property
    def _scores(self) -> list[float]:
        scores = self._array("scores", float, int)
        if len(scores) != len(self._tokens):
            raise self.settings.fault("there must be one score for each token")
        return scores

    @cached_property
    def _types(self) -> np.ndarray:
        if "token_type" not in self.settings:
            return np.full(len(self._tokens), NORMAL)
        types = self._array("token_type", int)
        if len(types) != len(self._tokens):
            raise self.settings.fault("there must be one token_type for each token")
        return np.array(types)

    @cached_property
    def _ids(self) -> dict[str, int]:
        """Map each token to its id, leaving out the unused tokens with which the converter pads the vocabulary."""
        count = int(np.flatnonzero(self._types != UNUSED).max(initial=-1)) + 1
        ids = dict(zip(self._tokens, range(count), strict=False))
        if len(ids) < count:
            raise self.settings.fault("the vocabulary holds a token twice")
        return ids

    def _ids_of_types(self, *types: int) -> list[int]:
        ids: list[int] = np.flatnonzero(np.isin(self._types, types)).tolist()
        return ids

    def _ids_spelled(self, *spellings: str) -> list[int]:
        return [self._ids[spelling] for spelling in spellings if spelling in self._ids]

    def _named_id(self, key: str) -> int | None:
        """Read a named token's id. Some files say that there is no such token by an id outside the vocabulary."""
        index = self.settings.get(key, int, -1)
        return index if 0 <= index < len(self._tokens) and self._types[index] != UNUSED else None

    def _array(self, key: str, *kinds: type) -> list[Any]:
        """Read an array, and check its first item's type. All the items of a GGUF array are of one type."""
        items = self.settings.get(key, list)
        if items and type(items[0]) not in kinds:
            raise self.settings.fault(f"{key} should hold {kinds[0].__name__}")
        return items


def _halves(token: str, ids: dict[str, int]) -> list[tuple[str, str]]:
    """List each way to make the token from two others, the longest left part first."""
    cuts = range(len(token) - 1, 0, -1) if len(token) <= LONGEST_MERGED else ()
    return [(token[:cut], token[cut:]) for cut in cuts if token[:cut] in ids and token[cut:] in ids]
