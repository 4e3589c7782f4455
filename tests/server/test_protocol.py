"""What clients send and expect beside a plain chat, on a model with random weights."""

import base64
import io
import re

import anthropic
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import jiuzhang_cli
from jiuzhang_cli.checkpoints.sources.locate import locate
from jiuzhang_cli.checkpoints.tokenizers.loader import load_tokenizer
from jiuzhang_cli.declared import options_of
from jiuzhang_cli.errors import ignore_note
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.runtime.options import Options
from jiuzhang_cli.text.events import Token
from jiuzhang_cli.text.openai.spelling import Spelling
from jiuzhang_cli.text.request import TextRequest
from tests.helpers import checkpoints, qwen_checkpoints, tokenizer_files
from tests.helpers.servers import KEY, serving, serving_here

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
WHY = [{"role": "user", "content": "Why do ponds freeze?"}]
BODIES = {
    CHAT: {"model": "pond", "messages": WHY, "max_tokens": 6},
    RESPONSES: {"model": "pond", "input": WHY, "max_output_tokens": 6},
    MESSAGES: {"model": "pond", "messages": WHY, "max_tokens": 6},
}
CONTEXT = 700
PAGE = "https://pond.example"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoints.llama(tmp_path_factory.mktemp("served") / "pond", max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def model(folder):
    return jiuzhang_cli.load(folder)


@pytest.fixture(scope="module")
def server(folder):
    opened = ["--allow-origin", "HTTPS://Pond.example:443/", "--allow-host", "Models.example"]
    with serving(folder, "--alias", "gpt-4o", *opened) as served:
        yield served


def post(server, path, **changes):
    return server.http.post(path, json=BODIES[path] | changes)


def text_of(response):
    assert response.status_code == 200, response.text
    reply = response.json()
    if "choices" in reply:
        return reply["choices"][0]["message"]["content"]
    return (reply["output"][0] if "output" in reply else reply)["content"][0]["text"]


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 1.5, "top_k": 9, "seed": 4}, {"presence_penalty": 2, "logit_bias": {"70": 6}}],
    ids=str,
)
def test_every_api_gives_the_librarys_answer(server, model, path, options):
    assert text_of(post(server, path, **options)) == model.generate(messages=WHY, max_tokens=6, **options).text


@pytest.mark.parametrize(
    "ordinary",
    [
        {"seed": -1, "top_k": -1, "top_p": 0, "temperature": 1},
        {"stop": ""},
        {"stop": [""], "repeat_penalty": 1},
        {"verbosity": "low", "prompt_cache_retention": "24h", "cache_prompt": True, "keep_alive": "5m"},
        {"enable_thinking": False},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning_effort": "low", "reasoning": {"summary": "auto", "context": "auto"}},
        {"stream_options": {"include_obfuscation": False}},
        {"tools": [{"type": "tool_search", "parameters": {}}]},
        {"tools": [{"type": "web_search"}], "tool_choice": "auto", "parallel_tool_calls": False},
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_ordinary_leaves_the_answer_as_it_is(server, ordinary):
    assert text_of(post(server, CHAT, **ordinary)) == text_of(post(server, CHAT))


def test_a_choice_takes_the_penalties_that_clients_send_unasked(server):
    assert text_of(post(server, CHAT, choice=["a", "b"], presence_penalty=0, frequency_penalty=0)) in ("a", "b")


def test_a_count_may_be_written_as_a_float(server):
    def asked(count):
        return server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": count, "n": 1.0})

    assert asked(3.0).json()["usage"]["completion_tokens"] == 3
    assert asked(3.5).status_code == 400


def test_a_prompt_may_be_a_line_end(server, model):
    found = server.openai.completions.create(model="pond", prompt="\n", max_tokens=3)
    assert found.choices[0].text == model.generate(ids=model.tokenize("\n"), max_tokens=3).text


@pytest.mark.parametrize("path", BODIES)
def test_a_refusal_names_every_offender(server, path):
    response = post(server, path, mirostat=2, grammar="root", temperature=-1, stream="yes", image="pond.png")
    assert response.status_code == 400
    for key in ("mirostat", "grammar", "temperature", "stream", "image"):
        assert f"`{key}`" in response.json()["error"]["message"]


@pytest.mark.parametrize("path", [*BODIES, "/v1/completions", "/v1/images/generations"])
def test_no_option_that_names_a_file_can_be_set(server, tmp_path, path):
    names = {name for kind in (TextRequest, ImageRequest, Options) for name in options_of(kind)}
    assert names >= (files := {"edit", "chat_template", "lora", "image", "init", "mask", "vae", "text_encoder"})
    for name in (*files, "control", "control_image", "draft", "schema", "tools", "messages"):
        body = BODIES.get(path, {"prompt": "a"}) | {name: str(tmp_path / "absent")}
        error = server.http.post(path, json=body).json()["error"]
        assert re.match(r"`\w+` is not (supported|valid)", error["message"]) and "absent" not in error["message"]


@pytest.mark.parametrize(
    ("path", "key"), [(RESPONSES, "messages"), (MESSAGES, "schema"), (CHAT, "ids"), (CHAT, "count")]
)
def test_a_key_of_another_api_is_refused_as_it_was_spelled(server, path, key):
    error = post(server, path, **{key: [1]}).json()["error"]
    assert (error["message"], error["param"]) == (f"`{key}` is not supported. Remove it.", key)


@pytest.mark.parametrize(
    ("path", "changes", "words"),
    [
        (RESPONSES, {"previous_response_id": "resp_1"}, "whole conversation"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]}, "`store` is false"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "'input_file'"),
        (RESPONSES, {"background": True}, "`background`"),
        (RESPONSES, {"input": []}, "`input`"),
        (RESPONSES, {"model": None}, "`model` is missing"),
        (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "`tool_choice`"),
        (RESPONSES, {"max_output_tokens": 0}, "`max_output_tokens`"),
        (MESSAGES, {"max_tokens": None}, "`max_tokens` is missing"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "tool_use"}]}]}, "[0].content[0]"),
        (CHAT, {"functions": []}, "`tools`"),
        (CHAT, {"tools": [{"type": "custom", "custom": {"name": "patch"}}]}, "no function"),
        (CHAT, {"tools": [{"type": "Function", "function": {"name": "patch"}}]}, "no function"),
        (RESPONSES, {"tools": [{"type": "custom", "name": "patch"}]}, "no function"),
        (RESPONSES, {"tools": [{"name": "patch"}]}, "no function"),
        (MESSAGES, {"tools": [{"type": "function", "function": {"name": "patch"}}]}, "no function"),
        (CHAT, {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "a"}]}}, "not one of"),
        (CHAT, {"reasoning": {"exclude": True}}, "exclude"),
        (RESPONSES, {"reasoning": {"max_tokens": 9}}, "max_tokens"),
        (RESPONSES, {"reasoning": {"effort": "high"}, "reasoning_effort": "none"}, "differ"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_would_change_the_answer_is_refused_in_the_apis_own_words(server, path, changes, words):
    response = post(server, path, **changes)
    assert response.status_code == 400 and words in response.json()["error"]["message"]


KEYS = [
    "type",
    "role",
    "content",
    "text",
    "name",
    "id",
    "call_id",
    "arguments",
    "output",
    "input",
    "tool_use_id",
    "source",
    "image_url",
    "tools",
    "format",
]
WORDS = [
    "message",
    "user",
    "assistant",
    "text",
    "input_text",
    "function",
    "function_call",
    "tool_use",
    "tool_result",
    "namespace",
    "tool",
]
ANY_JSON = st.recursive(
    st.sampled_from([None, True, -1, 2, "", *WORDS]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4),
    max_leaves=8,
)


@given(value=ANY_JSON)
def test_no_value_of_a_key_is_the_servers_fault(server, value):
    keys = {
        CHAT: ["messages", "tools", "tool_choice", "response_format"],
        RESPONSES: ["input", "tools", "tool_choice", "text"],
        MESSAGES: ["messages", "tools", "tool_choice", "output_config"],
    }
    for path in BODIES:
        for key in keys[path]:
            assert post(server, path, **{key: value}).status_code in (200, 400), (path, key)


@pytest.mark.parametrize("streams", [False, True])
def test_answer_i_of_n_has_the_seed_plus_i(server, model, streams):
    call = {**BODIES[CHAT], "n": 3, "temperature": 2, "seed": 5}
    if streams:
        with server.openai.chat.completions.stream(**call, stream_options={"include_usage": True}) as stream:
            for _ in stream:
                pass
            found = stream.current_completion_snapshot
    else:
        found = server.openai.chat.completions.create(**call)
    alone = [model.generate(messages=WHY, max_tokens=6, temperature=2, seed=seed) for seed in (5, 6, 7)]
    assert [choice.message.content for choice in found.choices] == [result.text for result in alone]
    assert len({result.text for result in alone}) == 3
    assert found.usage.prompt_tokens == len(alone[0].prompt_ids)
    assert found.usage.completion_tokens == sum(len(result.token_ids) for result in alone)


def test_too_many_prompts_are_refused_before_any_is_read(server):
    assert server.http.post("/v1/completions", json={"prompt": [""] * 257}).status_code == 413


def test_a_chat_has_every_field_that_the_schema_requires(server):
    (choice,) = post(server, CHAT).json()["choices"]
    assert (choice["message"]["refusal"], choice["message"]["annotations"], choice["logprobs"]) == (None, [], None)


def test_the_bytes_of_a_chats_tokens_join_up_to_its_answer(server):
    reply = post(server, CHAT, schema={"const": "🦆🦆 池塘"}, max_tokens=40, logprobs=True, top_logprobs=5)
    entries = reply.json()["choices"][0]["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == text_of(reply) == '"🦆🦆 池塘"'


def test_parts_of_characters_are_not_taken_for_one_token(server):
    found = server.openai.completions.create(model="pond", prompt="🦆🦆 池塘", logprobs=20, echo=True, max_tokens=4)
    assert {len(rivals) for rivals in found.choices[0].logprobs.top_logprobs[1:]} == {20}


@pytest.mark.parametrize("style", [tokenizer_files.byte_level, tokenizer_files.llama_2])
def test_bytes_join_up_in_either_kind_of_vocabulary(tmp_path, style):
    (tmp_path / "config.json").write_text("{}")
    tokenizer = load_tokenizer(locate(str(tokenizer_files.write(tmp_path, style)), None, None, ignore_note))
    spelling = Spelling(tokenizer)

    @given(st.text(st.sampled_from("ponds the\né池🦆\ufffd\xad\x7f"), min_size=1))
    def check(text):
        ids = [*tokenizer.encode(text, add_special_tokens=False), min(tokenizer.control_ids)]
        entries = spelling.entries([Token(token) for token in ids], 0, opens_text=True)
        assert b"".join(bytes(entry["bytes"]) for entry in entries) == text.encode()

    check()
    assert len(spelling.by_text([(token, 0.0) for token in range(tokenizer.size + 3)])) == tokenizer.size + 3


def test_json_that_is_cut_short_is_an_answer_that_says_so(server):
    schema = {"type": "json_schema", "name": "word", "schema": {"const": "a long, long word"}}
    with pytest.raises(openai.LengthFinishReasonError):
        server.openai.chat.completions.parse(**BODIES[CHAT], extra_body={"response_format": schema})
    response = server.openai.responses.create(**BODIES[RESPONSES], text={"format": schema})
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    message = server.anthropic.messages.create(**BODIES[MESSAGES], output_config={"format": schema})
    assert message.stop_reason == "max_tokens" and message.content[0].text == response.output_text
    assert response.output_text and '"a long, long word"'.startswith(response.output_text)


@pytest.mark.parametrize("limit", [None, -1])
def test_a_chat_with_no_limit_runs_to_the_end_of_the_context(server, limit):
    reply = post(server, CHAT, max_tokens=limit, ignore_eos=True).json()
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (CONTEXT, "length")


@pytest.mark.parametrize("words", [CONTEXT, 100_000])
def test_a_prompt_past_the_context_is_refused_in_words_that_clients_know(server, words):
    messages = [{"role": "user", "content": "x " * words}]
    with pytest.raises(openai.BadRequestError, match=f"This model's maximum context length is {CONTEXT} ") as caught:
        server.openai.chat.completions.create(model="pond", messages=messages, stream=True)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as caught:
        server.anthropic.messages.create(model="pond", messages=messages, max_tokens=1)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_a_stop_sequence_is_named(server):
    text = text_of(post(server, MESSAGES, max_tokens=30))
    stop = next(character for character in text[3:] if character.isalnum())
    message = server.anthropic.messages.create(model="pond", messages=WHY, max_tokens=30, stop_sequences=["###", stop])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", stop)
    assert message.content[0].text == text.partition(stop)[0]


def test_a_stamp_in_the_system_text_costs_none_of_the_cache(server):
    def usage(*stamp):
        system = [{"type": "text", "text": text} for text in (*stamp, "Be brief. " * 30)]
        return server.anthropic.messages.create(**BODIES[MESSAGES], system=system).usage

    plain = usage()
    for mark in ("a5145", "ef01a"):
        stamped = usage(f"x-anthropic-billing-header: cc_version=2.1.{mark}; cc_entrypoint=cli; cch={mark};")
        assert stamped.input_tokens == 1
        assert stamped.cache_read_input_tokens == plain.input_tokens + plain.cache_read_input_tokens - 1


def test_turns_are_joined_and_only_anthropics_api_continues_the_last(server, model):
    system, user, begun = ({"role": role, "content": "a"} for role in ("system", "user", "assistant"))
    joined = [system | {"content": "b\na"}, user | {"content": "a\na"}, begun]
    turns = [system, user, system, begun]
    expected = model.generate(messages=joined, max_tokens=6)
    assert text_of(post(server, MESSAGES, system="b", messages=turns)) == expected.text
    counted = server.anthropic.messages.count_tokens(model="pond", system="b", messages=turns)
    assert counted.input_tokens == len(expected.prompt_ids)
    anew = model.generate(messages=joined, max_tokens=6, template_arg={"add_generation_prompt": True})
    assert text_of(post(server, RESPONSES, instructions="b", input=turns)) == anew.text != expected.text


def test_a_response_has_the_chats_logprobs(server):
    asked = {"top_logprobs": 2, "max_tokens": 40}
    chat = post(server, CHAT, logprobs=True, schema={"const": "a 🦆"}, **asked).json()
    shape = {"format": {"type": "json_schema", "schema": {"const": "a 🦆"}}}
    response = post(server, RESPONSES, text=shape, max_output_tokens=None, **asked).json()
    assert response["output"][0]["content"][0]["logprobs"] == chat["choices"][0]["logprobs"]["content"]


def test_tokenize(server, model):
    def tokens(**body):
        return server.http.post("/tokenize", json={"content": "<|im_end|>é ponds"} | body).json()["tokens"]

    assert tokens() == model.tokenize("<|im_end|>é ponds")
    assert [token["piece"] for token in tokens(with_pieces=True)][:3] == ["<|im_end|>", [0xC3], [0xA9]]
    assert tokens()[0] not in tokens(parse_special=False)
    assert server.http.post("/tokenize", json={"content": "a" * 250_001}).status_code == 400


def test_an_alias_is_listed_and_answers_by_its_name(server):
    assert [model.id for model in server.openai.models.list()] == ["pond", "gpt-4o", "sticker"]
    for path in BODIES:
        assert post(server, path, model="gpt-4o").json()["model"] == "gpt-4o"
        assert post(server, path, model="gpt-5").status_code == 404


def test_only_the_allowed_page_and_host_may_call_and_only_with_the_key(server):
    def asked(method="GET", **headers):
        response = server.http.request(method, "/v1/models", headers=headers)
        return response.status_code, response.headers.get("access-control-allow-origin")

    keyless = {"X-Api-Key": ""}
    preflight = keyless | {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    assert asked(Origin=PAGE) == asked("OPTIONS", Origin=PAGE, **preflight) == (200, PAGE)
    assert asked(Origin=PAGE, **keyless) == (401, PAGE)
    assert asked("OPTIONS", Origin=PAGE, **keyless) == (401, PAGE)
    for other in (f"{PAGE}.org", "http://pond.example", f"{PAGE}:8443", "null"):
        assert asked(Origin=other) == asked("OPTIONS", Origin=other, **preflight) == (403, None)
    assert asked(Host="models.example:8000") == asked(Authorization=f"Bearer {KEY}", **keyless) == (200, None)
    assert asked(Host="other.models.example") == asked(Host="pond.example", Origin=PAGE) == (403, None)
    assert server.http.get("/metrics", headers=keyless).status_code == 401


@pytest.mark.parametrize(
    ("option", "value", "word"),
    [
        ("--allow-origin", PAGE, "--api-key"),
        ("--allow-origin", "http://localhost.example", "--api-key"),
        *(("--allow-origin", value, "no path") for value in ("*", "null", "localhost:3000", "http://localhost/app")),
        ("--allow-host", "http://models.example", "a name"),
        ("--alias", " ", "a name"),
    ],
)
def test_what_may_be_opened_is_checked_at_the_start(jz, folder, monkeypatch, option, value, word):
    monkeypatch.delenv("JZ_API_KEY", raising=False)
    jz("serve", "-m", folder, option, value).refuses(2, option, word)


def test_a_request_is_one_line_of_the_log_with_none_of_its_text(server):
    tools = [{"type": "secret\n\x1b[2J"}, {"type": "web_search"}]
    secret = {"input": "my secret", "instructions": "secret", "user": "secret", "client_metadata": {"a": "secret"}}
    usage = post(server, RESPONSES, tools=tools, **secret).json()["usage"]
    counts = rf"{usage['input_tokens']} tokens in \(\d+ cached\), {usage['output_tokens']} out"
    passed = r"Passed over: user, client_metadata, tool secret\?\?\?2J, tool web_search"
    assert re.fullmatch(rf"POST /v1/responses 200 in [\d.]+ s, {counts}\. {passed}", server.logged("client_metadata"))
    server.http.get("/no%0Awhere?key=secret")
    assert server.logged("where").startswith("GET /no%0Awhere 404 in ")
    assert server.log.count("secret") == 1


@pytest.mark.parametrize("place", ["server.routes.text.Job", "text.engine.begin_answer"], ids=["route", "worker"])
def test_an_unforeseen_error_is_logged_by_its_place_and_not_its_words(folder, monkeypatch, capfd, caplog, place):
    def fail(*given, **named):
        raise KeyError("my " + "secret")

    lines = []
    with serving_here(jiuzhang_cli.load(folder), lines.append) as server:
        monkeypatch.setattr(f"jiuzhang_cli.{place}", fail)
        response = post(server, CHAT)
    assert response.status_code == 500 and "KeyError" in response.json()["error"]["message"]
    assert re.match(r"A request failed with KeyError, at .* > test_protocol.py:\d+", lines[0])
    assert "secret" not in f"{response.text} {lines} {capfd.readouterr()} {caplog.text}"


def test_metrics_count_requests_and_tokens(server):
    def samples():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}

    before = samples()
    usage = post(server, CHAT).json()["usage"]
    post(server, CHAT, stream=True)
    post(server, CHAT, n=0)
    server.http.get("/elsewhere")
    gained = {key: value - before.get(key, 0) for key, value in samples().items()}
    assert gained["jz_prompt_tokens_total",] == 2 * usage["prompt_tokens"]
    assert gained["jz_written_tokens_total",] == 2 * usage["completion_tokens"]
    assert gained["jz_requests_total", CHAT, "200"] == gained["jz_first_token_seconds_count",] == 2
    assert gained["jz_requests_total", CHAT, "400"] == gained["jz_requests_total", "other", "404"] == 1


def test_a_model_with_no_template_says_so_at_the_start(own_llama):
    (own_llama / "chat_template.jinja").unlink()
    with serving(own_llama, "--alias", "pond") as server:
        assert "--chat-template" in server.log
        for path in BODIES:
            message = post(server, path).json()["error"]["message"]
            assert "--chat-template" in message and "raw" not in message
        assert server.openai.completions.create(model="pond", prompt="a", max_tokens=1).choices


def test_a_refusal_names_a_template_but_not_its_folder(folder, tmp_path):
    (tmp_path / "own.jinja").write_text("{{ raise_exception('No.') if messages }}")
    with serving_here(jiuzhang_cli.load(folder, chat_template=tmp_path / "own.jinja")) as server:
        assert post(server, CHAT).json()["error"]["message"].startswith("The chat template own.jinja refuses")


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file.read_bytes()).decode()}"


def test_a_picture_is_never_fetched_and_a_model_must_read_it(server, tmp_path):
    picture = qwen_checkpoints.noise_picture(tmp_path / "pond.png", 8, 8)
    Image.new("1", (8000, 8000)).save(tmp_path / "vast.png")
    for urls, words in [
        ([f"{server.http.base_url}/fetched"], "data: URL"),
        ([str(picture)], "data: URL"),
        (["data:image/png;base64,!!"], "base64"),
        (["data:image/png;base64,aGVsbG8="], "not a picture"),
        ([data_url(tmp_path / "vast.png")] * 2, "pixels"),
        ([data_url(picture)], "reads only text"),
    ]:
        content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        response = post(server, CHAT, messages=[{"role": "user", "content": content}])
        assert response.status_code == 400 and words in response.json()["error"]["message"]
    assert "fetched" not in server.log


def test_pictures_stay_where_each_api_put_them(tmp_path):
    folder = qwen_checkpoints.qwen(tmp_path / "pond", "qwen3_vl")
    files = [qwen_checkpoints.noise_picture(tmp_path / f"{side}.png", side, 64) for side in (64, 128)]

    def chat(text_type, picture_part):
        first, second = (picture_part(data_url(file)) for file in files)
        turns = [[{"type": text_type, "text": "This:"}, first], "Yes", [second, {"type": text_type, "text": "And?"}]]
        return [
            {"role": role, "content": turn} for role, turn in zip(["user", "assistant", "user"], turns, strict=True)
        ]

    expected = jiuzhang_cli.load(folder).generate(
        messages=chat("text", lambda url: {"type": "image"}), image=files, max_tokens=6
    )
    first, second = (f"<|vision_start|>{'<|image_pad|>' * count}<|vision_end|>" for count in (4, 8))
    turns = f"user\nThis:{first}", "assistant\nYes", f"user\n{second}And?"
    prompt = "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns) + "<|im_start|>assistant\n"
    assert expected.prompt_ids == jiuzhang_cli.load(folder).tokenize(prompt)

    blocks = chat("text", lambda url: {"type": "image", "source": {"type": "base64", "data": url.split(",")[1]}})
    with serving(folder) as server:
        replies = [
            post(server, CHAT, messages=chat("text", lambda url: {"type": "image_url", "image_url": {"url": url}})),
            post(server, RESPONSES, input=chat("input_text", lambda url: {"type": "input_image", "image_url": url})),
            post(server, MESSAGES, messages=blocks),
        ]
        assert [text_of(reply) for reply in replies] == [expected.text] * 3
        counted = server.anthropic.messages.count_tokens(model="pond", messages=blocks)
        assert counted.input_tokens == len(expected.prompt_ids)


def test_the_picture_apis_usual_keys_are_taken(server):
    def drawn(**keys):
        usual = {"moderation": "low", "partial_images": 0, "size": "auto", "extra_body": {"steps": 1, "seed": 1}}
        found = server.openai.images.generate(prompt="a frog", output_format="jpeg", **usual, **keys)
        return base64.b64decode(found.data[0].b64_json)

    small = drawn(output_compression=20)
    assert len(small) < len(drawn()) and Image.open(io.BytesIO(small)).format == "JPEG"
