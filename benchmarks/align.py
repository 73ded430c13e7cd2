"""`speechmill align` on joined clips, with 5% of sentences missing from the text and 5% never said.

`python -m benchmarks.align $SPEECHMILL_TEST_DATA/speechocean/manifest.parquet`. A segment is right
if it has its line's text, covers that clip's speech as Silero VAD finds it, and reaches at most
0.4 s outside the clip. `--minutes 120` shows the memory, and a split that is too short is repeated.
The defaults were chosen on `--split dev` and `train`.
"""

import argparse
import tempfile
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq
import soundfile

from benchmarks.measure import in_new_process, print_table
from speechmill.audio.reader import AudioReader
from speechmill.corpus.opening import open_source
from speechmill.corpus.rows import Rows
from speechmill.corpus.settings import CorpusSettings

RATE = 16_000
_FAULTY_SHARE, _OUTSIDE_S = 0.05, 0.4
_CLIPPED_S = 0.1  # Of speech: the detector's own ends are no surer than this.


class Clip(NamedTuple):
    text: str
    start_s: float
    end_s: float
    speech_start_s: float
    speech_end_s: float


def join_clips(
    source: Path, split: str, minutes: float, seed: int, audio: Path, *, find_speech: bool = True
) -> tuple[list[Clip], list[str]]:
    """Writes `audio`, with no gap between clips. Also gives sentences that it does not have."""
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    settings = CorpusSettings(sources=[str(source.absolute())], workers=1)
    detector, reader, clips, start_s = load_silero_vad(), AudioReader(RATE), [], 0.0
    with (
        open_source(settings, str(source), Path.cwd(), audio.parent) as opened,
        soundfile.SoundFile(audio, "w", RATE, 1) as file,
    ):
        corpus = opened.corpus
        order = np.random.default_rng(seed).permutation(corpus.rows(split))
        for row in cycle(Rows(corpus, order)):
            if start_s >= 60 * minutes:
                break
            file.write(samples := reader.read(*row.clip))
            spans = find_speech and get_speech_timestamps(
                torch.from_numpy(samples), detector, speech_pad_ms=0
            )
            speech = (spans[0]["start"], spans[-1]["end"]) if spans else (len(samples) // 2,) * 2
            ends = (start_s + at / RATE for at in (len(samples), *speech))
            clips.append(Clip(row.transcript, start_s, *ends))
            start_s = clips[-1].end_s
        others = {row.transcript for row in Rows(corpus, np.arange(len(corpus)))}
    return clips, sorted(others - {clip.text for clip in clips})


def spoil(clips: list[Clip], others: list[str], seed: int) -> list[tuple[str, Clip | None]]:
    """The text's lines, each with the clip that says it."""
    random, count = np.random.default_rng(seed), round(_FAULTY_SHARE * len(clips))
    missing = {*random.choice(len(clips), count, replace=False).tolist()}
    lines: list[tuple[str, Clip | None]] = [
        (clip.text, clip) for at, clip in enumerate(clips) if at not in missing
    ]
    for at in random.choice(len(others), count, replace=count > len(others)):
        lines.insert(random.integers(len(lines) + 1), (others[at], None))
    return lines


def is_right(row: dict[str, Any], clip: Clip | None) -> bool:
    start_s, end_s = row["start_s"], row["start_s"] + row["duration_s"]
    return (
        clip is not None
        and row["transcript"] == clip.text
        and clip.start_s - _OUTSIDE_S <= start_s <= clip.speech_start_s + _CLIPPED_S
        and clip.speech_end_s - _CLIPPED_S <= end_s <= clip.end_s + _OUTSIDE_S
    )


def _align(*words: object) -> None:
    from speechmill.cli.main import app

    app(["align", *map(str, words)], standalone_mode=False)


def _load_and_run(model: str, language: str) -> None:
    """The model alone, on one clip of a second."""
    import speechmill

    speechmill.load(model).transcribe(np.random.default_rng(0).normal(0, 0.1, RATE), language)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--language", default="en")
    parser.add_argument("--split", default="test")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--memory-only", action="store_true", help="judge no segment")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        audio, text, out = (Path(name) / part for part in ("joined.flac", "text.txt", "out"))
        clips, others = join_clips(
            args.source,
            args.split,
            args.minutes,
            args.seed,
            audio,
            find_speech=not args.memory_only,
        )
        lines = spoil(clips, others, args.seed)
        text.write_text("".join(f"{line}\n" for line, _ in lines), encoding="utf-8")
        options = "--language", args.language, "--out", out
        seconds, peak_gb = in_new_process(_align, args.model, audio, text, *options)
        rows = pq.read_table(out / "manifest.parquet").to_pylist()
    figures = {"Minutes of audio": f"{clips[-1].end_s / 60:.1f}", "Accepted": f"{len(rows):,}"}
    if not args.memory_only:
        right = sum(is_right(row, lines[row["line"] - 1][1]) for row in rows)
        said = sum(clip is not None for _, clip in lines)
        figures["Cut rightly, of the lines that are said"] = (
            f"{right} of {said}: {right / said:.1%}"
        )
        figures["Right, of those accepted"] = f"{right / len(rows):.1%}"
    figures["CPU seconds"], figures["Peak memory, GB"] = f"{seconds:.0f}", f"{peak_gb:.2f}"
    _, alone_gb = in_new_process(_load_and_run, args.model, args.language)
    figures["The model alone, GB"] = f"{alone_gb:.2f}"
    print_table(["Figure", args.model], [*figures.items()])


if __name__ == "__main__":
    main()
