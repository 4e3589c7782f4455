"""Accepting connections, and dropping those that say nothing.

uvicorn waits for a request's head without end, and accepts connections until no descriptor is left. A few silent
clients could then shut out all the others.
"""

import asyncio
import resource
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from time import monotonic

import psutil
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MOST_HEAD_SECONDS = 10  # from the start of a connection, or from the end of its last reply
MOST_STALLED_SECONDS = 60  # in which a client takes nothing of its reply
# When every place is taken, a client that has had this long to send its request gives its place up.
CROWDED_SECONDS = 1
POLL_SECONDS = 0.05
SWEEP_SECONDS = 1


@dataclass(eq=False)
class Connection:
    transport: asyncio.Transport | None = None
    since: float = field(default_factory=monotonic)  # when it began, or its last reply last moved
    request: Scope | None = None  # the one being served, once its head has come
    has_body: bool = False
    unsent: int = 0  # bytes of its reply, at the last look

    @property
    def is_open(self) -> bool:
        """Say whether it holds a descriptor. One that is closing does until its reply has gone out."""
        assert self.transport
        return not self.transport.is_closing() or self.transport.get_write_buffer_size() > 0

    def quiet_seconds(self) -> float:
        """Say how long it has kept the server waiting, for a request or for a reply to be read."""
        assert self.transport
        unsent = self.transport.get_write_buffer_size()
        if unsent != self.unsent or (self.has_body and not unsent):
            self.since = monotonic()
        self.unsent = unsent
        return monotonic() - self.since

    def drop(self) -> None:
        assert self.transport
        self.transport.abort()


class TracksRequests:
    """Tells each connection how much of a request it has had."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection: Connection = scope["state"]["connection"]

        async def receive_and_remember() -> Message:
            message = await receive()
            if message["type"] == "http.request":
                connection.has_body = not message.get("more_body")
            return message

        connection.request = scope
        connection.has_body = False
        try:
            await self.app(scope, receive_and_remember, send)
        finally:
            if connection.request is scope:  # the next one may start as soon as this one's last byte is sent
                connection.request = None
                connection.has_body = False
                connection.since = monotonic()


class Connections:
    """Accepts connections, within the process's limit on descriptors.

    `new_protocol` makes what speaks HTTP on one connection. Its `app_state` reaches `TracksRequests`.
    """

    def __init__(self, new_protocol: Callable[..., asyncio.Protocol]) -> None:
        self._new_protocol = new_protocol
        self._open: list[Connection] = []
        free = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - psutil.Process().num_fds()
        self._places = max(free * 3 // 4, 2)  # the rest is for the files that requests need

    async def serve(self, listener: socket.socket) -> None:
        """Run until cancelled."""
        listener.setblocking(False)
        await asyncio.gather(self._accept(listener), self._sweep())

    async def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        while True:
            await self._free_a_place()
            try:
                accepted, _ = await loop.sock_accept(listener)
                connection = Connection()
                protocol = partial(self._new_protocol, app_state={"connection": connection})
                connection.transport, _ = await loop.connect_accepted_socket(protocol, accepted)
                self._open.append(connection)
            except OSError:  # the client has left already, or something else has used up the descriptors
                await asyncio.sleep(POLL_SECONDS)

    async def _free_a_place(self) -> None:
        """Wait until there is one. New clients stay in the system's queue meanwhile."""
        while len(self._open) >= self._places and len(self._still_open()) >= self._places:
            waiting = (one for one in self._open if one.quiet_seconds() > CROWDED_SECONDS and not one.unsent)
            if slowest := min(waiting, key=lambda one: one.since, default=None):
                slowest.drop()
            await asyncio.sleep(0 if slowest else POLL_SECONDS)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            for connection in self._still_open():
                quiet = connection.quiet_seconds()
                if connection.unsent:
                    is_late = quiet > MOST_STALLED_SECONDS
                else:  # a late body gets a refusal from its reader
                    is_late = quiet > MOST_HEAD_SECONDS and connection.request is None
                if is_late:
                    connection.drop()

    def _still_open(self) -> list[Connection]:
        self._open = [one for one in self._open if one.is_open]
        return self._open
