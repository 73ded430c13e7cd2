"""`POST /v1/audio/transcriptions`."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any, Literal

from anyio import to_thread
from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from pydantic import BaseModel, Field
from starlette.datastructures import FormData, UploadFile

from speechmill.audio.clip import AudioError, OpenFile
from speechmill.audio.formats import probe
from speechmill.audio.silence import Piece
from speechmill.host import answers
from speechmill.host.errors import ApiError, event_stream, parse_fields
from speechmill.host.guard import TRANSCRIPTIONS, too_large
from speechmill.host.served import Host, Served
from speechmill.inference import subtitles
from speechmill.inference.blocks import read_blocks
from speechmill.modeling.recogniser import Detail, Recogniser
from speechmill.modeling.segments import Segment, Transcript
from speechmill.text.terms import checked_terms

router = APIRouter()
_LONG_S = 60
_MOST_FIELDS = 1024  # Each keyword is one.
# Silence compresses to nothing, and a block is decoded at the file's own rate, in all its channels.
_MOST_SAMPLES_A_SECOND = 8 * 48_000
_Label = Annotated[str, Field(max_length=64)]


class _Fields(BaseModel):
    """Other fields, such as `model` and `prompt`, are accepted and have no effect."""

    language: _Label | None = None
    languages: list[_Label] = []
    keywords: list[str] = []
    response_format: Literal["json", "text", "srt", "verbose_json", "vtt"] = "json"
    timestamp_granularities: list[Literal["word", "segment"]] = []
    include: list[Literal["logprobs"]] = []
    temperature: float = Field(0, ge=0, le=1)
    stream: bool = False

    @property
    def detail(self) -> Detail:
        """Word times cost a second pass through a decoder."""
        return "text" if self.response_format in ("json", "text") and not self.include else "times"


async def _form(request: Request) -> AsyncIterator[FormData]:
    """A dependency, so that the upload is closed only when a streamed answer has ended."""
    form = await request.form(max_files=1, max_fields=_MOST_FIELDS, max_part_size=2**14)
    try:
        yield form
    finally:
        for _, value in form.multi_items():
            if isinstance(value, UploadFile):
                value.file.close()  # `form.close` would be cancelled with the request.


@router.post(TRANSCRIPTIONS)
async def transcribe(request: Request, form: Annotated[FormData, Depends(_form)]) -> Response:
    host: Host = request.app.state.host
    served: Served = request.scope["served"]
    if served.speaks:
        message = f"{served.name} is text to speech. Use /v1/audio/speech."
        raise ApiError(400, "model_not_supported", message, "model")
    fields = _read_fields(form)
    codes = _languages(served, fields)
    candidates = codes if len(codes) > 1 else tuple(served.model.candidates)
    with served.refusing("invalid_value", "keywords"):
        keywords = checked_terms(fields.keywords, "keywords, number")
        model = served.recogniser(keywords, detail=fields.detail, candidates=candidates)
    path, seconds = await to_thread.run_sync(_checked_audio, host, form.get("file"))
    transcript = Transcript(duration_s=seconds)
    segments = _segments(host, served, path, seconds, model, codes[0] if len(codes) == 1 else None)
    if fields.stream:
        return await event_stream(_events(segments, transcript, served, fields))
    transcript.segments = [segment async for segment in segments]
    if fields.response_format == "text":
        return PlainTextResponse(f"{transcript.text}\n")
    if (kind := fields.response_format) in ("srt", "vtt"):
        cues = await to_thread.run_sync(subtitles.render, transcript.segments, kind)
        return PlainTextResponse(cues)
    return JSONResponse(_as_json(transcript, served, fields))


def _read_fields(form: FormData) -> _Fields:
    values: dict[str, Any] = {}
    for key, value in form.multi_items():
        name = key.partition("[")[0]  # Clients write a list's name with `[]` or without.
        if value != "" and name in _Fields.model_fields:
            is_list = _Fields.model_fields[name].default == []
            values[name] = [*values.get(name, ()), value] if is_list else value
    fields = parse_fields(_Fields, values)
    for param, is_given, formats in (
        ("timestamp_granularities", "word" in fields.timestamp_granularities, ["verbose_json"]),
        ("stream", fields.stream, ["json", "text", "verbose_json"]),
        ("include", fields.include, ["json", "verbose_json"]),
    ):
        if is_given and fields.response_format not in formats:
            message = f"{param} needs the response_format {' or '.join(formats)}."
            raise ApiError(400, "invalid_value", message, param)
    return fields


def _languages(served: Served, fields: _Fields) -> tuple[str, ...]:
    """Those that the recording may be in. With none, it may be in any."""
    if fields.language and fields.languages:
        raise ApiError(400, "invalid_value", "Give language or languages, not both.", "languages")
    param = "languages" if fields.languages else "language"
    labels = fields.languages or filter(None, [fields.language or served.language])
    with served.refusing("unsupported_language", param):
        return tuple(dict.fromkeys(served.code(label, param) for label in labels))


def _checked_audio(host: Host, upload: object) -> tuple[Path, float]:
    """A path to the upload, and its duration.

    The file has no name on disk, so it leaves nothing behind even if the server is killed.
    """
    if not isinstance(upload, UploadFile):
        message = "file: send the recording as a file, in a multipart form."
        raise ApiError(400, "missing_required_parameter", message, "file")
    if (upload.size or 0) > host.settings.max_mb * 2**20:
        raise too_large(host.settings.max_mb)
    path = Path("/dev/fd", str(upload.file.fileno()))
    upload.file.flush()
    with _refusing_audio(path):
        length = probe(OpenFile(path).clip(), most_s := host.settings.max_seconds)
    if length.seconds > most_s:
        message = f"file: it lasts over {most_s:,} s, this server's limit. Send it in parts."
        raise ApiError(413, "audio_too_long", message, "file")
    if length.sample_rate * length.channels > _MOST_SAMPLES_A_SECOND:
        message = f"file: it has over {_MOST_SAMPLES_A_SECOND:,} samples a second. Resample it."
        raise ApiError(413, "file_too_large", message, "file")
    return path, length.seconds


@contextmanager
def _refusing_audio(path: Path) -> Iterator[None]:
    try:
        yield
    except AudioError as error:
        problem = str(error).removeprefix(f"{path}: ").rstrip(".")
        raise ApiError(400, error.reason, f"file: {problem}.", "file") from None


async def _segments(
    host: Host, served: Served, path: Path, seconds: float, model: Recogniser, language: str | None
) -> AsyncIterator[Segment]:
    """A long recording queues one batch at a time, so that short ones pass between its batches."""
    blocks = map(model.pieces, read_blocks(path, model.sample_rate))
    async with host.long_recordings if seconds > _LONG_S else nullcontext():
        with served.refusing("invalid_value"), _refusing_audio(path):
            while (pieces := await to_thread.run_sync(next, blocks, None)) is not None:
                for batch in _batches(model, pieces):
                    for segment in await host.worker.decode(model, batch, language):
                        yield segment
    host.metrics.audio_s.inc(seconds)


def _batches(model: Recogniser, pieces: list[Piece]) -> Iterator[list[Piece]]:
    """In the order of the recording."""
    longest_s = max([1.0, *(model.batched_s(piece.duration_s) for piece in pieces)])
    size = max(int(model.batch_seconds / longest_s), 1)
    return (pieces[first : first + size] for first in range(0, len(pieces), size))


async def _events(
    segments: AsyncIterator[Segment], transcript: Transcript, served: Served, fields: _Fields
) -> AsyncIterator[dict[str, Any]]:
    """The deltas join up to the whole text."""
    async for segment in segments:
        delta = " " * bool(transcript.segments) + segment.text
        transcript.segments.append(segment)
        more = {"logprobs": answers.logprobs([segment])} if fields.include else {}
        yield {"type": "transcript.text.delta", "delta": delta, **more}
    done = _as_json(transcript, served, fields)
    del done["usage"]  # This event's counts tokens.
    yield {"type": "transcript.text.done", **done}


def _as_json(transcript: Transcript, served: Served, fields: _Fields) -> dict[str, Any]:
    answer = answers.brief(transcript) | {"model": served.name, "version": served.version}
    if fields.response_format == "verbose_json":
        language = transcript.language or fields.language or served.language or ""
        answer |= answers.verbose(transcript, language, "word" in fields.timestamp_granularities)
    return answer | ({"logprobs": answers.logprobs(transcript.segments)} if fields.include else {})
