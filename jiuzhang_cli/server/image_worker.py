"""The thread that draws the server's pictures."""

import asyncio
import time
from base64 import b64encode
from concurrent.futures import CancelledError, Future
from queue import SimpleQueue
from threading import Event, Thread
from typing import Any, NamedTuple

from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.images.saving import encoded
from jiuzhang_cli.model import Model
from jiuzhang_cli.server.refusals import Refusal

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
