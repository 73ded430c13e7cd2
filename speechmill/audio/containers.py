"""M4A, WebM, AMR and the other formats that libsndfile refuses, read by PyAV."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import soundfile

from speechmill.audio.clip import AudioError, Clip, ClipFile, Length, frame_range

if TYPE_CHECKING:
    from av import AudioStream
    from av.container import InputContainer

# FFmpeg also reads playlists, which would make it open the files and addresses that they name.
_FORMATS = (
    "mov,matroska,amr,aac,asf,wav,w64,ogg,caf,aiff,au,gsm,flv,avi,mpeg,mpegts,ac3,eac3,wv,ape"
)
_LEAD_IN_S = 0.25  # Packets overlap, so a decoder needs those before a segment.
_SLACK_S = 0.25  # Between a stated duration and the packets: the codec's delay and padding.
# Times that are out by less than this are rounding, jitter or a codec's delay, and no gap.
_LEAST_GAP_S = 0.08
# A longer jump is a clock that was set anew, as where broadcasts are joined. FFmpeg allows as much.
_LONGEST_GAP_S, _LONGEST_BROADCAST_GAP_S = 3600.0, 10.0


class _Source(NamedTuple):
    container: "InputContainer"
    stream: "AudioStream"

    @property
    def table_s(self) -> float | None:
        """The duration by an MP4's table of packets. A fragmented MP4 has no table."""
        stream = self.stream
        if "mp4" in self.container.format.name and stream.frames and stream.duration:
            return self.seconds(stream.duration)
        return None

    @property
    def delay_s(self) -> float:
        """How long after the start of the file, such as a video's picture, this track starts."""
        if self.stream.start_time is None or self.container.start_time is None:
            return 0.0
        delay_s = self.seconds(self.stream.start_time) - self.container.start_time / 1e6
        return delay_s if _LEAST_GAP_S < delay_s < _LONGEST_GAP_S else 0.0

    def seconds(self, ticks: int) -> float:
        return float(ticks * (self.stream.time_base or 0))


def probe(clip: Clip, head: bytes, longest_s: float) -> Length:
    with _open(clip) as source:
        if (seconds := _seconds_by_packets(source)) is not None:
            rate = source.stream.rate
            return Length(round((source.delay_s + seconds) * rate), rate, source.stream.channels)
    with _open(clip) as source:  # Browsers state no duration, and AMR and AAC have no header.
        frames = rate = channels = 0
        for start, block, block_rate in _blocks(source):
            frames, rate, channels = start + len(block), block_rate, block.shape[1]
            if frames > (longest_s + _SLACK_S) * rate:
                return Length(frames, rate, channels)
        return Length(_without_padding(source, frames, rate), rate, channels)


def decode(
    clip: Clip, head: bytes, start_s: float | None, duration_s: float | None
) -> tuple[np.ndarray, int]:
    with _open(clip) as source:
        kept: list[np.ndarray] = []
        first = frames = rate = 0
        for start, block, rate in _blocks(source, start_s or 0):
            frames = start + len(block)
            if frames <= (start_s or 0) * rate - 1:
                continue
            first = first if kept else start
            kept.append(block)
            if start_s is not None and duration_s and frames > (start_s + duration_s + 1) * rate:
                break
        else:
            frames = _without_padding(source, frames, rate)
    wanted = frame_range(Length(frames, rate), start_s, duration_s)
    if first > wanted.start:
        raise AudioError(f"damaged: it has no packet at {start_s:g} s")
    samples = np.concatenate(kept)[wanted.start - first : wanted.stop - first]
    if not np.isfinite(samples).all():
        raise AudioError("holds NaN or infinite samples", "non_finite_audio")
    return samples, rate


def tracks(clip: Clip) -> list[str]:
    """Each audio track's number, with its language if it states one."""
    with _open(clip) as source:
        return _names([s for s in source.container.streams.audio if s.codec_context])


def write_track(clip: Clip, track: str, out: Path) -> None:
    """As FLAC, on the container's clock, so that a time in one is the same in the other."""
    with _open(clip, track) as source, ExitStack() as stack:
        file = None
        for _, block, rate in _blocks(source):
            form = rate, block.shape[1], "PCM_16"
            file = file or stack.enter_context(soundfile.SoundFile(out, "w", *form, format="FLAC"))
            file.write(block.clip(-1, 1))
    if not file:
        raise AudioError("holds no samples", "empty_audio")


def _seconds_by_packets(source: _Source) -> float | None:
    """Without decoding, where an MP4's packets are all there and evenly spaced."""
    if (stated_s := source.table_s) is None or not source.stream.rate:
        return None
    times = []
    end = 0
    for packet in source.container.demux(source.stream):
        if packet.is_corrupt:
            raise AudioError("cut short in the middle of a packet", "truncated_audio")
        if packet.pts is not None and packet.size:
            times.append(packet.pts)
            end = packet.pts + (packet.duration or 0)
    found_s = source.seconds(end - (source.stream.start_time or 0))
    is_even = len(times) > 1 and np.ptp(np.diff(times)) <= 1
    return min(found_s, stated_s) if is_even and abs(found_s - stated_s) < _SLACK_S else None


def _without_padding(source: _Source, frames: int, rate: int) -> int:
    """Of all the frames that were decoded, those that are sound."""
    if not frames:
        raise AudioError("holds no samples", "empty_audio")
    container, stated_s = source.container, source.table_s and source.delay_s + source.table_s
    if stated_s is not None and 0 < frames / rate - stated_s < _SLACK_S:
        return round(stated_s * rate)
    if "matroska" in container.format.name and len(container.streams) == 1 and container.duration:
        stated_s = (container.duration - (container.start_time or 0)) / 1e6
    if stated_s is not None and frames / rate < stated_s - _SLACK_S:
        raise AudioError(
            f"cut short: {frames / rate:g} of {stated_s:g} s are there", "truncated_audio"
        )
    return frames


def _blocks(source: _Source, from_s: float = 0) -> Iterator[tuple[int, np.ndarray, int]]:
    """Each block's first frame, its float32 (frames, channels), and the rate.

    They begin at or before `from_s`, and follow the container's clock: the time before a track
    starts, and that of lost packets, is silence. Only an MP4's times are exact enough to seek by.
    """
    import av

    container, stream = source
    origin_s = source.seconds(stream.start_time or 0) - source.delay_s
    position: int | None = 0
    if from_s > source.delay_s + _LEAD_IN_S and source.table_s and stream.time_base:
        container.seek(int((origin_s + from_s - _LEAD_IN_S) / stream.time_base), stream=stream)
        position = None
    may_jump = av.format.Flags.ts_discont in av.format.Flags(container.format.flags)
    longest_gap_s = _LONGEST_BROADCAST_GAP_S if may_jump else _LONGEST_GAP_S
    to_float, form = av.AudioResampler("flt"), None
    for frame in container.decode(stream):
        rate, channels = frame.sample_rate, frame.layout.nb_channels
        if (form := form or (rate, channels)) != (rate, channels):
            raise AudioError("changes its rate or channels midway; convert it, with ffmpeg for one")
        time_s = source.seconds(frame.pts or 0) - origin_s
        if position is None:
            position = round(time_s * rate)
        gap_s = 0.0 if frame.pts is None else time_s - position / rate
        if gap_s < -1 or (position and gap_s > longest_gap_s) or gap_s > _LONGEST_GAP_S:
            origin_s += gap_s
        elif gap_s > _LEAST_GAP_S:
            for start in range(position, position := round(time_s * rate), rate):
                yield start, np.zeros((min(rate, position - start), channels), np.float32), rate
        for converted in to_float.resample(frame):
            block = converted.to_ndarray().reshape(-1, channels)
            yield position, block, rate
            position += len(block)


def _chosen(container: "InputContainer", track: str | None) -> "AudioStream":
    streams = [stream for stream in container.streams.audio if stream.codec_context]
    if not streams:
        raise AudioError("has no audio track that FFmpeg decodes", "unsupported_audio")
    if track is None:
        return streams[0]
    found = [s for n, s in enumerate(streams) if track == str(n) or _is_in(s.language, track)]
    if len(found) != 1:
        count = "more than one" if found else "no"
        raise AudioError(
            f'has {count} audio track "{track}". Choose from: {", ".join(_names(streams))}',
            "missing_track",
        )
    return found[0]


def _is_in(tag: str | None, language: str) -> bool:
    """Containers write `hin`, where users write `hi`."""
    import langcodes

    if not (tag and langcodes.tag_is_valid(tag) and langcodes.tag_is_valid(language)):
        return False
    return langcodes.get(tag).language == (langcodes.get(language).language or "")


def _names(streams: Sequence["AudioStream"]) -> list[str]:
    tags = ((stream.language or "und").lower() for stream in streams)
    return [
        f"{n} ({tag})" if tag.isalpha() and tag != "und" else str(n) for n, tag in enumerate(tags)
    ]


@contextmanager
def _open(clip: Clip, track: str | None = None) -> Iterator[_Source]:
    import av  # Loading FFmpeg takes a tenth of a second, which WAV and FLAC need not pay.

    options, container = {"format_whitelist": _FORMATS}, None
    try:
        with (
            ClipFile(clip) as file,
            av.open(file, "r", container_options=options, metadata_errors="replace") as container,
        ):
            stream = _chosen(container, track)
            stream.codec_context.thread_count = 1  # The workers are the parallelism.
            yield _Source(container, stream)
    except av.FFmpegError as error:
        if container is not None:
            raise AudioError(f"damaged: {error.strerror}") from None
        if clip.read(4, 4) == b"ftyp":
            raise AudioError(
                "an MP4 without its table of packets: it was cut short", "truncated_audio"
            ) from None
        raise AudioError(
            "not audio in a format of docs/reference/corpus.md; convert it, with ffmpeg for one",
            "unsupported_audio",
        ) from None
    except ValueError as error:  # The resampler's, for a change of sample format.
        raise AudioError(f"damaged: {error}") from None
