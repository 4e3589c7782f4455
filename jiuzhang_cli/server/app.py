"""The paths of the API, and the process that serves them until it is told to stop."""

import asyncio
import signal
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from jiuzhang_cli.checkpoints.sources.source import Alias, public_name
from jiuzhang_cli.errors import JzError, ModelError, Note, UsageError
from jiuzhang_cli.model import Model
from jiuzhang_cli.runtime.options import Options
from jiuzhang_cli.server.connections import Connections, TracksRequests
from jiuzhang_cli.server.guard import Guard
from jiuzhang_cli.server.options import ServerOptions
from jiuzhang_cli.server.records import CLIENT_LEFT, Metrics, Recorded
from jiuzhang_cli.server.refusals import MESSAGES, AlwaysAnswers, Refusal, error_response, json_response
from jiuzhang_cli.server.routes import embeddings, images, text, tokens
from jiuzhang_cli.server.routes.images import ImageWorker
from jiuzhang_cli.server.text_worker import TextWorker

# Once told to stop, the server lets requests finish for this long, and then gives their errors as long to go out.
GRACE_SECONDS = 3


def served_model(name: str, options: Options, note: Note, beside: Model | None = None) -> Model:
    """Open a model whose refusals call it by its public name, since they go to clients."""
    model = Model(name, options, note, beside=beside)
    model.source.name = public_name(name)
    return model


class Models(NamedTuple):
    text: Model
    pictures: Model
    embedder: embeddings.EncoderWorker
    ranker: embeddings.EncoderWorker


class Server(uvicorn.Server):
    def __init__(self, models: Models, options: ServerOptions, note: Note) -> None:
        self.options = options
        self.encoders = [models.embedder, models.ranker]
        # A default encoder is opened by its first request, so that a server of text downloads none.
        opened = [encoder.open() for encoder in self.encoders if not isinstance(encoder.name, Alias)]
        # The encoders have claimed their memory, so the text model's pool is sized to what they leave.
        self.text_worker = TextWorker(models.text, options.max_queue, note, options.alias)
        self.image_worker = ImageWorker(models.pictures)
        created = int(time.time())
        others = [public_name(model.name) for model in (models.pictures, *opened)]
        names = dict.fromkeys([public_name(models.text.name), *options.alias, *others])
        self.models = [{"id": name, "object": "model", "created": created, "owned_by": "jiuzhang"} for name in names]
        metrics = self._metrics()
        routes = [
            *(Route(path, partial(text.answer, self.text_worker), methods=["POST"]) for path in text.REPLIES),
            Route(f"{MESSAGES}/count_tokens", partial(tokens.count_tokens, self.text_worker), methods=["POST"]),
            Route("/tokenize", partial(tokens.tokenize, self.text_worker), methods=["POST"]),
            Route("/v1/images/generations", partial(images.generate, self.image_worker), methods=["POST"]),
            Route("/v1/embeddings", partial(embeddings.embed, models.embedder), methods=["POST"]),
            Route("/v1/rerank", partial(embeddings.rerank, models.ranker), methods=["POST"]),
            Route("/v1/models", self.list_models),
            Route("/v1/models/{name:path}", self.describe_model),
            Route("/health", self.health),
            Route("/metrics", metrics.show),
        ]
        handlers = dict.fromkeys((JzError, HTTPException, ClientDisconnect), answer_failure)
        app = Starlette(routes=routes, exception_handlers=handlers, middleware=[Middleware(AlwaysAnswers, note)])
        guarded = Guard(app, options)
        config = uvicorn.Config(
            TracksRequests(Recorded(guarded, [route.path for route in routes], metrics, note)),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_level="error",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=2 * GRACE_SECONDS,
        )
        super().__init__(config)

    def serve_until_stopped(self, on_ready: Callable[[str], None]) -> None:
        """Load the models and serve. `on_ready` gets the API's address.

        The port is taken first, so that a busy one is refused before any load.
        """
        with self._listener() as listener:
            self.text_worker.start()
            self.image_worker.start()
            host, port = listener.getsockname()[:2]
            # uvicorn raises the signal again once it has stopped. With this handler, that still ends in exit 0.
            signal.signal(signal.SIGTERM, self.handle_exit)
            on_ready(f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1")
            self.run([listener])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Keep the listener from uvicorn, which would accept connections without limit."""
        (listener,) = sockets or []
        await super().startup([])
        protocol_class: Callable[..., asyncio.Protocol] = self.config.http_protocol_class
        protocol = partial(protocol_class, config=self.config, server_state=self.server_state)
        self._accepting = asyncio.create_task(Connections(protocol).serve(listener))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        asyncio.get_running_loop().call_later(GRACE_SECONDS, self._cancel_requests)
        await super().shutdown(sockets)

    def _cancel_requests(self) -> None:
        for task in self.server_state.tasks:
            task.cancel()

    async def list_models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": self.models})

    async def describe_model(self, request: Request) -> Response:
        for model in self.models:
            if model["id"] == request.path_params["name"]:
                return json_response(model)
        raise Refusal(404, "No model of that name is served here.", "model_not_found")

    async def health(self, request: Request) -> Response:
        workers: list[TextWorker | ImageWorker | embeddings.EncoderWorker]
        workers = [self.text_worker, self.image_worker, *self.encoders]
        try:
            for worker in workers:
                if worker.model:
                    worker.model.check_unchanged()
        except ModelError as error:  # this path needs no key, so it names no file
            raise Refusal(503, "A model's weights were overwritten. Restart the server.") from error
        return json_response({"status": "ok", "queued": sum(worker.queued for worker in workers)})

    def _metrics(self) -> Metrics:
        text, pictures = self.text_worker, self.image_worker
        metrics = Metrics()
        metrics.watch("jz_queued_prompts", "Prompts that wait or run.", lambda: text.queued)
        metrics.watch(
            "jz_running_prompts", "Prompts that are being read or answered.", lambda: len(text.engine.running)
        )
        metrics.watch("jz_queued_pictures", "Picture requests that wait or run.", lambda: pictures.queued)
        return metrics

    def _listener(self) -> socket.socket:
        host = self.options.host
        port = self.options.port
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server((host, port), family=family, backlog=self.config.backlog)
        except OSError as error:
            raise UsageError(f"Cannot listen on {host}:{port}: {error.strerror}. Change `host` or `port`.") from error
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # so that no token waits for the next
        return listener


async def answer_failure(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CLIENT_LEFT)
    if isinstance(error, HTTPException):
        return error_response(Refusal(error.status_code, f"{request.method} {request.url.path}: {error.detail}."), path)
    assert isinstance(error, JzError)
    return error_response(error, path)
