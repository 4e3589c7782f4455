"""What a tokenizer's JSON files say besides its vocabulary: its options, and its special and added tokens.

Three generations of files overlap here, and they are merged in the order in which transformers merges them.
"""

from posixpath import join
from typing import Any, NamedTuple

from tokenizers import AddedToken

from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.models.config import Config

STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
MATCHING_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

# A bare spelling, or an AddedToken, which also says how the spelling is matched in a text.
Token = Any


class Settings(NamedTuple):
    options: Config  # tokenizer_config.json
    named: dict[str, Token | None]  # `bos_token` and the like; None switches a class's default off
    extra: list[Token]  # special tokens that have no name
    added: dict[int, Token]  # by id

    @property
    def lists_every_added_token(self) -> bool:
        """Say whether the config lists all added tokens, as newer ones do. Then no other file's list counts."""
        return "added_tokens_decoder" in self.options


def read_settings(source: Source, folder: str) -> Settings:
    options = source.config(join(folder, "tokenizer_config.json"), optional=True)
    named = _named_tokens(options)
    extra = _extra_tokens(options)
    if "added_tokens_decoder" in options:
        return Settings(options, named, extra, _listed_tokens(options))

    token_map = source.config(join(folder, "special_tokens_map.json"), optional=True)
    mapped = _named_tokens(token_map, special=True)
    extra += _token_list(token_map, "extra_special_tokens")
    # transformers looks for special tokens in added_tokens.json before it has read the objects in the config.
    seen = {name: token for name, token in named.items() if isinstance(token, str)} | mapped
    added = _numbered_tokens(source.config(join(folder, "added_tokens.json"), optional=True), seen, extra)
    return Settings(options, named | mapped, extra or _token_list(token_map, "additional_special_tokens"), added)


def _named_tokens(config: Config, **flags: bool) -> dict[str, Token | None]:
    named: dict[str, Token | None] = {}
    for key, value in config.values.items():
        if key in STANDARD_NAMES:
            named[key] = None if value is None else _token(config, key, value, **flags)
        elif key.endswith("_token") and isinstance(value, str | dict):
            named[key] = _token(config, key, value, **flags)
    for key in ("model_specific_special_tokens", "extra_special_tokens"):
        if isinstance(config.values.get(key), dict):
            named |= {name: _token(config, key, value) for name, value in config.values[key].items()}
    return named


def _extra_tokens(options: Config) -> list[Token]:
    return _token_list(options, "extra_special_tokens") or _token_list(options, "additional_special_tokens")


def _token_list(config: Config, key: str) -> list[Token]:
    values = config.values.get(key)
    return [_token(config, key, value, special=True) for value in values] if isinstance(values, list) else []


def _listed_tokens(options: Config) -> dict[int, Token]:
    key = "added_tokens_decoder"
    listed = options.get(key, dict)
    if not all(index.isdecimal() and isinstance(value, dict) for index, value in listed.items()):
        raise options.fault(f"{key} should hold an object for each id")
    return {int(index): _token(options, key, value) for index, value in listed.items()}


def _numbered_tokens(ids: Config, named: dict[str, Token | None], extra: list[Token]) -> dict[int, Token]:
    """Read the tokens of added_tokens.json, which gives only spellings and ids."""
    standard = [token for name, token in named.items() if name in STANDARD_NAMES and token is not None]
    special = {str(token) for token in standard + extra}
    return {
        ids.get(spelling, int): AddedToken(spelling, special=spelling in special, normalized=spelling not in special)
        for spelling in ids.values
    }


def _token(config: Config, key: str, value: Any, **flags: bool) -> Token:
    if isinstance(value, str):
        return value
    if not isinstance(value, dict):
        raise config.fault(f"{key} should hold tokens, as strings or objects")
    fields = Config(value, f"{config.origin}, {key}")
    given = {flag: fields.get(flag, bool) for flag in MATCHING_FLAGS if flag in fields}
    return AddedToken(fields.get("content", str), **given | flags)
