"""One caller cannot hurt another: not by a slow schema, a slow template, a wrong type or a silent connection."""

import asyncio
import json
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

import jiuzhang_cli
from jiuzhang_cli.server import connections
from tests.helpers import checkpoints
from tests.helpers.processes import INPUTS, PIPES

CHAT, COMPLETION = "/v1/chat/completions", "/v1/completions"
WHY = {"messages": [{"role": "user", "content": "Why?"}], "max_tokens": 2}
SLOW_FOR_ONE_WORD = (
    "{% if messages[0].content == 'slow' %}"
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SLOW_SCHEMA = {"const": {"a" * 70 + "!": 1}, "patternProperties": {"^(a|aa)+$": {"type": "integer"}}}
HALF_A_HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
HALF_A_BODY = HALF_A_HEAD + b"Content-Length: 9\r\n\r\n{"
WITH_64_DESCRIPTORS = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))"
IMPATIENT = "from jiuzhang_cli.server import connections as c; c.MOST_HEAD_SECONDS = 0.5; c.SWEEP_SECONDS = 0.1"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = checkpoints.llama(tmp_path_factory.mktemp("served") / "pond")
    (folder / "chat_template.jinja").write_text(SLOW_FOR_ONE_WORD)
    return folder


class Served:
    def __init__(self, process):
        self.process = process
        address = urlsplit(process.stdout.readline().strip())
        assert address.hostname == "127.0.0.1", process.stderr.read()
        self.address = (address.hostname, address.port)

    def sent(self, body, path=CHAT):
        connection = HTTPConnection(*self.address, timeout=60)
        connection.request("POST", path, json.dumps(body))
        return connection

    def ask(self, body, path=CHAT):
        connection = self.sent(body, path)
        response = connection.getresponse()
        outcome = response.status, response.read().decode()
        connection.close()
        return outcome

    def silent(self, start):
        connection = socket.create_connection(self.address, timeout=60)
        connection.sendall(start)
        return connection

    def ends_cleanly(self):
        self.process.send_signal(signal.SIGTERM)
        return (self.process.communicate(timeout=60), self.process.returncode) == (("", ""), 0)


@contextmanager
def serving(folder, setup="pass"):
    program = f"{setup}; from jiuzhang_cli.__main__ import main; main()"
    command = [sys.executable, "-c", program, "serve", "-m", folder, "--port", "0", "-q"]
    with subprocess.Popen(command, text=True, **PIPES) as process:
        try:
            yield Served(process)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder) as served:
        yield served


def test_the_assistants_text_is_continued(server, folder):
    messages = json.loads((INPUTS / "assistant-prefill.json").read_text())
    model = jiuzhang_cli.load(folder)
    ids = model.tokenize(
        "<|im_start|>user\nName a colour.<|im_end|>\n<|im_start|>assistant\nMy favourite colour is deep"
    )
    for switches in ({}, {"continue_final_message": True}):
        reply = json.loads(server.ask({"messages": messages, "max_tokens": 8, "seed": -1, **switches})[1])
        assert reply["usage"]["prompt_tokens"] == len(ids)
        assert reply["choices"][0]["message"]["content"] == model.generate(ids=ids, max_tokens=8).text


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("wrong", [{"response_format": {"$ref": "#"}}, {"stop": [1]}, {"stop": 1}], ids=str)
def test_a_schema_that_leads_nowhere_and_a_number_as_a_stop_are_400(server, wrong, streams):
    assert server.ask(WHY | wrong | {"stream": streams})[0] == 400


def test_no_field_takes_a_list_of_the_wrong_items(server):
    fields = ["messages", "prompt", "system", "stop", "choice", "tools", "response_format", "chat_template_kwargs"]
    fields += ["max_tokens", "seed", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "logprobs", "n"]
    fields += ["top_logprobs", "stream", "stream_options", "echo", "ignore_eos", "modalities", "add_generation_prompt"]
    for path, body in ((CHAT, WHY), (COMPLETION, {"prompt": "Why?"})):
        for field in fields:
            for wrong in ([None, None], [True, False], [[None]], {"type": [5]}):
                assert server.ask(body | {field: wrong}, path)[0] == 400, (path, field, wrong)
    for key in ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content", "thinking"):
        for wrong in (5, [5], [None], {"text": 5}, [{"function": 5}]):
            message = {"role": "assistant", "content": "a", key: wrong}
            assert server.ask(WHY | {"messages": [message]})[0] == 400, (key, wrong)


def test_a_slow_template_fails_alone(server):
    slow = server.sent(WHY | {"messages": [{"role": "user", "content": "slow"}]})
    assert server.ask(WHY)[0] == 200
    assert "seconds" in slow.getresponse().read().decode()


def test_a_slow_pattern_fails_alone_and_holds_up_no_termination(folder):
    body = WHY | {"response_format": SLOW_SCHEMA, "max_tokens": 200}
    with serving(folder) as server:
        slow = server.sent(body)
        assert server.ask(WHY)[0] == 200
        response = slow.getresponse()
        assert response.status == 400 and "too long to check" in response.read().decode()
        last = server.sent(body | {"stream": True}).getresponse()
        assert last.status == 200 and server.ends_cleanly()


@pytest.mark.parametrize("start", [b"", HALF_A_BODY], ids=["silent", "half a body"])
def test_more_silent_connections_than_descriptors_shut_nobody_out(folder, start):
    with serving(folder, WITH_64_DESCRIPTORS) as server:
        with ExitStack() as stack:
            for _ in range(70):
                stack.enter_context(server.silent(start))
            assert server.ask(WHY)[0] == 200
        assert server.ends_cleanly()


def test_a_connection_without_a_request_is_closed_but_a_slow_answer_is_not(folder):
    with serving(folder, IMPATIENT) as server, server.silent(b"") as silent, server.silent(HALF_A_HEAD) as halting:
        assert "seconds" in server.ask(WHY | {"messages": [{"role": "user", "content": "slow"}]})[1]
        assert silent.recv(1) == halting.recv(1) == b""


def test_the_end_of_a_stream_does_not_make_the_next_request_on_its_connection_look_idle(folder):
    bodies = [
        json.dumps(WHY | more) for more in ({"stream": True}, {"messages": [{"role": "user", "content": "slow"}]})
    ]
    both = "".join(f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(b)}\r\n\r\n{b}" for b in bodies)
    with serving(folder, IMPATIENT) as server, server.silent(both.encode()) as connection:
        replies = connection.makefile("rb").read()
    assert b"[DONE]" in replies and b"seconds" in replies


def test_a_connection_whose_reply_is_never_read_is_closed(monkeypatch):
    monkeypatch.setattr(connections, "MOST_HEAD_SECONDS", 1000)
    monkeypatch.setattr(connections, "MOST_STALLED_SECONDS", 0.1)
    monkeypatch.setattr(connections, "SWEEP_SECONDS", 0.05)
    is_closed = asyncio.Event()

    class LongReply(asyncio.Protocol):
        def connection_made(self, transport):
            transport.write(bytes(1 << 25))

        def connection_lost(self, error):
            is_closed.set()

    async def serve_until_closed(listener):
        accepting = asyncio.create_task(connections.Connections(lambda app_state: LongReply()).serve(listener))
        await asyncio.wait_for(is_closed.wait(), 60)
        accepting.cancel()

    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        asyncio.run(serve_until_closed(listener))
    assert is_closed.is_set()
