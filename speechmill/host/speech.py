"""`POST /v1/audio/speech`."""

from base64 import b64encode
from collections.abc import AsyncIterator
from contextlib import closing
from typing import Any, Literal

from anyio import to_thread
from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from speechmill.evaluation.synthesis.prompts import sayable
from speechmill.host.encoding import FORMATS, Encoder
from speechmill.host.errors import ApiError, event_stream, parse_fields
from speechmill.host.guard import SPEECH
from speechmill.host.served import Host, Served
from speechmill.inference.speak import speak_in_parts
from speechmill.modeling.language_detection import script_of
from speechmill.text.languages import Languages

router = APIRouter()
# An app that was written for OpenAI names one of these, and gets the model's default speaker.
_STOCK_VOICES = "default alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse"


class _CustomVoice(BaseModel):
    id: str = Field(max_length=256)


class _Fields(BaseModel):
    """Other fields, such as `model` and `instructions`, are accepted and have no effect."""

    input: str = Field(max_length=4096)
    voice: str | _CustomVoice = "default"
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] = "mp3"
    speed: float = Field(1.0, ge=0.25, le=4)
    stream_format: Literal["audio", "sse"] = "audio"
    language: str | None = Field(None, max_length=64)  # OpenAI has no such field.


@router.post(SPEECH)
async def speak(request: Request) -> Response:
    served: Served = request.scope["served"]
    if not served.speaks:
        message = f"{served.name} is speech recognition. Use /v1/audio/transcriptions."
        raise ApiError(400, "model_not_supported", message, "model")
    fields = parse_fields(_Fields, await request.body())
    chunks = _audio(request.app.state.host, served, fields)
    if fields.stream_format == "sse":
        return await event_stream(_events(chunks))
    first = await anext(chunks)  # An error until now still gets its own status.

    async def body() -> AsyncIterator[bytes]:
        yield first
        async for chunk in chunks:
            yield chunk

    return StreamingResponse(body(), media_type=FORMATS[fields.response_format].media_type)


async def _audio(host: Host, served: Served, fields: _Fields) -> AsyncIterator[bytes]:
    """Requests take turns at the model, a sentence each."""
    if not sayable(text := fields.input):
        raise ApiError(400, "invalid_value", "input has no letter or digit to say.", "input")
    with served.refusing("unsupported_language", "language"):
        code = served.code(fields.language, "language") if fields.language else served.language
    choices = {"speaker": _speaker(served, fields), "speed": fields.speed}
    language, rate = code or _language_of(served, text), served.model.sample_rate
    folder, encoder = served.stored.folder, Encoder(fields.response_format, rate)
    with served.refusing("invalid_value", "input"), closing(encoder):
        # A warning would quote the text.
        parts = speak_in_parts(served.model, folder, text, language, choices, warn=lambda _: None)
        while (part := await host.worker.run(next, parts, None)) is not None:
            host.metrics.audio_s.inc(len(part) / rate)
            if chunk := await to_thread.run_sync(encoder.add, part):
                yield chunk
        yield await to_thread.run_sync(encoder.finish)


def _speaker(served: Served, fields: _Fields) -> str | None:
    name = fields.voice if isinstance(fields.voice, str) else fields.voice.id
    if name in served.voices:
        return name
    if name in _STOCK_VOICES.split():
        return None
    message = f"voice: {served.name} has no such speaker. /v1/models lists those that it has."
    raise ApiError(400, "invalid_value", message, "voice")


def _language_of(served: Served, text: str) -> str:
    """The model's only language, or its only one in the text's script."""
    table, script = Languages(), script_of(text)
    known = ((code, table.find(code)) for code in served.languages)
    fitting = [code for code, one in known if one and script in one.script.split("/")]
    for codes in (served.languages, fitting):
        if len(codes) == 1:
            return codes[0]
    choices = ", ".join(fitting or served.languages)
    message = f"Add the field language, or start the server with --language. It may be: {choices}."
    raise ApiError(400, "missing_required_parameter", message, "language")


async def _events(chunks: AsyncIterator[bytes]) -> AsyncIterator[dict[str, Any]]:
    async for chunk in chunks:
        if chunk:
            yield {"type": "speech.audio.delta", "audio": b64encode(chunk).decode()}
    usage = dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), 0)
    yield {"type": "speech.audio.done", "usage": usage}
