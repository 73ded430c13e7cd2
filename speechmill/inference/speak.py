"""Says a text with an export or a hub model, in or out of a project."""

import math
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import soundfile

from speechmill.audio.reader import read_file
from speechmill.base.errors import UserError, did_you_mean
from speechmill.base.files import atomic_output
from speechmill.base.progress import note
from speechmill.evaluation.speaker import Sampling, Speaker, TooLong, Voice
from speechmill.evaluation.synthesis.prompts import sayable
from speechmill.evaluation.synthesis.roundtrip import is_silent, loudness_by_window, say
from speechmill.evaluation.transcriber import require_languages
from speechmill.modeling.opening import open_model
from speechmill.text.front_end import FrontEnd
from speechmill.text.passages import Cutter, Passage
from speechmill.text.spoken import PHONEMES, check_pronunciations, respell, write_out

if TYPE_CHECKING:
    from speechmill.modeling.synthesis import TextCoverage

_FORMATS = {".wav": "WAV", ".flac": "FLAC", ".ogg": "OGG"}
_WINDOW_S, _MARGIN, _SHORTEST_VOICE_S = 0.02, 5, 0.1  # The margin is in windows.
_FAINTEST, _QUIET = 1e-3, 0.03  # A window's RMS; and its share of the loudest one's.
_SLOWEST, _FASTEST = 0.25, 4
_BLOCK = 1 << 16  # Samples. libsndfile's Vorbis encoder overflows its stack on a long write.

# A whole `Sampling`, or those of its fields that replace the model's own. None replaces nothing.
Choices = Sampling | Mapping[str, Any]


def speak_to_file(
    model: str,
    text: str,
    language: str,
    out: Path,
    sampling: Choices,
    seed: int = 0,
    voice: Path | None = None,
    voice_text: str | None = None,
    device: str | None = None,
    pronunciations: Mapping[str, str] | None = None,
) -> float:
    """Returns the seconds of speech."""
    if not sayable(text):
        raise UserError("TEXT is empty: it has no letter or digit to say.")
    _require_audio_file(out, "--out")
    if bool(voice) != bool(voice_text := sayable(voice_text or "")):
        raise UserError("Give --voice, a recording, together with --voice-text, what it says.")
    if voice and out.exists() and voice.exists() and out.samefile(voice):
        raise UserError(f"--out would overwrite the voice, {voice}. Name another file.")
    stored = open_model(model)
    code, speaker = stored.language_code(language), stored.speaker(device)
    parts = speak_in_parts(
        speaker, stored.folder, text, code, sampling, seed, voice, voice_text, pronunciations
    )
    waveform = np.concatenate([*parts])
    save_speech(waveform, speaker.sample_rate, out)
    return len(waveform) / speaker.sample_rate


def speak_in_parts(
    speaker: Speaker,
    folder: Path,
    text: str,
    language: str,
    sampling: Choices,
    seed: int = 0,
    voice: Path | None = None,
    voice_text: str = "",
    pronunciations: Mapping[str, str] | None = None,
    warn: Callable[[str], None] = note,
) -> Iterator[np.ndarray]:
    """Each sentence of a text of any length, after its pause. `speaker` was loaded from `folder`.

    The whole text is checked before any of it is said. Warnings may quote it.
    """
    from speechmill.modeling.synthesis import TextCoverage

    known = TextCoverage.load(folder) if (folder / TextCoverage.FILE).exists() else None
    require_languages([language], known.learnt if known else speaker.languages, folder)
    sampling = _choose_sampling(speaker, sampling, has_voice=bool(voice))
    reference = Voice(_read_voice(voice, speaker.sample_rate), voice_text) if voice else None
    check_pronunciations(pronunciations or {}, "A pronunciation")
    paragraphs = re.split(r"\n\s*\n", "\n".join(text.splitlines()))
    text = respell("\n\n".join(map(sayable, paragraphs)), pronunciations or {})
    front_end: FrontEnd | None = getattr(speaker, "front_end", None)
    if not front_end and known and not any(map(str.isdigit, known.characters)):
        text = write_out(text, language)  # It would never have heard a digit read.

    def read(part: str) -> str:
        return write_out(respell(part, front_end.pronunciations), language) if front_end else part

    if known:
        _require_script(read(text), known, allows_some=not front_end)
        if lacks := _unheard(text, language, voice_text, known, front_end):
            warn(f"warning: the model's {lacks}.")
    cutter, seeds = Cutter(read, known.longest if known else math.inf), count(seed)

    def say_one(part: str) -> np.ndarray:
        return say(speaker, part, language, sampling, next(seeds), reference)

    if not (passages := [*cutter.passages(text)]):
        raise UserError("The text has no letter or digit left to say, after its pronunciations.")
    pause_s = 0.0
    for whole in passages:
        for passage, waveform in _in_breaths(whole, cutter, say_one):
            if is_silent(waveform, speaker.sample_rate):
                warn(f"warning: the model gave silence for {passage.text!r}.")
            yield np.pad(waveform, (round(pause_s / sampling.speed * speaker.sample_rate), 0))
            pause_s = passage.pause_s


def read_stdin() -> str:
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:  # UTF-16 has these, and may be valid as UTF-8.
        raise UserError("The text on standard input is not UTF-8. Save it as UTF-8.")
    return text


def parse_pronunciations(pairs: Iterable[str]) -> dict[str, str]:
    found = {}
    for pair in pairs:
        word, _, said = map(str.strip, pair.partition("="))
        if not word or not said:
            raise UserError(f"--pronounce: expected WORD=SAID, such as SQL=sequel, not {pair!r}.")
        found[word] = said
    return found


def _in_breaths(
    passage: Passage, cutter: Cutter, say_one: Callable[[str], np.ndarray]
) -> Iterator[tuple[Passage, np.ndarray]]:
    """The passage, or its halves if the model cannot say so much at once."""
    try:
        yield passage, say_one(passage.text)
    except TooLong:
        if not (halves := cutter.halves(passage)):
            raise
        for half in halves:
            yield from _in_breaths(half, cutter, say_one)


def _choose_sampling(speaker: Speaker, choices: Choices, *, has_voice: bool) -> Sampling:
    if not isinstance(choices, Sampling):
        given = {key: value for key, value in choices.items() if value is not None}
        choices = replace(getattr(speaker, "sampling", Sampling()), **given)
    if choices.steps < 1 or not 0 <= choices.guidance < math.inf:
        raise UserError("steps must be at least 1, and guidance at least 0.")
    if not _SLOWEST <= choices.speed <= _FASTEST:
        raise UserError(
            f"The speed must be from {_SLOWEST} to {_FASTEST}, where 1 is the voice's own pace."
        )
    if (name := choices.speaker) is None:
        return choices
    if has_voice:
        raise UserError("Give either a speaker or a voice to copy, and not both.")
    if name not in (names := getattr(speaker, "speakers", ())):
        hint = did_you_mean(name, names) if names else ". It learnt no names, so give none."
        if len(hint) > 200:
            hint = f". The most heard of its {len(names):,} are: {', '.join(names[:5])}."
        raise UserError(f'The model has no speaker "{name}"{hint}')
    return choices


def _scripts(text: str) -> list[str]:
    """Of each letter."""
    letters = (c for c in unicodedata.normalize("NFKC", text) if c.isalpha())
    names = (unicodedata.name(letter, "Unknown").split()[0].title() for letter in letters)
    return [name for name in names if name != "Modifier"]


def _require_script(text: str, known: "TextCoverage", *, allows_some: bool) -> None:
    """A model with a tokenizer may know a few foreign words from its pretraining."""
    text, learnt = re.sub(PHONEMES, "", text), {*_scripts(known.characters)}
    scripts = _scripts(text)
    foreign = [script for script in scripts if script not in learnt]
    if len(foreign) > allows_some * len(scripts) / 2:
        word = next(word for word in text.split() if foreign[0] in _scripts(word))
        raise UserError(
            f"The model cannot read the {foreign[0]} script, as in {word[:40]!r}. It was trained "
            f"on: {', '.join(sorted(learnt))}. Respell such words, or give their pronunciations."
        )


def _unheard(
    text: str, language: str, voice_text: str, known: "TextCoverage", front_end: FrontEnd | None
) -> str:
    """What the text has and training had not, in words. Too much of that is an error."""
    if front_end:
        new = front_end.missing(text, language)
    else:  # The model may go on from the voice, as one utterance.
        new = [c for c in f"{voice_text}{text}" if c not in known.characters and not c.isspace()]
    lacks = f"training texts had no {', '.join(map(repr, sorted({*new})[:20]))}"
    if front_end and len(new) > len(front_end.encode(text, language)):
        raise UserError(f"The model cannot say most of this text: its {lacks}.")
    return lacks if new else ""


def save_speech(waveform: np.ndarray, sample_rate: int, out: Path) -> None:
    _require_audio_file(out, "save")
    kind = _FORMATS[out.suffix.lower()]
    with (
        atomic_output(out) as aside,
        soundfile.SoundFile(aside, "w", sample_rate, 1, format=kind) as file,
    ):
        for start in range(0, len(waveform), _BLOCK):
            file.write(waveform[start : start + _BLOCK])


def _require_audio_file(out: Path, where: str) -> None:
    if out.suffix.lower() not in _FORMATS or out.is_dir():
        raise UserError(f"{where}: name a file that ends in {', '.join(_FORMATS)}, not {out}.")


def _read_voice(file: Path, sample_rate: int) -> np.ndarray:
    """Without the quiet at its ends, which would pass for slow speech."""
    waveform, window = read_file(file, sample_rate), int(_WINDOW_S * sample_rate)
    loudness = loudness_by_window(waveform, window)
    if loudness.max() < _FAINTEST:
        raise UserError(f"--voice: {file} is silent.")
    first, last = np.flatnonzero(loudness >= _QUIET * loudness.max())[[0, -1]]
    if (last + 1 - first) * _WINDOW_S < _SHORTEST_VOICE_S:
        raise UserError(f"--voice: {file} is too short. Record 3 to 10 s of speech.")
    return waveform[max(first - _MARGIN, 0) * window : (last + 1 + _MARGIN) * window]
