"""Answers that are messages on channels, as gpt-oss writes them. Most are dictated to a small checkpoint."""

import json
import re
from pathlib import Path

import pytest
import transformers

import jiuzhang_cli
from jiuzhang_cli import TextRequest
from jiuzhang_cli.errors import CutShort
from jiuzhang_cli.text.beginning import begin_answer
from tests.helpers.gpt_oss_checkpoints import gpt_oss
from tests.helpers.servers import serving_here
from tests.helpers.tool_calls import HUB_CONFIGS, call_message, dictating, tool

TOOLS = [tool("tide", ["port"], port={"enum": ["Brest", "é🦆"]}), tool("moon")]
QUESTION = {"role": "user", "content": "When?"}
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Ask 🦆.{NEXT}"
FINAL = "<|channel|>final<|message|>"
CALL = '<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"port": "é🦆"}<|call|>'
STRAY = "<|channel|>commentary to=assistant"  # which gpt-oss-20b sometimes writes before the real channel
TIDE = [("tide", {"port": "é🦆"})]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return gpt_oss(tmp_path_factory.mktemp("gpt-oss") / "model", is_packed=False)


@pytest.fixture(scope="module")
def model(folder):
    return jiuzhang_cli.load(folder)


def said(model, text, seed=None, **options):
    with dictating(model, text, seed):
        result = model.generate(**{"messages": [QUESTION], "max_tokens": 300} | options)
    return result.reasoning, result.answer, [(call["name"], call["arguments"]) for call in result.tool_calls or ()]


def prompt_of(model, **options):
    return model.text.tokenizer.decode(begin_answer(model.text, TextRequest(**options)).prompt_ids, False)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THOUGHT}{FINAL}At six.<|return|>More", ("Ask 🦆.", "At six.", [])),
        (f"{FINAL} At six.\n<|return|>", ("", " At six.\n", [])),
        (f"{THOUGHT}{THOUGHT}{FINAL}A{NEXT}{FINAL}B<|return|>", ("Ask 🦆.\n\nAsk 🦆.", "A\n\nB", [])),
        (THOUGHT + CALL, ("Ask 🦆.", "", TIDE)),
        (f"<|channel|>commentary<|message|>Let me go to look.{NEXT}{CALL}", ("", "Let me go to look.", TIDE)),
        (f"{THOUGHT} to=functions.moon<|channel|>commentary json<|message|>{{}}", ("Ask 🦆.", "", [("moon", {})])),
        (CALL.replace("commentary", "analysis").replace("<|constrain|>json", "code"), ("", "", TIDE)),
        (f"<|channel|>analysis<|message|>No end.{FINAL}At six.<|return|>", ("No end.", "At six.", [])),
        (f"{STRAY}{THOUGHT}{STRAY}{FINAL}At six.<|return|>", ("Ask 🦆.", "At six.", [])),
        (f"<|channel|>commentary{FINAL}At six.<|return|>", ("", "At six.", [])),
        (STRAY + CALL, ("", "", TIDE)),
        ("No header at all.<|return|>", ("", "No header at all.", [])),
    ],
)
def test_each_channel_becomes_its_own_part_however_the_tokens_fall(model, text, expected):
    for seed in (None, 1, 2):
        assert said(model, text, seed, tools=TOOLS) == expected


def test_a_message_to_a_tool_that_was_not_offered_is_not_shown_as_the_answer(model):
    assert said(model, "<|channel|>commentary to=python<|message|>1 + 1<|call|>More") == ("1 + 1", "", [])


def test_a_stray_recipient_does_not_hide_the_answer_of_a_request_with_no_tools(model):
    assert said(model, f"{THOUGHT}{STRAY}{FINAL}At six.<|return|>") == ("Ask 🦆.", "At six.", [])


@pytest.mark.parametrize("name", ["tide", "browser.open"])
def test_a_recipient_is_an_offered_tool_or_the_model_itself(model, name):
    with dictating(model, f"<|channel|>commentary to={name}"):
        result = model.generate("When?", tools=TOOLS, max_tokens=40, allow_cut=True)
    assert re.search("to=(functions|assistant)", model.text.tokenizer.decode(result.token_ids))


def test_text_that_only_spells_a_mark_stays_text(model):
    answer = begin_answer(model.text, TextRequest(prompt="When?"))
    tokenizer = model.text.tokenizer
    spelled = [token for character in NEXT + FINAL for token in tokenizer.encode(character, False)]
    parts = [answer.stream.add(token, False) for token in tokenizer.encode(FINAL, False) + spelled]
    assert "".join(part.answer for part in parts) == NEXT + FINAL


def test_a_stop_string_binds_only_the_answer(model):
    assert said(model, f"{THOUGHT}{FINAL}At six. Ask again.<|return|>", stop="Ask") == ("Ask 🦆.", "At six. ", [])


@pytest.mark.parametrize("text", [f"{THOUGHT}{FINAL}No.<|return|>", THOUGHT * 2, "No header.", "<|return|>"])
def test_constraints_hold_whatever_the_model_would_rather_write(model, text):
    """Once it has been turned from the text, it reasons at random until it is made to end that."""
    common = {"logit_bias": {model.text.tokenizer.added_tokens["<|end|>"]: 20}}
    assert json.loads(said(model, text, schema={"enum": [1, [2]]}, **common)[1]) in (1, [2])
    assert said(model, text, choice=["yes", "no way"], **common)[1] in ("yes", "no way")
    assert said(model, text, tools=TOOLS, tool_choice="moon", **common)[1:] == ("", [("moon", {})])
    assert len(said(model, text, tools=TOOLS, tool_choice="required", **common)[2]) == 1


def test_reasoning_comes_before_a_constrained_answer(model):
    schema = {"type": "array"}
    assert said(model, THOUGHT + CALL, tools=TOOLS, tool_choice="required") == ("Ask 🦆.", "", TIDE)
    assert said(model, THOUGHT + CALL, tools=TOOLS, schema=schema) == ("Ask 🦆.", "", TIDE)
    text = f"{THOUGHT}<|channel|>final <|constrain|>json<|message|>[1]"
    assert said(model, text, tools=TOOLS, schema=schema) == ("Ask 🦆.", "[1]", [])
    with pytest.raises(CutShort, match="reasoning"):
        said(model, text, schema=schema, max_tokens=12)


def test_a_call_that_is_ruled_out_cannot_open(model):
    with dictating(model, CALL):
        result = model.generate("When?", tools=TOOLS, tool_choice="none", max_tokens=40)
    assert "commentary" not in model.text.tokenizer.decode(result.token_ids) and not result.tool_calls


def test_efforts(model):
    for effort, word in {None: "medium", "minimal": "low", "high": "high", "max": "high", "none": "low"}.items():
        prompt = prompt_of(model, prompt="When?", reasoning_effort=effort)
        assert f"Reasoning: {word}<" in prompt and prompt.endswith(NEXT + FINAL * (effort == "none"))
    assert said(model, "At six.<|return|>", reasoning_effort="none") == ("", "At six.", [])
    assert said(model, CALL, tools=TOOLS, reasoning_effort="none") == ("", "", TIDE)
    assert said(model, THOUGHT, tools=TOOLS, reasoning_effort="none", max_tokens=40, allow_cut=True)[0] == ""


def test_the_assistants_last_message_is_continued(model):
    begun = [QUESTION, {"role": "assistant", "content": "At"}]
    assert said(model, " six.<|return|>", messages=begun) == ("", " six.", [])
    assert said(model, NEXT + CALL, messages=begun, tools=TOOLS, tool_choice="required") == ("", "", TIDE)
    begun = [QUESTION, {"role": "assistant", "reasoning_content": "Ask"}]
    assert said(model, f" it.{NEXT}{FINAL}At six.<|return|>", messages=begun) == (" it.", "At six.", [])


def test_the_command_and_chat_show_reasoning_between_the_usual_marks(jz, folder, model):
    with dictating(model, f"{THOUGHT}{FINAL}At six.<|return|>"):
        assert jz("gen-text", "When?", "-m", folder).text == "<think>\nAsk 🦆.\n</think>\n\nAt six.\n"
        assert jz("gen-text", "When?", "-m", folder, "--hide-reasoning").text == "At six.\n"
        assert jz("chat", "-m", folder, "--reasoning-effort", "low", stdin=b"When?\nSure?\n").text.count("At six.") == 2


def test_all_three_apis(model):
    function = TOOLS[0]["function"]
    with serving_here(model) as served, dictating(model, f"{THOUGHT}<|channel|>commentary<|message|>Wait.{NEXT}{CALL}"):
        chat = served.openai.chat.completions.create(model="model", messages=[QUESTION], tools=TOOLS).choices[0].message
        response = served.openai.responses.create(model="model", input="When?", tools=[function | {"type": "function"}])
        described = {"name": "tide", "input_schema": function["parameters"]}
        blocks = served.anthropic.messages.create(model="model", messages=[QUESTION], tools=[described], max_tokens=200)
    assert (chat.reasoning_content, chat.content, chat.tool_calls[0].function.name) == ("Ask 🦆.", "Wait.", "tide")
    assert [item.type for item in response.output] == ["reasoning", "message", "function_call"]
    thinking, text, call = blocks.content
    assert (thinking.thinking, text.text, [(call.name, call.input)]) == ("Ask 🦆.", "Wait.", TIDE)


HISTORY = [
    QUESTION,
    call_message(*TIDE, ("moon", {}), content="Wait.") | {"reasoning_content": "Ask."},
    {"role": "tool", "tool_call_id": "call_1", "content": "Full<|end|>"},
    {"role": "tool", "tool_call_id": "call_0", "content": "Six"},
]


def test_each_result_follows_its_own_call(model):
    prompt = prompt_of(model, messages=HISTORY, tools=TOOLS)
    words = ["Ask.\n\nWait.", "to=functions.moon", "functions.moon to=", "Full", "to=functions.tide", "Six"]
    assert sorted(words, key=prompt.index) == words


@pytest.mark.skipif(not HUB_CONFIGS, reason="JZ_HUB_CONFIGS is not set")
def test_the_published_template(folder):
    template = Path(HUB_CONFIGS, "gpt-oss-20b/chat_template.jinja")
    model = jiuzhang_cli.load(folder, chat_template=template)
    call = {"type": "function", "function": {"name": "moon", "arguments": {}}}
    turn = [{"role": "assistant", "thinking": "Ask.", "tool_calls": [call]}, {"role": "tool", "content": "Full"}]
    answered = {"role": "assistant", "thinking": "So.", "content": "Now."}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for messages in (
        [QUESTION, *turn],
        [{"role": "system", "content": "Be brief."}, QUESTION, *turn, answered, QUESTION],
    ):
        options = {"tools": TOOLS, "reasoning_effort": "high"}
        expected = tokenizer.apply_chat_template(
            messages, chat_template=template.read_text(), add_generation_prompt=True, tokenize=False, **options
        )
        assert prompt_of(model, messages=messages, **options) == expected
    awkward = tool("size", inches={"enum": [1, 2], "default": 1})
    del awkward["function"]["description"]
    assert said(model, THOUGHT + CALL, messages=HISTORY, tools=[*TOOLS, awkward]) == ("Ask 🦆.", "", TIDE)
