"""The application, its small routes, and the socket that it listens on."""

import socket
from importlib.resources import files
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from speechmill.base.errors import UserError
from speechmill.host import speech, transcriptions
from speechmill.host.errors import ApiError
from speechmill.host.guard import Guard, is_loopback
from speechmill.host.served import Host, Served
from speechmill.host.settings import KEY_VARIABLE

_POLICY = (
    "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'unsafe-inline'; "
    "media-src blob:; img-src data:; frame-ancestors 'none'; form-action 'none'"
)
# Longer than clients and load balancers keep a connection, or one would close as they reuse it.
_KEEP_ALIVE_S = 75


def bind(address: str, port: int, key: str) -> socket.socket:
    """Before a model is loaded, so that a mistake shows at once. It does not listen yet."""
    if not (key or is_loopback(address)):
        raise UserError(
            f"Other machines could reach {address}, so it needs a key. Set {KEY_VARIABLE} in the "
            "environment or in .env, for example to the output of `openssl rand -hex 32`."
        )
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{KEY_VARIABLE} travels in a header, so it must be printable ASCII.")
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    # Only if the protocol is named does asyncio turn off Nagle's algorithm, which adds 40 ms.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((address, port))
    except OSError as error:
        listener.close()
        raise UserError(
            f"Cannot listen on {address}, port {port}: {error.strerror}. Choose another --port or "
            "--address."
        ) from None
    return listener


def url_of(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def make_server(host: Host) -> uvicorn.Server:
    """Its own log of requests is off, since a client may put anything in a URL."""
    config = uvicorn.Config(
        _make_app(host),
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
    )
    return uvicorn.Server(config)


def _make_app(host: Host) -> FastAPI:
    # FastAPI's own pages load scripts from the internet, and its telemetry quotes exceptions.
    app = FastAPI(openapi_url=None, telemetry={"logs": False, "tracing": False, "metrics": False})
    app.state.host = host
    app.add_middleware(Guard, host)
    app.include_router(transcriptions.router)
    app.include_router(speech.router)

    @app.exception_handler(HTTPException)
    async def refuse(_: Request, error: HTTPException) -> Response:
        message = f"{error.detail.rstrip('.')}."
        return ApiError(error.status_code, "invalid_request", message).response()

    @app.get("/")
    async def page() -> Response:
        return HTMLResponse(_file("page.html"), headers={"Content-Security-Policy": _POLICY})

    @app.get("/page.js")
    async def script() -> Response:
        return Response(_file("page.js"), media_type="text/javascript")

    @app.get("/health")
    async def health(request: Request) -> dict[str, Any]:
        return {"status": "ok", "version": request.scope["served"].version, "stale": host.is_stale}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(host.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models(request: Request) -> dict[str, Any]:
        return {"object": "list", "data": [_describe(request.scope["served"])]}

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> dict[str, Any]:
        if name != host.name:
            raise ApiError(404, "model_not_found", f"This server has only {host.name}.", "model")
        return _describe(request.scope["served"])

    return app


def _file(name: str) -> bytes:
    return files("speechmill.host").joinpath(name).read_bytes()


def _describe(served: Served) -> dict[str, Any]:
    return {
        "id": served.name,
        "object": "model",
        "created": served.loaded_at,
        "owned_by": "speechmill",
        "version": served.version,
        "task": "speech" if served.speaks else "transcription",
        "languages": served.languages,
        "voices": served.voices,
    }
