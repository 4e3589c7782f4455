"""`jz serve` on loopback, through OpenAI's own client."""

import base64
import io
import json
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
import openai
import pytest
from PIL import Image

import jiuzhang_cli
from tests.helpers import checkpoints
from tests.helpers.processes import JZ, PIPES

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions
KEY = "open-sesame"
WHY = [{"role": "user", "content": "Why do ponds freeze?"}]
POISON = 130  # a token whose embedding is NaN, and that no text here has
ENDLESS = {"prompt": [9], "max_tokens": 60_000, "ignore_eos": True, "no_lookahead": True, "stream": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = checkpoints.llama(tmp_path_factory.mktemp("served") / "pond", max_position_embeddings=65536)

    def poison(weights):
        weights["model.embed_tokens.weight"][POISON] = float("nan")

    checkpoints.edit_weights(folder / "model.safetensors", poison)
    checkpoints.edit_json(folder / "generation_config.json", suppress_tokens=[POISON])
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return jiuzhang_cli.load(folder)


@contextmanager
def serving(folder):
    command = [JZ, "serve", "-m", folder, "--port", "0", "--api-key", KEY, "--max-queue", "20", "-q"]
    with subprocess.Popen(command, text=True, **PIPES) as process:
        try:
            address = process.stdout.readline().strip()
            assert address.startswith("http://127.0.0.1:"), process.stderr.read()
            yield process, openai.OpenAI(base_url=address, api_key=KEY, max_retries=0)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def client(folder):
    with serving(folder) as (_, client):
        yield client


def sent(client, body=None, path="/v1/completions", **headers):
    """Send a request, and give the connection with its response unread."""
    connection = HTTPConnection(urlsplit(str(client.base_url)).netloc, timeout=120)
    content = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request("POST" if body else "GET", path, content, {"Authorization": f"Bearer {KEY}"} | headers)
    return connection


def wait_for_queue(client, count):
    deadline = time.monotonic() + 120
    while json.load(sent(client, path="/health").getresponse())["queued"] != count:
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("options", [{}, {"temperature": 1.5, "top_p": 0.9, "seed": 4}, {"stop": ["e", "a"]}], ids=str)
def test_a_chat_is_the_commands_answer_whole_or_streamed(jz, client, folder, options):
    flags = [f"--{key.replace('_', '-')}={one}" for key, value in options.items() for one in np.atleast_1d(value)]
    expected = jz("gen-text", WHY[0]["content"], "-m", folder, "-n", 40, "--json", "--logprobs", 2, *flags).json
    call = {"model": "pond", "messages": WHY, "max_tokens": 40, "logprobs": True, "top_logprobs": 2, **options}
    whole = client.chat.completions.create(**call)
    (choice,) = whole.choices
    assert choice.message.content == expected["text"]
    assert choice.finish_reason == {"eos": "stop"}.get(expected["finish_reason"], expected["finish_reason"])
    assert [entry.logprob for entry in choice.logprobs.content] == expected["token_logprobs"]
    assert [entry.top_logprobs[1].logprob for entry in choice.logprobs.content] == [
        p[1][1] for p in expected["logprobs"]
    ]
    *chunks, last = client.chat.completions.create(**call, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected["text"]
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == choice.logprobs.content
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [choice.finish_reason]
    counts = (len(expected["prompt_ids"]), len(expected["token_ids"]))
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == counts
    assert last.usage.prompt_tokens_details.cached_tokens == counts[0] - 1


def test_completions_echo_and_score_their_prompts(client, model):
    texts = ["Why do ponds freeze?", "a red apple " * 150]
    prompts = [model.tokenize(text) for text in texts]
    found = client.completions.create(model="pond", prompt=prompts, max_tokens=0, echo=True, logprobs=1)
    for choice, text in zip(found.choices, texts, strict=True):
        assert choice.text == "".join(choice.logprobs.tokens) == text and choice.logprobs.token_logprobs[0] is None
        np.testing.assert_allclose(choice.logprobs.token_logprobs[1:], model.score(text).token_logprobs, atol=1e-4)
    assert found.usage.completion_tokens == 0
    chunks = client.completions.create(model="pond", prompt=texts[0], echo=True, stream=True)
    assert (
        "".join(chunk.choices[0].text for chunk in chunks)
        == texts[0] + model.generate(texts[0], raw=True, max_tokens=16).text
    )


def test_the_clients_own_messages_can_be_sent_back(client):
    call = {"model": "pond", "messages": WHY, "extra_body": {"schema": {"const": {"depth": 1}}}}
    with client.chat.completions.stream(**call) as stream:
        message = stream.get_final_completion().choices[0].message.model_dump()
    assert message["role"] == "assistant"
    answered = [*WHY, message | {"parsed": {"depth": 1}}]  # as the client's `parse` leaves it
    assert client.chat.completions.create(model="pond", messages=answered + WHY, max_tokens=1).choices


@pytest.mark.parametrize("streams", [False, True])
def test_a_tokens_offset_is_where_it_starts_in_the_text(client, streams):
    prompt = "a 🦆 pond"
    only_digits = {"schema": {"const": 1234}}
    call = {"model": "pond", "prompt": prompt, "echo": True, "logprobs": 0, "extra_body": only_digits}
    found = client.completions.create(**call, stream=streams)
    choices = [part.choices[0] for part in (found if streams else [found])]
    text = "".join(choice.text for choice in choices)
    tokens = [token for choice in choices for token in choice.logprobs.tokens]
    offsets = [offset for choice in choices for offset in choice.logprobs.text_offset]
    assert text == prompt + "1234" and "bytes:\\xf0" in tokens
    for token, offset in zip(tokens, offsets, strict=True):
        assert text.startswith("🦆" if token.startswith("bytes:") else token, offset)


def test_a_response_format_binds_the_answer(client):
    schema = {
        "type": "object",
        "properties": {"depth": {"enum": [1, 2]}},
        "required": ["depth"],
        "additionalProperties": False,
    }
    shape = {"type": "json_schema", "json_schema": {"name": "pond", "schema": schema, "strict": True}}
    found = client.chat.completions.create(model="pond", messages=WHY, response_format=shape)
    assert json.loads(found.choices[0].message.content) in ({"depth": 1}, {"depth": 2})


def test_a_picture_is_the_commands(client):
    assert [model.id for model in client.models.list()] == ["pond", "sticker"]
    found = client.images.generate(prompt="a frog", n=2, response_format="b64_json", extra_body={"seed": 3, "steps": 2})
    expected = jiuzhang_cli.load("sticker").draw("a frog", seed=4, steps=2).images[0]
    assert Image.open(io.BytesIO(base64.b64decode(found.data[1].b64_json))).tobytes() == expected.tobytes()


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("tools", "tools.json", "tools"),
        ("n", 0, "n"),
        ("presence_penalty", 3, "presence_penalty"),
        ("temperature", -1, "temperature"),
        ("top_logprobs", 2, "top_logprobs"),
        ("messages", "chat.json", "messages"),
        ("image", "pond.png", "image"),
        ("response_format", "pond.schema.json", "response_format"),
        ("chat_template_kwargs", {"unused": 1}, "chat_template_kwargs"),
        (
            "messages",
            [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "pond.png"}}]}],
            "messages",
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_take_effect_or_names_a_file_is_a_400(client, key, value, named, streams):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="pond", messages=WHY, stream=streams, extra_body={key: value})
    assert caught.value.param == named


@pytest.mark.parametrize(
    ("status", "body", "path", "headers"),
    [
        (401, None, "/v1/models", {"Authorization": "Bearer other"}),
        (200, None, "/health", {"Authorization": ""}),
        (403, None, "/v1/models", {"Host": "pond.example"}),
        (403, {"prompt": "a"}, "/v1/completions", {"Origin": "null"}),
        (404, {"prompt": "a", "model": "smollm2"}, "/v1/completions", {}),
        (404, {"input": "a"}, "/v1/moderations", {}),
        (400, b"{not json", "/v1/completions", {}),
        (400, b"[" * 100_000, "/v1/completions", {}),
        (400, {"prompt": "\ud800"}, "/v1/completions", {}),
        (400, {"prompt": "a", "top_logprobs": 2}, "/v1/completions", {}),
        (400, {"prompt": [10**6]}, "/v1/completions", {}),
        (413, b" ", "/v1/completions", {"Content-Length": "4000001"}),
        (413, {"prompt": ["a"] * 21}, "/v1/completions", {}),
        (400, {"prompt": "a", "init": "pond.png"}, "/v1/images/generations", {}),
        (400, {"prompt": "a", "response_format": "url"}, "/v1/images/generations", {}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_guards(client, status, body, path, headers):
    response = sent(client, body, path, **headers).getresponse()
    assert response.status == status and ("error" in json.load(response)) == (status != 200)
    assert not [name for name, _ in response.getheaders() if name.lower().startswith("access-control")]


def test_a_refusal_names_the_model_but_not_its_folder(client, folder):
    tools = [{"type": "function", "function": {"name": "measure"}}]  # for which the chat template has no place
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="pond", messages=WHY, tools=tools)
    assert "pond" in caught.value.message and str(folder.parent) not in caught.value.message


def test_requests_together_are_as_alone_and_a_nan_fails_alone(client, model):
    def answer(token):
        try:
            return client.completions.create(model="pond", prompt=[9] * 60 + [token], max_tokens=50).choices[0].text
        except openai.InternalServerError as error:
            return "NaN" in error.message

    tokens = range(POISON - 9, POISON + 9)
    expected = [token == POISON or model.generate(ids=[9] * 60 + [token], max_tokens=50).text for token in tokens]
    with ThreadPoolExecutor(len(tokens)) as pool:
        assert list(pool.map(answer, tokens)) == expected


def test_streams_that_run_together_have_the_text_of_lone_runs(client, model):
    prompts = [[9, 10 + number] for number in range(6)]

    def streamed(ids):
        call = {"model": "pond", "prompt": ids, "max_tokens": 300, "stream": True, "extra_body": {"ignore_eos": True}}
        return "".join(chunk.choices[0].text for chunk in client.completions.create(**call))

    with ThreadPoolExecutor(len(prompts)) as pool:
        texts = list(pool.map(streamed, prompts))
    assert texts == [model.generate(ids=ids, max_tokens=300, ignore_eos=True).text for ids in prompts]


def test_slow_clients_hold_up_nobody_and_those_that_leave_are_cancelled(client):
    unread = [sent(client, ENDLESS | {"stream": index == 0}) for index in range(2)]
    with socket.create_connection((unread[0].host, unread[0].port)) as unfinished:
        unfinished.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n")
        wait_for_queue(client, 2)
        assert client.completions.create(model="pond", prompt="Why?", max_tokens=2).usage.completion_tokens == 2
    unread.append(sent(client, ENDLESS | {"prompt": [[9]] * 18}))
    wait_for_queue(client, 20)
    with pytest.raises(openai.RateLimitError):
        client.completions.create(model="pond", prompt="Why?")
    for connection in unread:
        connection.close()
    wait_for_queue(client, 0)
    assert client.completions.create(model="pond", prompt="Why?", max_tokens=2).usage.completion_tokens == 2


def test_a_termination_answers_what_is_running_and_ends_cleanly(folder):
    with serving(folder) as (process, client):
        waiting = sent(client, ENDLESS | {"stream": False})
        stream = sent(client, ENDLESS).getresponse()
        drawing = sent(client, {"prompt": "a frog", "steps": 1000, "n": 10}, "/v1/images/generations")
        half_sent = sent(client, b"{", **{"Content-Length": "9"})
        wait_for_queue(client, 3)
        process.send_signal(signal.SIGTERM)
        assert "shutting down" in stream.read().decode().splitlines()[-2]
        assert [call.getresponse().status for call in (waiting, drawing, half_sent)] == [503] * 3
        assert (process.communicate(timeout=60), process.returncode) == (("", ""), 0)


def test_refusals_at_the_start(jz, folder, monkeypatch):
    monkeypatch.delenv("JZ_API_KEY", raising=False)
    jz("serve", "-m", folder, "--host", "0.0.0.0").refuses(2, "--api-key")
    jz("serve", "-m", folder, "--api-key", "").refuses(2, "--api-key")
    too_small = jz("serve", "-m", folder, "--port", 0, "--max-memory", "2MB")
    too_small.refuses(4, "--max-memory allows 2.0 MB", "smaller model")
    assert "prompt" not in too_small.stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        jz("serve", "-m", folder, "--port", taken.getsockname()[1]).refuses(2, "--port")


def test_health_is_503_once_the_weights_have_been_written_to(own_llama):
    with serving(own_llama) as (_, client):
        assert sent(client, path="/health").getresponse().status == 200
        (own_llama / "model.safetensors").touch()
        response = sent(client, path="/health").getresponse()
        assert response.status == 503 and b"safetensors" not in response.read()


def test_the_logprobs_that_a_reply_may_hold_are_bounded(client):
    call = {"model": "pond", "echo": True, "logprobs": 20, "max_tokens": 0}
    with pytest.raises(openai.APIStatusError, match="413.*logprobs"):
        client.completions.create(prompt=[[5] * 3000] * 10, **call)
    assert len(client.completions.create(prompt=[5] * 20, **call).choices[0].logprobs.tokens) == 20
