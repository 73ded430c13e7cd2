"""What every request passes: the key, the queue's bound and the size limit, before its body is
read. It also drops the work of a client that hangs up, and logs and counts each answer.
"""

import hmac
import ipaddress
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import anyio
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from speechmill.base.progress import note
from speechmill.host.errors import ApiError, as_api_error
from speechmill.host.served import Host
from speechmill.host.settings import KEY_VARIABLE, HostSettings

TRANSCRIPTIONS, SPEECH = "/v1/audio/transcriptions", "/v1/audio/speech"
_WITHOUT_KEY = ("/", "/page.js", "/health")
_TEXT_BYTES = 2**16  # The body of a request for speech, or a form's fields beside its file.
_HUNG_UP = 499  # As nginx logs it.


def is_loopback(name: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost"


class Guard:
    def __init__(self, app: ASGIApp, host: Host) -> None:
        self._app, self._host, self._open = app, host, 0
        host.metrics.open.set_function(lambda: self._open)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, path, served = time.monotonic(), scope["path"], self._host.served
        scope["served"] = served
        exchange = _Exchange(self._host.settings, scope, receive, send)
        try:
            self._require_access(path, Headers(scope=scope))
            with self._admitted(path):
                await exchange.run(self._app)
        except ClientDisconnect:
            exchange.status = _HUNG_UP
        except Exception as error:
            refusal = as_api_error(error)
            if exchange.status is None:
                await refusal.response()(scope, receive, exchange.send)
            exchange.status = refusal.status
        # A client's own words, even in a path, stay out of the log and the metrics.
        route = path if path in (TRANSCRIPTIONS, SPEECH) else "other"
        self._host.metrics.requests.labels(route, exchange.status).inc()
        if route != "other":
            now, seconds = time.strftime("%F %T"), time.monotonic() - started
            if exchange.status == 200:
                self._host.metrics.latency.labels(route).observe(seconds)
            note(f"{now} {route} {exchange.status} {seconds:.3f} s {served.version}")

    def _require_access(self, path: str, headers: Headers) -> None:
        if key := self._host.settings.key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(given.strip().encode("latin-1"), key.encode())
            if path not in _WITHOUT_KEY and not (is_right and scheme.lower() == "bearer"):
                message = "The key is wrong or missing. Send it as `Authorization: Bearer KEY`."
                raise ApiError(401, "invalid_api_key", message)
        elif not _is_from_this_machine(headers):
            raise ApiError(
                403,
                "forbidden_origin",
                "Without a key, this server answers only at localhost, and no page but its own. "
                f"To reach it by another name or through a proxy, set {KEY_VARIABLE}.",
            )

    @contextmanager
    def _admitted(self, path: str) -> Iterator[None]:
        places, most = path in (TRANSCRIPTIONS, SPEECH), self._host.settings.max_requests
        if places and self._open >= most:
            message = f"The server is busy with {most} requests, its limit. Try again shortly."
            raise ApiError(429, "rate_limit_exceeded", message)
        self._open += places
        try:
            yield
        finally:
            self._open -= places


def _is_from_this_machine(headers: Headers) -> bool:
    """Any web page can post a form to loopback, or point its own name there and read answers."""
    address = headers.get("host", "").lower()
    is_own_page = headers.get("origin", f"http://{address}").lower() == f"http://{address}"
    with suppress(ValueError):
        return is_own_page and is_loopback(urlsplit(f"//{address}").hostname or "")
    return False


def too_large(max_mb: int) -> ApiError:
    message = f"file: it is over {max_mb:,} MB, this server's limit. Compress it, or send parts."
    return ApiError(413, "file_too_large", message, "file")


class _Exchange:
    """The `receive` and `send` that the application sees."""

    def __init__(self, settings: HostSettings, scope: Scope, receive: Receive, send: Send) -> None:
        self._settings, self._version = settings, scope["served"].version
        self._scope, self._receive, self._send = scope, receive, send
        self._size, self._uploaded, self._is_answered = 0, anyio.Event(), False
        self.status: int | None = None

    async def run(self, app: ASGIApp) -> None:
        self._require_size(int(Headers(scope=self._scope).get("content-length", 0)))
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._await_hang_up)
                await app(self._scope, self.receive, self.send)
                tasks.cancel_scope.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def receive(self) -> Message:
        if self._uploaded.is_set():
            await anyio.sleep_forever()  # Only a hang-up can follow, and that cancels the request.
        with anyio.move_on_after(self._settings.stall_s):
            message = await self._receive()
            self._size += len(message.get("body", b""))
            self._require_size(self._size)
            if message["type"] == "http.request" and not message.get("more_body"):
                self._uploaded.set()
            return message
        raise ApiError(408, "request_timeout", "The upload has stalled. Send it again.")

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status, headers = message["status"], MutableHeaders(scope=message)
            headers.update({"X-Model-Version": self._version, "X-Content-Type-Options": "nosniff"})
            headers["Cache-Control"] = "no-store"
        else:
            self._is_answered = not message.get("more_body")
        with anyio.move_on_after(self._settings.stall_s):
            return await self._send(message)
        raise ClientDisconnect

    async def _await_hang_up(self) -> None:
        await self._uploaded.wait()
        await self._receive()
        if not self._is_answered:
            raise ClientDisconnect

    def _require_size(self, size: int) -> None:
        if self._scope["path"] == TRANSCRIPTIONS:
            if size > self._settings.max_mb * 2**20 + _TEXT_BYTES:
                raise too_large(self._settings.max_mb)
        elif size > _TEXT_BYTES:
            raise ApiError(413, "body_too_large", f"The body is over {_TEXT_BYTES:,} bytes.")
