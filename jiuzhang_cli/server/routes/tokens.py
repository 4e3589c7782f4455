"""/tokenize and /v1/messages/count_tokens"""

from functools import partial
from typing import Annotated, Any

from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response

from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Plain, Tokenizer, opening_ids
from jiuzhang_cli.server.apis.messages import read_messages_call
from jiuzhang_cli.server.apis.messages_body import CountingBody
from jiuzhang_cli.server.bodies import read_body, unless_client_leaves
from jiuzhang_cli.server.records import record_of
from jiuzhang_cli.server.refusals import json_response
from jiuzhang_cli.server.text_worker import TextWorker
from jiuzhang_cli.text.openai.declaring import Body
from jiuzhang_cli.text.openai.spelling import Spelling

# Tokenising takes hundreds of bytes a character, and every answer waits for it.
MOST_CHARACTERS = 250_000


class TokenizeBody(Body, kw_only=True):
    """The body of a call to /tokenize, with llama.cpp's keys."""

    model: str = ""
    content: Annotated[str, Meta(max_length=MOST_CHARACTERS)]
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


async def tokenize(worker: TextWorker, request: Request) -> Response:
    body = TokenizeBody.read(await read_body(request, worker.model.name, worker.aliases))
    tokens = await unless_client_leaves(request, worker.run(partial(_tokens, worker.model.text.tokenizer, body)))
    return json_response({"tokens": tokens})


async def count_tokens(worker: TextWorker, request: Request) -> Response:
    call = read_messages_call(await read_body(request, worker.model.name, worker.aliases), CountingBody)
    record_of(request).passed_over += call.passed_over
    worker.check(call)
    ids = await unless_client_leaves(request, worker.run(partial(worker.model.text.prompt_ids, *call.requests())))
    return json_response({"input_tokens": len(ids)})


def _tokens(tokenizer: Tokenizer, body: TokenizeBody) -> list[Any]:
    if body.parse_special:
        ids = tokenizer.encode(body.content, body.add_special)
    else:
        ids = [*opening_ids(tokenizer)] * body.add_special + tokenizer.encode_pieces([Plain(body.content)])
    if not body.with_pieces:
        return ids
    spelling = Spelling(tokenizer)
    pieces = {token: _text_or_bytes(spelling.bytes_of(token)) for token in set(ids)}
    return [{"id": token, "piece": pieces[token]} for token in ids]


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
