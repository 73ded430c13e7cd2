"""Tells a clip's format from its bytes, never from its name, and measures or decodes it."""

import math
from typing import Protocol

import numpy as np

from speechmill.audio import containers, flac, mp3, pcm, sndfile
from speechmill.audio.channels import to_mono
from speechmill.audio.clip import AudioError, Clip, Length

_HEAD_BYTES = 256
_EXTENSIONS = {
    b"RIFF": "wav",
    b"RF64": "wav",
    b"fLaC": "flac",
    b"NIST": "sph",
    b"FORM": "aiff",
    b"\x1aE\xdf\xa3": "webm",
    b"#!AM": "amr",
    b"0&\xb2u": "wma",
    b"caff": "caf",
    b".snd": "au",
}


class _Format(Protocol):
    def probe(self, clip: Clip, head: bytes) -> Length: ...

    def decode(
        self, clip: Clip, head: bytes, start_s: float | None, duration_s: float | None
    ) -> tuple[np.ndarray, int]:
        """Samples as float32 (frames, channels), and their rate."""


def probe(clip: Clip, longest_s: float = math.inf) -> Length:
    """The length that `decode` will give. Decodes only where the header cannot be trusted.

    A clip that lasts over `longest_s` may get any length above that.
    """
    kind, clip, head = _identify(clip)
    try:
        return kind.probe(clip, head)
    except sndfile.Refused:
        return containers.probe(clip, head, longest_s)


def decode(
    clip: Clip,
    start_s: float | None = None,
    duration_s: float | None = None,
    channel: int | None = None,
) -> tuple[np.ndarray, int]:
    """Mono float32 samples at the clip's own rate, and that rate. With `start_s`, a segment."""
    kind, clip, head = _identify(clip)
    try:
        try:
            samples, rate = kind.decode(clip, head, start_s, duration_s)
        except sndfile.Refused:
            samples, rate = containers.decode(clip, head, start_s, duration_s)
    except MemoryError:
        raise AudioError("its header states more samples than fit in memory") from None
    if not len(samples):
        raise AudioError("holds no samples", "empty_audio")
    return to_mono(samples, channel), rate


def extension(data: bytes) -> str:
    """The usual ending of the name of a file that holds `data`."""
    if data.startswith(b"OggS"):
        return "opus" if b"OpusHead" in data[:64] else "ogg"
    if data[4:8] == b"ftyp":
        return "m4a"
    if data[:2] in (b"\xff\xf1", b"\xff\xf9"):
        return "aac"
    return _EXTENSIONS.get(data[:4], "mp3")


def _identify(clip: Clip) -> tuple[_Format, Clip, bytes]:
    head = clip.read(0, _HEAD_BYTES)
    if not head:
        raise AudioError("is empty", "empty_audio")
    while head.startswith(b"ID3") and len(head) >= 10:
        size = sum(
            (byte & 127) << shift for byte, shift in zip(head[6:10], (21, 14, 7, 0), strict=True)
        )
        clip = clip.after(size + (20 if head[5] & 0x10 else 10))
        head = clip.read(0, _HEAD_BYTES)
    if head.startswith(b"fLaC"):
        return flac, clip, head
    if head.startswith(b"NIST_1A") or (head.startswith(b"RIFF") and head[8:12] == b"WAVE"):
        return pcm, clip, head
    # Other containers open with a name, such as OggS or FORM.
    if not head[:4].isalnum() and (start := mp3.first_packet(clip, head)) is not None:
        clip = clip.after(start)
        return mp3, clip, clip.read(0, _HEAD_BYTES) if start else head
    return sndfile, clip, head
