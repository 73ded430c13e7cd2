"""Has a text-to-speech model say prompts, and the judge transcribe what it said."""

import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import soundfile
import soxr

from speechmill.audio.reader import AudioReader, AudioUnreachable
from speechmill.base.progress import note
from speechmill.corpus.store import Utterance
from speechmill.evaluation.decoding import Hypothesis
from speechmill.evaluation.recognition.outage import outage
from speechmill.evaluation.speaker import Sampling, Speaker, TooLong
from speechmill.evaluation.synthesis.roundtrip import (
    DecodeRequest,
    is_silent,
    kept_audio,
    kept_speaker,
    say,
)
from speechmill.modeling.recogniser import Recogniser

_AT_ONCE = 8  # Requests that a rank takes together.


@dataclass(frozen=True)
class RoundTrip:
    speaker: Speaker
    judge: Recogniser
    sampling: Sampling
    keep: Path | None = None  # A folder for what was spoken.
    stops_at_outage: bool = False  # Otherwise audio that cannot be reached counts as unreadable.
    floor: dict[Utterance, Hypothesis] = field(default_factory=dict)  # Recordings judged already.

    def share(
        self, requests: Sequence[DecodeRequest], rank: int = 0, ranks: int = 1
    ) -> Iterator[dict[int, Hypothesis]]:
        """This rank's batches, by position in `requests`. They are the same for any `ranks`."""
        for start in range(rank * _AT_ONCE, len(requests), ranks * _AT_ONCE):
            yield self.run(dict(enumerate(requests[start : start + _AT_ONCE], start)))

    def run(self, requests: Mapping[int, DecodeRequest]) -> dict[int, Hypothesis]:
        """By each request's position among all, which also names its file in `keep`."""
        real = {at: utterance for at, (utterance, kind) in requests.items() if kind == "recorded"}
        new = [utterance for utterance in real.values() if utterance not in self.floor]
        heard = dict(zip(new, self.judge.hypotheses(new, self._read), strict=True))
        made = {at: request for at, request in requests.items() if at not in real}
        found = {at: heard.get(one) or self.floor[one] for at, one in real.items()}
        self.floor.update((one, text) for one, text in heard.items() if not text.unreadable)
        return found | self._round_trip(made)

    @cached_property
    def _reader(self) -> AudioReader:
        return AudioReader(self.judge.sample_rate)

    def _read(self, utterance: Utterance) -> np.ndarray:
        try:
            return self._reader.read(*utterance.clip)
        except AudioUnreachable as error:
            raise (outage(error) if self.stops_at_outage else error) from None

    def _round_trip(self, requests: dict[int, DecodeRequest]) -> dict[int, Hypothesis]:
        rate, audible, results = self.speaker.sample_rate, {}, {}
        for at, (utterance, kind) in requests.items():
            started = time.perf_counter()
            waveform = self._speak(utterance, utterance.transcript if kind == "spoken" else "")
            seconds, silent = time.perf_counter() - started, is_silent(waveform, rate)
            results[at] = Hypothesis(
                "", seconds=seconds, spoken_s=len(waveform) / rate, silent=silent
            )
            if not silent:  # A judge would make something up.
                audible[at] = soxr.resample(waveform, rate, self.judge.sample_rate)
            if self.keep and kind == "spoken":
                soundfile.write(kept_audio(self.keep, at), waveform, rate)
                if (name := self._voice_for(utterance)) is not None:
                    kept_speaker(self.keep, at).write_text(name, "utf-8")
        languages = [requests[at].utterance.language for at in audible]
        transcripts = self.judge.transcribe(audible.values(), languages)
        for at, transcript in zip(audible, transcripts, strict=True):
            results[at] = results[at]._replace(text=transcript.text, looped=transcript.looped)
        return results

    def _learnt(self, name: str | None) -> str | None:
        return name if name in getattr(self.speaker, "speakers", ()) else None

    def _voice_for(self, utterance: Utterance) -> str | None:
        """That of whoever recorded it, if the model has learnt it, and else the model's default."""
        default = getattr(self.speaker, "default_speakers", {}).get(utterance.language)
        first = next(iter(getattr(self.speaker, "speakers", ())), None)
        return self._learnt(utterance.speaker) or default or first

    def _speak(self, utterance: Utterance, text: str) -> np.ndarray:
        seed = zlib.crc32(utterance.sample_id.encode())
        sampling = replace(self.sampling, speaker=self._learnt(utterance.speaker))
        try:
            return say(self.speaker, text, utterance.language, sampling, seed)
        except TooLong as error:
            note(f"{utterance.sample_id} scores as silent: {error}")
            return np.zeros(0, np.float32)
