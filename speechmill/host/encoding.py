"""Encodes speech in the formats of OpenAI's API, a sentence at a time."""

import io
from typing import Any, NamedTuple

import av
import numpy as np


class Format(NamedTuple):
    media_type: str
    container: str
    codec: str
    # OpenAI's rate, which a client of raw PCM must assume. None keeps the model's samples.
    sample_rate: int | None = 24_000


FORMATS = {
    "mp3": Format("audio/mpeg", "mp3", "libmp3lame"),
    "opus": Format("audio/ogg", "ogg", "libopus"),
    "aac": Format("audio/aac", "adts", "aac"),
    "pcm": Format("audio/pcm", "s16le", "pcm_s16le"),
    "flac": Format("audio/flac", "flac", "flac", None),
    "wav": Format("audio/wav", "wav", "pcm_s16le", None),
}
_STATING_LENGTH = ("flac", "wav")  # In their header, so they are sent only when whole.


class Encoder:
    def __init__(self, kind: str, sample_rate: int) -> None:
        form, self._rate, self._is_whole = FORMATS[kind], sample_rate, kind in _STATING_LENGTH
        self._file, self._sent, self._samples = io.BytesIO(), 0, 0
        # MP3's first frame would state the length too, and be written again at the end.
        options = {"flush_packets": "1"} | ({"write_xing": "0"} if kind == "mp3" else {})
        self._container = av.open(self._file, "w", form.container, container_options=options)
        rate = form.sample_rate or sample_rate
        self._stream: Any = self._container.add_stream(form.codec, rate, layout="mono")

    def close(self) -> None:
        self._container.close()

    def add(self, waveform: np.ndarray) -> bytes:
        """The bytes that can be sent now."""
        if len(waveform):
            samples = np.clip(waveform, -1, 1).astype(np.float32)[None]
            frame = av.AudioFrame.from_ndarray(samples, "flt", "mono")
            frame.sample_rate, frame.pts = self._rate, self._samples
            self._samples += len(waveform)
            self._container.mux(self._stream.encode(frame))
        return b"" if self._is_whole else self._unsent()

    def finish(self) -> bytes:
        self._container.mux(self._stream.encode(None))
        self.close()
        return self._unsent()

    def _unsent(self) -> bytes:
        data = bytes(self._file.getbuffer()[self._sent :])
        self._sent += len(data)
        return data
