"""/v1/images/generations, and the thread that draws its pictures."""

import asyncio
import time
from base64 import b64encode
from concurrent.futures import CancelledError, Future
from queue import SimpleQueue
from threading import Event, Thread
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response

from jiuzhang_cli.declared import options_of
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.images.saving import encoded
from jiuzhang_cli.model import Model
from jiuzhang_cli.server.bodies import read_body, unless_client_leaves
from jiuzhang_cli.server.records import record_of
from jiuzhang_cli.server.refusals import Refusal, json_response
from jiuzhang_cli.text.openai.declaring import Body

MOST_QUEUED = 16


class ImageJob(NamedTuple):
    request: ImageRequest
    format: str
    quality: int
    reply: Future[dict[str, Any]]
    is_unwanted: Event


class ImageWorker:
    """Draws one request at a time, on a thread of its own."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.queued = 0
        self._inbox: SimpleQueue[ImageJob] = SimpleQueue()

    def start(self) -> None:
        """Start the thread. Unlike a pool's, it does not keep a stopped server waiting for a step or a download."""
        Thread(target=self._work, name="jz-pictures", daemon=True).start()

    async def draw(self, request: ImageRequest, format: str, quality: int) -> dict[str, Any]:
        """Queue a request and wait for its reply. Cancelling this stops the drawing after its current step."""
        if self.queued >= MOST_QUEUED:
            raise Refusal(429, f"The queue of {MOST_QUEUED} picture requests is full. Try again soon.")
        self.queued += 1
        job = ImageJob(request, format, quality, reply=Future(), is_unwanted=Event())
        self._inbox.put(job)
        try:
            return await asyncio.wrap_future(job.reply)
        finally:
            job.is_unwanted.set()
            self.queued -= 1

    def _work(self) -> None:
        while True:
            self._answer(self._inbox.get())

    def _answer(self, job: ImageJob) -> None:
        if not job.reply.set_running_or_notify_cancel():  # its client left while it waited
            return
        try:
            job.reply.set_result(self._drawn(job))
        except Exception as error:
            job.reply.set_exception(error)

    def _drawn(self, job: ImageJob) -> dict[str, Any]:
        def check_wanted() -> None:
            if job.is_unwanted.is_set():
                raise CancelledError

        data = []
        with self.model.unchanged_weights():
            drawing = self.model.pictures.prepare(job.request)
            for seed in drawing.seeds:
                content = encoded(drawing.picture(seed, check_wanted), job.format.upper(), job.quality)
                data.append({"b64_json": b64encode(content).decode(), "seed": seed})
        return {"created": int(time.time()), "data": data, "output_format": job.format, "warnings": drawing.warnings}


MOST_PICTURES = 10
# Our options that a body may set under their own names.
OPTIONS = {name: rules for name, rules in options_of(ImageRequest).items() if name != "count"}


class ImageBody(Body, kw_only=True):
    harmless = ("user", "safety_identifier", "moderation")

    model: str = ""
    n: Annotated[int, Meta(ge=1, le=MOST_PICTURES)] | None = None
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: Annotated[int, Meta(ge=0, le=100)] = 100  # which is a quality, and nothing to a PNG
    # Features that are not implemented, each with the value at which it is off.
    response_format: Literal["b64_json"] = "b64_json"
    quality: Literal["auto"] = "auto"
    background: Literal["auto"] = "auto"
    stream: Literal[False] = False
    partial_images: Literal[0] = 0


async def generate(worker: ImageWorker, request: Request) -> Response:
    body = ImageBody.read(await read_body(request, worker.model.name), OPTIONS)
    record_of(request).passed_over += body.passed_over
    if body.options.get("size") == "auto":  # OpenAI's default, and not ours, which follows a given picture
        del body.options["size"]
    drawing = worker.draw(ImageRequest(**body.options, count=body.n), body.output_format, body.output_compression)
    return json_response(await unless_client_leaves(request, drawing))
