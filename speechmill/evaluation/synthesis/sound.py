"""How synthetic speech sounds, beside real recordings: its quality, and whose voice it is."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import soundfile

from speechmill.audio.reader import AudioError, AudioReader, AudioUnreachable
from speechmill.corpus.store import Corpus, Utterance
from speechmill.evaluation.recognition.outage import outage
from speechmill.evaluation.synthesis.roundtrip import is_silent, kept_audio, kept_speaker
from speechmill.evaluation.synthesis.samples import fixed_samples

_RATE = 16_000
_MOST_SCORED, _REFERENCES = 64, 6  # Prompts or recordings; and clips of one speaker.


def score_sound(
    prompts: Sequence[Utterance], real: Sequence[Utterance], kept: Path, corpus: Corpus | None
) -> dict[str, Any]:
    """`kept` has the prompts' audio. A voice that `real` lacks is looked for in `corpus`."""
    from speechmill.evaluation.synthesis.likeness import embed_voice  # PyTorch is slow to import.
    from speechmill.evaluation.synthesis.quality import predict_quality

    qualities, voices = [], defaultdict(list)
    for at in fixed_samples(len(prompts), _MOST_SCORED):
        waveform, rate = soundfile.read(kept_audio(kept, at), dtype="float32")
        if not is_silent(waveform, rate):
            named = kept_speaker(kept, at)
            name = named.read_text("utf-8") if named.exists() else prompts[at].speaker
            qualities.append(predict_quality(waveform, rate))
            voices[name].append(embed_voice(waveform, rate))
    recorded = [predict_quality(waveform, _RATE) for waveform in _read(real, _MOST_SCORED)]
    likeness, own = [], []
    for name, clips in _clips_of(voices, real, corpus).items():
        heard = np.array([embed_voice(waveform, _RATE) for waveform in _read(clips, _REFERENCES)])
        if len(heard) > 1:
            # A recording is compared with the mean of the others, and speech with each such mean.
            means = heard.sum(0) - heard
            means /= np.linalg.norm(means, axis=1, keepdims=True)
            likeness += (voices[name] @ means.T).mean(1).tolist()
            own += [float((heard * means).sum(1).mean())] * len(voices[name])
    found = {"quality": (qualities, recorded), "likeness": (likeness, own)}
    return {
        key: {"spoken": fmean(ours), "recorded": fmean(theirs), "utterances": len(ours)}
        for key, (ours, theirs) in found.items()
        if ours and theirs
    }


def _clips_of(
    names: Iterable[str | None], real: Sequence[Utterance], corpus: Corpus | None
) -> Mapping[str | None, Sequence[Utterance]]:
    """Where nobody is named, the voice is compared with the recordings as a whole."""
    clips = {name: [u for u in real if name in (None, u.speaker)] for name in names}
    rows: dict[str, list[int]] = {n: [] for n in clips if n and len(clips[n]) < _REFERENCES}
    if corpus and rows:
        speakers = (name for block in corpus.scan(["speaker"]) for name in block[0].to_pylist())
        for row, name in enumerate(speakers):
            if name in rows and len(rows[name]) < _REFERENCES:
                rows[name].append(row)
                if all(len(found) == _REFERENCES for found in rows.values()):
                    break
        clips |= {name: corpus.utterances(np.array(found)) for name, found in rows.items() if found}
    return {name: found or [u for u in real if not u.speaker] for name, found in clips.items()}


def _read(clips: Sequence[Utterance], most: int) -> Iterator[np.ndarray]:
    reader = AudioReader(_RATE)
    for at in fixed_samples(len(clips), most):
        with suppress(AudioError):  # The round trip names the clips that do not decode.
            try:
                yield reader.read(*clips[at].clip)
            except AudioUnreachable as error:
                raise outage(error) from None
