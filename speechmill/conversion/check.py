"""Decodes the same clips with an export and in the stock runtime, and judges the difference."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np

from speechmill.audio.reader import AudioError, AudioReader
from speechmill.base.errors import UserError
from speechmill.base.paths import template
from speechmill.base.progress import note, progress
from speechmill.conversion.forms import is_int8
from speechmill.corpus.store import Utterance
from speechmill.evaluation.errors.intervals import compare
from speechmill.evaluation.scoring import Counts, compared, count_errors
from speechmill.evaluation.transcriber import Transcriber
from speechmill.modeling.recogniser import Recogniser

SHORT_WINDOW = "short_window"  # Judged as a form of its own.
_DEMO_CLIPS, _AT_ONCE, _SHORTEST_S = 24, 8, 0.5
_MOST_INEXACT_CHANGE = 0.5  # Past this it is another model, though both may be as wrong.
_OWN = "Check it on more speech of your own before you rely on it."


@dataclass(frozen=True)
class Clips:
    """The last two are the shortest and the longest that a graph must take, and have no text."""

    waveforms: list[np.ndarray]
    languages: list[str]
    references: list[str]

    @classmethod
    def read(cls, utterances: Sequence[Utterance], model: Recogniser) -> Self:
        reader, rate, read = AudioReader(model.sample_rate), model.sample_rate, []
        for utterance in _in_known_languages(utterances, model.languages):
            try:
                read.append((reader.read(*utterance.clip), utterance))
            except AudioError as error:
                note(f"{utterance.sample_id!r} is left out: {error}")
        if not read:
            raise UserError("No clip of the check could be read. Check the audio's storage.")
        language = read[0][1].language
        joined = np.concatenate([wave for wave, u in read[:60] if u.language == language])
        ends = [np.resize(joined, int(seconds * rate)) for seconds in (_SHORTEST_S, model.window_s)]
        return cls(
            [wave for wave, _ in read] + ends,
            [utterance.language for _, utterance in read] + [language] * len(ends),
            [utterance.transcript for _, utterance in read],
        )


def _in_known_languages(utterances: Sequence[Utterance], known: Collection[str]) -> list[Utterance]:
    kept = [utterance for utterance in utterances if not known or utterance.language in known]
    if others := ", ".join(sorted({u.language for u in utterances} - {u.language for u in kept})):
        if not kept:
            raise UserError(f"The check's speech is in {others}, which the model does not know.")
        note(f"The check leaves out the clips in {others}, which the model does not know.")
    return kept


@dataclass(frozen=True)
class Decoded:
    texts: list[str]
    times_real_time: float


@dataclass
class StockCall:
    """A converted folder's own `transcribe.py`, as a `Transcriber`."""

    call: Callable[[np.ndarray, str], str]
    sample_rate: int
    window_s: float

    def transcribe(
        self, waveforms: Sequence[np.ndarray], languages: Sequence[str], beams: int = 1
    ) -> list[str]:
        return [*map(self.call, waveforms, languages)]


@contextmanager
def demo_utterances(languages: Collection[str]) -> Iterator[list[Utterance]]:
    """The library's synthetic speech in those languages; else its English, as the first of them."""
    from speechmill.corpus.extra_sets import open_test_rows
    from speechmill.corpus.sampling import evenly
    from speechmill.corpus.settings import CorpusSettings

    source = {"path": str(template() / "demo/manifest.parquet")}
    settings = CorpusSettings.model_validate({"sources": [source]})
    with (
        TemporaryDirectory(prefix="speechmill-") as scratch,
        open_test_rows(settings, "demo", Path.cwd(), Path(scratch), None) as rows,
    ):
        first = next(iter(languages), "en")
        chosen = [row for row in rows if row.language in languages]
        chosen = chosen or [replace(row, language=first) for row in rows if row.language == "en"]
        yield [chosen[at] for at in evenly(np.arange(len(chosen)), _DEMO_CLIPS)]


def decode_clips(network: Transcriber, clips: Clips, label: str) -> Decoded:
    """With their silence, as the stock calls decode, and in fp32 on any device."""
    model = Recogniser(network, batch_seconds=200, keeps_silence=True)
    texts, started = [], time.perf_counter()
    with progress(label, len(clips.waveforms)) as advance:
        for at in range(0, len(clips.waveforms), _AT_ONCE):
            part = slice(at, at + _AT_ONCE)
            found = model.transcribe(clips.waveforms[part], clips.languages[part])
            texts += [transcript.text for transcript in found]
            advance(len(found))
    audio_s = sum(map(len, clips.waveforms)) / model.sample_rate
    return Decoded(texts, audio_s / (time.perf_counter() - started))


def compare_decodings(clips: Clips, before: Decoded, after: Decoded, form: str) -> dict[str, Any]:
    """Each pair is the export's figure and the converted model's."""
    old, new = _errors(clips, before), _errors(clips, after)
    # One rounding can turn the whole of the long clip, so the others need only run on that.
    compared = slice(None if _is_exact(form) else len(clips.references))
    changed = count_errors(before.texts[compared], after.texts[compared]).summary()["cer"]
    return {
        "clips": len(clips.references),
        "characters": sum(map(len, before.texts[compared])),
        "changed": changed,
        **{rate: [old.summary()[rate], new.summary()[rate]] for rate in ("cer", "wer")},
        "cer_change_interval": [*compare(new.char_errors, old.char_errors, old.chars).interval],
        "times_real_time": [before.times_real_time, after.times_real_time],
    }


def _is_exact(form: str) -> bool:
    return not is_int8(form) and form != SHORT_WINDOW


def _errors(clips: Clips, decoded: Decoded) -> Counts:
    size = len(clips.references)
    return count_errors(*compared(clips.references, decoded.texts[:size], clips.languages[:size]))


def failure(check: dict[str, Any], form: str, limit: float) -> str | None:
    """Float must write the same. int8 and a short window may differ, if they are no worse."""
    most = limit if _is_exact(form) else max(limit, _MOST_INEXACT_CHANGE)
    if check["changed"] > most:
        return f"{check['changed']:.1%} of the characters changed, and the limit is {most:.1%}"
    old, new = check["cer"]
    if not _is_exact(form) and new - old > limit and check["cer_change_interval"][0] > 0:
        return f"the CER rose from {old:.1%} to {new:.1%}, and it may rise by {limit:.1%}"
    return None


def describe_check(check: dict[str, Any], form: str, runtime: str) -> list[str]:
    """Markdown that also reads well on a terminal."""
    rows = [
        ("", "Export", form),
        ("---", "--:", "--:"),
        *((rate.upper(), *(f"{x:.2%}" for x in check[rate])) for rate in ("cer", "wer")),
        ("Size, MB", *(f"{size / 1e6:,.1f}" for size in check["bytes"])),
        ("Times real time", *(f"{speed:,.1f}" for speed in check["times_real_time"])),
    ]
    speech = "clips of synthetic speech" if check["synthetic"] else "clips"
    lines = [
        f"Checked in {runtime} on {check['clips']:,} {speech}: "
        f"{check['changed']:.2%} of the characters changed.",
        "",
        *("| {:<15} | {:>9} | {:>9} |".format(*row) for row in rows),
    ]
    if not check["characters"]:
        lines += ["", f"The export wrote nothing for these clips, so this proves little. {_OWN}"]
    elif is_int8(form) and check["cer_change_interval"][1] > check["limit"]:
        lines += ["", f"With so few clips, the change in CER may be {_change(check)}. {_OWN}"]
    if short := check.get(SHORT_WINDOW):
        cer, wer, speed = (short[key][1] for key in ("cer", "wer", "times_real_time"))
        lines += [
            "",
            f"Speechmill runs it with a short window: CER {cer:.2%} and WER {wer:.2%}, at "
            f"{speed:,.1f} times real time. Its change in CER may be {_change(short)}.",
        ]
    return lines


def _change(check: dict[str, Any]) -> str:
    low, high = (100 * edge for edge in check["cer_change_interval"])
    return f"from {low:+.1f} to {high:+.1f} points"
