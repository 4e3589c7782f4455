"""The thread that draws the server's pictures."""

import asyncio
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Any

from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.images.saving import encoded
from jiuzhang_cli.model import Model
from jiuzhang_cli.server.refusals import Refusal, shutting_down

MOST_QUEUED = 16


class ImageWorker:
    """Draws one request at a time, on a thread of its own."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.queued = 0
        self._thread = ThreadPoolExecutor(1, "jz-pictures")
        self._is_stopping = False

    def stop(self) -> None:
        self._is_stopping = True

    async def draw(self, request: ImageRequest, format: str) -> dict[str, Any]:
        """Cancelling this stops the drawing after its current step."""
        if self.queued >= MOST_QUEUED:
            raise Refusal(429, f"The queue of {MOST_QUEUED} picture requests is full. Try again soon.")
        self.queued += 1
        is_unwanted = Event()
        try:
            return await asyncio.wrap_future(self._thread.submit(self._drawn, request, format, is_unwanted))
        finally:
            is_unwanted.set()
            self.queued -= 1

    def _drawn(self, request: ImageRequest, format: str, is_unwanted: Event) -> dict[str, Any]:
        def check_wanted() -> None:
            if self._is_stopping or is_unwanted.is_set():
                raise shutting_down()

        check_wanted()
        data = []
        with self.model.unchanged_weights():
            drawing = self.model.pictures.prepare(request)
            for seed in drawing.seeds:
                content = encoded(drawing.picture(seed, check_wanted), format.upper())
                data.append({"b64_json": b64encode(content).decode(), "seed": seed})
        return {"created": int(time.time()), "data": data, "output_format": format, "warnings": drawing.warnings}
