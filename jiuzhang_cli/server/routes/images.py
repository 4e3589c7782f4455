"""/v1/images/generations"""

import json
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from jiuzhang_cli.declared import options_of
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.server.bodies import read_body, unless_client_leaves
from jiuzhang_cli.server.image_worker import ImageWorker
from jiuzhang_cli.server.refusals import json_response

MOST_PICTURES = 10
FORMATS = ("png", "jpeg", "webp")
HARMLESS = ("model", "user", "output_format")
# Features that are not implemented, each with the value at which it is off.
NEUTRAL = {"response_format": "b64_json", "quality": "auto", "background": "auto", "size": "auto", "stream": False}
# Our options that a body may set under their own names.
OPTIONS = [name for name, rules in options_of(ImageRequest).items() if not rules.names_files and name != "count"]


async def generate(worker: ImageWorker, request: Request) -> Response:
    body = await read_body(request, worker.model.name)
    format = body.get("output_format") or "png"
    if format not in FORMATS:
        raise UsageError(f"`output_format` must be one of {', '.join(FORMATS)}.")
    return json_response(await unless_client_leaves(request, worker.draw(_image_request(body), format)))


def _image_request(body: dict[str, Any]) -> ImageRequest:
    keywords = {}
    for key, value in body.items():
        if value is None or key in HARMLESS or (key in NEUTRAL and value == NEUTRAL[key]):
            continue
        if key in NEUTRAL and key not in OPTIONS:
            raise UsageError(f"`{key}` is supported only as {json.dumps(NEUTRAL[key])}.")
        if key != "n" and key not in OPTIONS:
            raise UsageError(f"`{key[:40]}` is not supported. Remove it.")
        keywords["count" if key == "n" else key] = value
    request = ImageRequest(**keywords)
    if (request.count or 1) > MOST_PICTURES:
        raise UsageError(f"`count` must be at most {MOST_PICTURES}.")
    return request
