"""Weights in a prompt, as the AUTOMATIC1111 web UI reads and applies them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import jiuzhang_cli
from jiuzhang_cli.engine.machine import MACHINES
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.images.prompt_syntax import is_weighted, sections
from tests.helpers.sd_checkpoints import assert_close, drawn, folder_pipeline, reference, weighted_features


@pytest.mark.parametrize(
    ("text", "phrases"),
    [
        ("a (pond) b", [("a ", 1), ("pond", 1.1), (" b", 1)]),
        ("((a:2) [b]: 0.5 )[[c]]", [("a", 1), (" ", 0.5), ("b", 0.5 / 1.1), ("c", 1 / 1.21)]),
        ("(a)(b) (open", [("ab", 1.1), (" ", 1), ("open", 1.1)]),
        (r"\(a\) \[b\] c\\ d) e] f:2)", [("(a) [b] c\\ d) e] f:2)", 1)]),
        ("([a)b](c:-.5)", [("a", 1), ("b", 1 / 1.1), ("c", -0.5)]),
    ],
)
def test_phrases_and_their_weights(text, phrases):
    assert sections(text) == [[(words, pytest.approx(weight)) for words, weight in phrases]]


@given(st.text("ab ()[]:\\1.", max_size=30))
def test_no_letter_is_lost_and_escaping_keeps_any_text(text):
    try:
        (phrases,) = sections(text)
    except UsageError as error:
        assert "weight" in str(error)
    else:
        assert "".join(filter(str.isalpha, text)) == "".join(c for words, _ in phrases for c in words if c.isalpha())
    escaped = "".join(f"\\{c}" if c in "()[]\\" else c for c in text)
    assert sections(escaped) == [[(text, 1)] if text else []]


def test_only_a_numeric_weight_turns_the_syntax_on():
    assert all(is_weighted(text, None) for text in ("(lilies:1.4)", "a (b: 2 )", "(score_9:2)", "(2:1.5)"))
    assert not any(is_weighted(text, None) for text in ("a (b)", "[a]", "(ratio 16:9)", "[10:30]", "a:1)", "A AND B"))
    assert is_weighted("a", "a1111") and not is_weighted("(a:1.4) <lora:b:1>", "plain")


def test_weights_breaks_and_a_weighted_negative(jz, sd):
    pipeline = folder_pipeline(sd)
    prompt = [[("a", 1), ("light", 1.4), ("at", 1), ("dusk", 1 / 1.1)], [("fog", 1.1)]]
    features = {"prompt_embeds": prompt, "negative_prompt_embeds": [[("x", 0.5)], []]}
    with torch.no_grad():
        for name, chunks in features.items():
            features[name] = weighted_features(pipeline.tokenizer, lambda ids: pipeline.text_encoder(ids)[0], chunks)
    ours = drawn(jz, sd, "--negative", "(x:.5)", prompt="a (light:1.4) at [dusk] BREAK (fog)")
    assert_close(ours, reference(pipeline, prompt=None, **features))


@given(st.lists(st.sampled_from([-100.0, -1.0, 0.0, 0.5, 1.2, 100.0]), min_size=4, max_size=4), st.floats(-1, 1))
def test_restoring_the_mean_never_flips_or_blows_up(weights, mean):
    features = mean + torch.tensor([[[1.0, 2.0], [-2.0, -1.0], [3.0, -1.0], [1.0, -3.0]]])
    weights = torch.tensor(weights).view(1, 4, 1)
    weighted = features * weights
    found = MACHINES["emphasis"].compute(features, weights)
    assert (found * weighted >= 0).all() and (found.abs() <= 2 * weighted.abs()).all()


def test_plain_reads_the_same_text_as_words(jz, sd):
    text = "(light:1.4) <lora:a:1>"
    assert_close(drawn(jz, sd, "--prompt-syntax", "plain", prompt=text), reference(folder_pipeline(sd), prompt=text))


@pytest.mark.parametrize(("before_comma", "lengths"), [(55, [56, 30]), (54, [75, 10]), (74, [75, 30])])
def test_a_full_chunk_ends_at_a_late_comma(sd, before_comma, lengths):
    (encoder,) = jiuzhang_cli.load(sd).pictures.family.encoders
    text = "x " * before_comma + ", " + "y " * 30
    assert [len(chunk) for chunk in encoder.chunks(text, "a1111")] == lengths
    assert len(encoder.chunks(text, "plain")[0]) == 75


@pytest.mark.parametrize(
    ("prompt", "word"),
    [
        ("a <lora:snow:0.8>", "--lora"),
        ("a [cat:dog:0.5]", "schedules"),
        ("a [cat|dog]", "schedules"),
        ("(a:1.2) AND b", "AND"),
        ("(a:1.2) (b:1.2.3)", "1.2.3"),
    ],
)
def test_what_cannot_be_followed_is_refused_with_the_mend(jz, sd, prompt, word):
    jz("gen-image", prompt, "-m", sd).refuses(2, word, "--prompt-syntax plain")
    jz("gen-image", "a", "--negative", prompt, "-m", sd).refuses(2, word)


def test_limits(jz, sd):
    jz("gen-image", "(" * 50_000 + "a:1.1)", "-m", sd).refuses(2, "Shorten")
    jz("gen-image", "(" * 5000 + "a:1.1)", "-m", sd).refuses(2, "The most is 100", "--prompt-syntax plain")
    jz("gen-image", "(a:1.1) BREAK " * 17, "-m", sd).refuses(2, "17 chunks")


def test_a_model_with_no_weights_says_so(jz):
    jz("gen-image", "a (red:1.4) apple").refuses(2, "no weights", "--prompt-syntax plain")
    picture = jiuzhang_cli.load("sticker").draw("a (red:1.4) apple", prompt_syntax="plain", steps=1).images[0]
    assert np.array(picture).std() > 10
