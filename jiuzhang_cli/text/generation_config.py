"""A checkpoint's own settings for generation. Each key is honoured, known to be harmless, or refused."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.declared import converted, options_of
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.families.registry import model_type
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.text.sampling import Sampling, without_filters

HONOURED = (
    *options_of(Sampling),
    *("do_sample", "eos_token_id", "min_length", "min_new_tokens"),
    *("no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
)
HARMLESS = (
    # Tokens that the tokenizer deals with, and lengths that `max_tokens` replaces.
    *("bos_token_id", "pad_token_id", "decoder_start_token_id", "max_length", "max_new_tokens"),
    # How transformers computes, and what it returns beside the tokens.
    *("use_cache", "cache_implementation", "max_cache_len", "compile_config", "disable_compile", "low_memory"),
    *("prefill_chunk_size", "continuous_batching_config", "renormalize_logits", "remove_invalid_values"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("transformers_version", "trust_remote_code", "attn_implementation"),
    # Speculative decoding, which gives the same answers.
    *("use_mtp", "prompt_lookup_num_tokens", "max_matching_ngram_size", "assistant_confidence_threshold"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_lookbehind", "target_lookbehind"),
    # Settings of a beam search, which `num_beams` would turn on.
    *("early_stopping", "length_penalty", "diversity_penalty"),
)
# Features that are not implemented, each with the value at which it is off.
NEUTRAL: dict[str, Any] = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    "is_assistant": False,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
}
# The same, for filters that a greedy answer does not use.
NEUTRAL_FILTERS: dict[str, Any] = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
# Other features that are not implemented. They are listed so that they can be picked out of a config.json.
UNSUPPORTED = (
    *("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "sequence_bias"),
    *("stop_strings", "max_time", "watermarking_config", "dola_layers", "constraints", "force_words_ids"),
)


@dataclass(frozen=True)
class Bans:
    """The tokens that a generation config keeps out of an answer."""

    ngram_size: int  # no run of this many tokens may come twice; 0 allows all
    sequences: tuple[tuple[int, ...], ...]  # none of these may be completed
    at_first: tuple[int, ...]  # none of these may start the answer
    fewest_tokens: int  # in the prompt and the answer together, before an EOS may come
    fewest_new_tokens: int  # in the answer alone; where it is set, it replaces `fewest_tokens`

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def with_token(self, token: int) -> "Bans":
        return replace(self, sequences=(*self.sequences, (token,)))

    def banned(self, prompt: Sequence[int], answer: Sequence[int], eos_ids: Collection[int]) -> list[int]:
        """List the tokens that may not come next."""
        tokens = (*prompt, *answer)
        banned = [sequence[-1] for sequence in self.sequences if _ends_with(tokens, sequence[:-1])]
        if not answer:
            banned += self.at_first
        if len(answer) < (self.fewest_new_tokens or self.fewest_tokens - len(prompt)):
            banned += eos_ids
        if 0 < self.ngram_size <= len(tokens):
            ngrams = np.lib.stride_tricks.sliding_window_view(np.array(tokens), self.ngram_size)
            would_repeat = (ngrams[:, :-1] == ngrams[-1, 1:]).all(axis=1)
            banned += ngrams[would_repeat, -1].tolist()
        return banned


def _ends_with(tokens: tuple[int, ...], ending: tuple[int, ...]) -> bool:
    return not ending or tokens[-len(ending) :] == ending


class GenerationConfig:
    def __init__(self, config: Config, family_keys: Sequence[str] = ()) -> None:
        config.refuse_unknown([*HONOURED, *NEUTRAL_FILTERS], [*HARMLESS, *family_keys], NEUTRAL)
        self.config = config
        self.eos_ids = set(config.items("eos_token_id", int, ()))
        self.bans = self._read_bans()

    @classmethod
    def read(cls, source: Source, model_config: Config) -> "GenerationConfig":
        """Read generation_config.json, or the same settings from the config.json of an old checkpoint."""
        if source.find("generation_config.json"):
            kind = model_type(model_config.get("model_type", str, ""))
            return cls(source.config("generation_config.json"), kind.generation_keys)
        keys = {*HONOURED, *NEUTRAL, *NEUTRAL_FILTERS, *UNSUPPORTED}
        settings = {key: value for key, value in model_config.values.items() if key in keys}
        return cls(Config(settings, model_config.origin))

    def sampling(self, given: Sampling) -> Sampling:
        """Fill in the sampling options that the user did not give with the checkpoint's."""
        temperature = given.temperature
        if temperature is None and (given.given_filters or self.config.get("do_sample", bool, False)):
            temperature = self._stored("temperature", default=1.0)
        names = options_of(Sampling) if temperature else without_filters(options_of(Sampling))
        values = {name: getattr(given, name) if given.is_set(name) else self._stored(name) for name in names}
        for key, neutral in NEUTRAL_FILTERS.items():
            if temperature and key in self.config and self.config.values[key] != neutral:
                raise self.config.fault(f"{key} is not supported. `temperature=0` answers without it")
        return Sampling.from_keywords(values | {"temperature": temperature or 0.0})

    def _stored(self, name: str, default: float | None = None) -> Any:
        """Read one of the checkpoint's settings, and check it as the option of that name is checked."""
        if name not in self.config or (name == "top_k" and self.config.get(name, int) < 0):  # -1 is vLLM's "off"
            return default
        try:
            return converted(options_of(Sampling)[name], self.config.values[name])
        except UsageError:
            raise self.config.unsupported(name) from None

    def _read_bans(self) -> Bans:
        config = self.config
        sequences = [(token,) for token in config.items("suppress_tokens", int, ())]
        for sequence in config.items("bad_words_ids", list, ()):
            if not sequence or not all(type(token) is int for token in sequence):
                raise config.fault("bad_words_ids should hold lists of token ids")
            if not (len(sequence) == 1 and sequence[0] in self.eos_ids):  # as in transformers, EOS stays allowed
                sequences.append(tuple(sequence))
        return Bans(
            ngram_size=config.get("no_repeat_ngram_size", int, 0),
            sequences=tuple(sequences),
            at_first=config.items("begin_suppress_tokens", int, ()),
            fewest_tokens=config.get("min_length", int, 0),
            fewest_new_tokens=config.get("min_new_tokens", int, 0),
        )
