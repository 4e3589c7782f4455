"""Who may call: the holder of the key, and never a web page."""

from hmac import compare_digest

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from jiuzhang_cli.server.options import ServerOptions, is_loopback
from jiuzhang_cli.server.refusals import Refusal, error_response

OPEN_PATHS = ("/health",)


class Guard:
    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self.app = app
        self.options = options

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["path"])
        handler = error_response(refusal) if refusal else self.app
        await handler(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> Refusal | None:
        if "origin" in headers:
            return Refusal(403, "Web pages may not use this server.")
        # A web page can point its own domain at loopback, but the Host header then names that domain.
        # A server on any other address has a key, which stops the page.
        if is_loopback(self.options.host) and not is_loopback(_without_port(headers.get("host", ""))):
            return Refusal(403, "The Host header must be localhost or a loopback address.")
        key = self.options.api_key
        if key is None or path in OPEN_PATHS:
            return None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not compare_digest(given.strip().encode(), key.encode()):
            return Refusal(401, "Send the API key, as Authorization: Bearer KEY.", "invalid_api_key")
        return None


def _without_port(host: str) -> str:
    if host.startswith("["):  # an IPv6 address, as in [::1]:8000
        return host[1:].partition("]")[0]
    return host.partition(":")[0]
