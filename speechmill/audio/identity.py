"""Tells clips apart by their bytes, wherever they lie and whatever they are called.

A tar that was packed again has other clips at the same offsets, and they decode without a fault.
"""

import re
from collections.abc import Iterator
from zlib import crc32

import xxhash

from speechmill.audio import tar
from speechmill.audio.clip import Clip

_SAMPLE_BYTES, _LARGE_SAMPLE_BYTES = 64, 1 << 18
_FEWEST_VALUES = 8
_PIECES, _PIECE_BYTES = 16, 1 << 16
WHOLLY_HASHED_BYTES = _PIECES * _PIECE_BYTES
# NeMo lists each further segment of a tarred clip as NAME-sub1.wav, NAME-sub2.wav...
_NEMO_SEGMENT = re.compile(r"-sub\d+(?=(\.\w+)?$)")
_EXTENSIONS = ("wav", "flac", "mp3", "opus", "ogg", "sph", "m4a", "webm", "amr", "aac")


def content_hash(clip: Clip) -> int:
    """64 bits, signed. Of all its bytes up to 1 MiB, or of its size and of 16 even pieces.

    Splits and models store it, so it must not change.
    """
    digest = xxhash.xxh3_64(seed=clip.size)
    if clip.size <= WHOLLY_HASHED_BYTES:
        digest.update(clip.read(0, clip.size))
    else:
        for piece in range(_PIECES):
            start = (clip.size - _PIECE_BYTES) * piece // (_PIECES - 1)
            digest.update(clip.read(start, _PIECE_BYTES))
    return int.from_bytes(digest.digest(), signed=True)


def checksum(clip: Clip) -> int:
    """Of a few bytes from the middle; never 0. Corpora store it, so it must not change."""
    half = clip.size // 2
    data = clip.file.pread(min(_SAMPLE_BYTES, half), clip.offset + half)
    # Silence, which clips padded to one length all have. A few bytes usually rule it out.
    if len(set(data[:12])) < _FEWEST_VALUES and len(set(data)) < _FEWEST_VALUES:
        data = clip.read(0, _LARGE_SAMPLE_BYTES)
    return crc32(data) or 1


def spellings(member: str) -> Iterator[str]:
    """The names that a tar may have for what a manifest calls `member`, best first."""
    plain = tar.plain_name(member)
    # NeMo flattens a clip's path into its member's name. A WebDataset key has no extension.
    for name in (plain, member.replace("/", "_")):
        yield name
        yield _NEMO_SEGMENT.sub("", name)
    for extension in _EXTENSIONS:
        yield f"{plain}.{extension}"
        yield _NEMO_SEGMENT.sub("", f"{plain}.{extension}")
