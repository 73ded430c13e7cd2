"""Errors and streamed events, in the form that OpenAI's clients read."""

import json
import traceback
from collections.abc import AsyncIterator, Mapping
from typing import Any, TypeVar

from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, ValidationError

from speechmill.base.progress import note

Fields = TypeVar("Fields", bound=BaseModel)
_KINDS = {429: "rate_limit_error", 500: "server_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _KINDS.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, _HEADERS.get(self.status))


def as_api_error(error: Exception) -> ApiError:
    """An unexpected one is logged without its message, which might quote a transcript."""
    if isinstance(error, ApiError):
        return error
    frames = "".join(traceback.format_tb(error.__traceback__))
    note(f"A request failed with {type(error).__name__}, at:\n{frames.rstrip()}")
    return ApiError(500, "internal_error", "The server failed on this request. See its log.")


def parse_fields(kind: type[Fields], values: Mapping[str, Any] | bytes) -> Fields:
    """`values` is a form's fields, or JSON."""
    try:
        if isinstance(values, bytes):
            return kind.model_validate_json(values)
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        param = str(first["loc"][0]) if first["loc"] else None
        code = "missing_required_parameter" if first["type"] == "missing" else "invalid_value"
        raise ApiError(400, code, f"{param or 'The body'}: {first['msg']}.", param) from None


async def event_stream(events: AsyncIterator[dict[str, Any]]) -> StreamingResponse:
    """Waits for the first event, so that an early error still gets its own status."""
    first = await anext(events)

    def line(event: dict[str, Any]) -> str:
        return f"data: {json.dumps(event)}\n\n"

    async def lines() -> AsyncIterator[str]:
        yield line(first)
        try:
            async for event in events:
                yield line(event)
        except Exception as error:
            yield line({"type": "error", **as_api_error(error).body})

    headers = {"X-Accel-Buffering": "no"}  # Or nginx would hold the events back.
    return StreamingResponse(lines(), headers=headers, media_type="text/event-stream")
