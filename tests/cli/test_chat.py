"""`jz chat`, through a pipe and on a terminal."""

import json
import os
import pty
import readline
import select
import signal
import subprocess
from functools import partial
from pathlib import Path

import pytest

import jiuzhang_cli
from jiuzhang_cli.text.conversation import Conversation
from tests.helpers import checkpoints
from tests.helpers.processes import JZ, STORED


def test_each_turn_is_answered_as_gen_text_answers_the_saved_messages(jz, llama):
    options = ["-m", llama, "-n", 6]
    typed = "\ufeffWhy?\r\n/save first.json\nWrong\n/undo\n\n//And\\\nthen?\n/save 'my chat.json'\n/exit\nUnread\n"
    assert jz("chat", *options, "--system", "Be brief.", stdin=typed.encode()).code == 0
    saved = json.loads(Path("my chat.json").read_text())
    assert [message["content"] for message in saved if message["role"] != "assistant"] == [
        "Be brief.",
        "Why?",
        "/And\nthen?",
    ]
    assert (
        saved[-1]["content"]
        == jz("gen-text", "/And\nthen?", *options, "--messages", "first.json", "--json").json["text"]
    )
    for start in (["--messages", "first.json"], []):
        typed = b"" if start else b"Hello\n/clear\n/load first.json\n"
        assert jz("chat", *options, *start, stdin=typed + b"//And\\\nthen?\n/save again.json\n").code == 0
        assert json.loads(Path("again.json").read_text()) == saved


def test_a_loaded_request_brings_its_options(jz, llama):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "temperature": 1.5, "seed": 4}
    Path("request.json").write_text(json.dumps(body))
    for flags in ([], ["-n", 7]):
        expected = jz("gen-text", "Why?", "-m", llama, "--messages", "request.json", *flags, "--json").json["text"]
        assert jz("chat", "-m", llama, *flags, stdin=b"/load request.json\nWhy?\n").text == expected + "\n"


def test_a_turn_reads_neither_the_earlier_questions_nor_their_answers(own_llama):
    letters = jiuzhang_cli.load(own_llama).tokenize("ZQXJ")  # which no merge joins, so an answer's text gives its ids
    others = [token for token in range(checkpoints.VOCABULARY) if token not in letters]
    checkpoints.edit_json(own_llama / "generation_config.json", suppress_tokens=others)
    model = jiuzhang_cli.load(own_llama)
    request = jiuzhang_cli.TextRequest(system="Ponds. " * 20, max_tokens=9, logprobs=1)
    conversation = Conversation(model.text, "llama", request)
    tickets = []
    submit = conversation.engine.submit
    conversation.engine.submit = lambda request: tickets.append(submit(request)) or tickets[-1]
    for question in ("Why?", "And then? " * 30):
        conversation.ask(question, lambda text: None)
    first, second = (ticket.result() for ticket in tickets)
    assert second.shared_tokens == len(first.prompt_ids) + 8
    fresh = model.generate(ids=second.prompt_ids, max_tokens=9, logprobs=1)
    assert second.token_ids == fresh.token_ids
    assert second.token_logprobs == fresh.token_logprobs


def test_mistakes_cost_no_file(jz, llama):
    Path("notes.txt").write_text("Mine")
    jz("chat", "-m", llama, "--system", "Be brief.", stdin=b"/save notes.txt\n").refuses(2, "notes.txt")
    jz("chat", "-m", llama, stdin=b"/sav x\n").refuses(2, "/help")
    assert Path("notes.txt").read_text() == "Mine"


def test_on_a_terminal_an_interruption_stops_only_the_answer_and_history_recalls_a_line(own_llama, tmp_path):
    (letter,) = jiuzhang_cli.load(own_llama).tokenize("Z")
    others = [token for token in range(checkpoints.VOCABULARY) if token != letter]
    checkpoints.edit_json(own_llama / "generation_config.json", suppress_tokens=others)
    checkpoints.edit_json(own_llama / "config.json", max_position_embeddings=200_000)
    os.mkfifo(tmp_path / "slow.json")
    ours, theirs = pty.openpty()
    settings = {"stdin": theirs, "stdout": theirs, "stderr": theirs, "env": os.environ | {"TERM": "xterm"}}
    # Only GNU's library tells a paste from typing.
    question = "Why?" if "libedit" in readline.__doc__ else "Ponds freeze.\nWhy?"
    typed = f"\x1b[200~{question}\x1b[201~\n".encode() if "\n" in question else b"Why?\n"
    # A shell starts a background job with interruptions ignored.
    settings["preexec_fn"] = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([JZ, "chat", "-m", own_llama, "-n", "90000"], cwd=tmp_path, **settings) as chat:

        def wait_for(text):
            seen = b""
            while text not in seen:
                assert select.select([ours], [], [], 90)[0], seen
                seen += os.read(ours, 4096)

        def type_at_prompt(keys):
            wait_for(b">>> ")
            os.write(ours, keys)

        try:
            type_at_prompt(b"/nonsense\n")
            for keys in (typed, b"\x1b[A\n"):
                type_at_prompt(keys)
                wait_for(b"ZZZZZ")
                chat.send_signal(signal.SIGINT)
            type_at_prompt(b"/save chat.json\n")
            type_at_prompt(b"/load slow.json\n")
            with (tmp_path / "slow.json").open("w"):  # this returns once the chat is reading the pipe
                chat.send_signal(signal.SIGINT)
            type_at_prompt(b"/exit\n")
            assert chat.wait(60) == 0
        finally:
            chat.kill()
    saved = json.loads((tmp_path / "chat.json").read_text())
    assert [message["content"] for message in saved[::2]] == [question, question]
    assert all(5 <= message["content"].count("Z") < 90_000 for message in saved[1::2])


@pytest.mark.parametrize(
    ("typed", "word"),
    [(b"/save chat.json", "nothing to save"), (b"/load ~no-such-user/chat.json", "Cannot read"), (b"caf\xe9", "UTF-8")],
)
def test_a_slip_is_explained(jz, llama, typed, word):
    jz("chat", "-m", llama, stdin=typed).refuses(2, word)
    assert not Path("chat.json").exists()


def talk(jz, llama, typed, *options):
    return jz("chat", "-m", llama, "-n", 2, *options, stdin=typed.encode())


def held(name):
    return json.loads(Path(name).read_text())


def test_another_conversation_is_replaced_only_when_asked(jz, llama):
    assert talk(jz, llama, "One\n/save a.json\nTwo\n/save a.json\n/undo\n/save a.json\n").code == 0
    first = held("a.json")
    assert len(first) == 2
    for typed in ("Other\n", "/load a.json\n/clear\nOther\n"):
        outcome = talk(jz, llama, typed + "/save a.json\n")
        assert outcome.code == 2 and "/save!" in outcome.stderr and held("a.json") == first
    assert talk(jz, llama, "One\nMore\n/save a.json\n").code == 0  # it goes on from what the file holds
    assert talk(jz, llama, "Other\n/save! a.json\n").code == 0
    assert held("a.json")[0]["content"] == "Other"
    Path("numbers.json").write_text("[1]")
    assert talk(jz, llama, "Other\n/save! numbers.json\n").code == 2 and held("numbers.json") == [1]


def test_loading_keeps_the_system_text(jz, llama):
    Path("plain.json").write_text('[{"role": "user", "content": "Hi"}]')
    typed = "/load plain.json\n/save both.json\n/load both.json\n/save both.json\n"
    assert talk(jz, llama, typed, "--system", "Be brief.").code == 0
    assert [message["content"] for message in held("both.json")] == ["Be brief.", "Hi"]
    talk(jz, llama, "/load both.json\n", "--system", "Be long.").refuses(2, "both.json", "--system")


MARKED = [
    {"role": "user", "content": [{"type": "text", "text": "Hi"}], "id": "m1"},
    {"role": "assistant", "content": "Hello", "weight": 0, "annotations": []},
]


@pytest.mark.parametrize("body", [None, {"seed": 4, "metadata": {"mine": "1"}}, {"system": "Be brief."}])
@pytest.mark.parametrize(("typed", "options"), [("/load a.json\n", []), ("", ["--messages", "a.json"])])
def test_a_save_gives_back_all_that_was_loaded(jz, llama, body, typed, options):
    original = body | {"messages": MARKED} if body else MARKED
    Path("a.json").write_text(json.dumps(original))
    assert talk(jz, llama, typed + "/save same.json\nWhy?\n/save a.json\n", *options).code == 0
    assert held("same.json") == original
    longer = held("a.json")["messages"] if body else held("a.json")
    assert longer[:3] == [*MARKED, {"role": "user", "content": "Why?"}]


def test_a_chat_that_an_earlier_release_saved_opens_whole(jz, llama):
    assert talk(jz, llama, f"/load {STORED / 'chat-0.2.json'}\n/save again.json\n").code == 0
    assert held("again.json") == held(STORED / "chat-0.2.json") and len(held("again.json")) == 5
