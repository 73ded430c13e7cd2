"""What the audit's pass measures of each utterance. It decides nothing."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from rapidfuzz.distance import Levenshtein

from speechmill.audio.augment import add_noise, change_speed
from speechmill.audio.reader import AudioError
from speechmill.audio.silence import has_sound, has_speech
from speechmill.base.errors import UserError
from speechmill.corpus.store import Utterance
from speechmill.curation.audit.evidence import Evidence, ctc_evidence, decoder_evidence, decoy_of
from speechmill.curation.audit.sound import SKETCH_BYTES, clipped_share, sketch
from speechmill.curation.audit.style import in_style_of
from speechmill.evaluation.recognition.loops import cut_loop
from speechmill.inference.task import Compute, Task, UtteranceBatch
from speechmill.modeling.language_detection import script_of
from speechmill.modeling.recogniser import Recogniser
from speechmill.text.equivalence import as_compared
from speechmill.text.languages import Languages
from speechmill.text.normalize import normalize
from speechmill.text.numbers.spoken import has_digits, spell_out
from speechmill.text.writing.choices import JOINER
from speechmill.text.writing.rules import USUAL, Rules

if TYPE_CHECKING:
    import torch

_SPEED, _SNR_DB = 1.15, 15.0
_FAR_CER = 0.6  # Only a clip this far from its text is put to the speech detector.
_SURE_LANGUAGE, _UNLIKELY_LANGUAGE = 0.8, 0.02
_LANGUAGES = Languages()


@dataclass(frozen=True)
class AuditTask(Task):
    label, stage = "Auditing", "audit"
    schema = pa.schema(
        {
            "unscored": pa.string(),  # Why, if it has no evidence.
            "hypothesis": pa.string(),
            "cer": pa.float32(),
            **dict.fromkeys(Evidence._fields[:-1], pa.float32()),
            "fault": pa.string(),
            "foreign": pa.bool_(),  # The text is in a script that the model does not write here.
            "silent": pa.bool_(),
            "clipped": pa.float32(),
            "sketch": pa.binary(SKETCH_BYTES),
        }
    )

    # Scores a quicker, noisier copy of each clip. What a model has learnt by heart is tied to the
    # very samples, and what it hears is not.
    disturb: bool = False
    rules: Rules = USUAL

    def start(self, model: Recogniser, device: "torch.device") -> Compute:
        model.require_likelihoods("an audit")
        return partial(self._measure, model, cache(partial(_lacks, model)))

    def _measure(
        self, model: Recogniser, lacks: Callable[[str], bool], batch: UtteranceBatch
    ) -> list[list[dict[str, Any]]]:
        records, waveforms, rate = [], {}, model.sample_rate
        for at, utterance in enumerate(batch.utterances):
            try:
                waveform = batch.read(utterance)
            except AudioError:
                records.append({"unscored": "unreadable_audio"})
                continue
            record: dict[str, Any] = {
                "silent": not has_sound(waveform, rate),
                "clipped": clipped_share(waveform),
                "sketch": sketch(waveform, rate),
            }
            if lacks(utterance.language):
                record |= {"unscored": "unknown_language", "foreign": True}
            elif len(waveform) > model.window_s * rate:
                record["unscored"] = "too_long"
            else:
                waveforms[at] = waveform
            records.append(record)
        if waveforms:
            utterances = [batch.utterances[at] for at in waveforms]
            scored = self._score(model, utterances, [*waveforms.values()])
            for at, record in zip(waveforms, scored, strict=True):
                records[at] |= record
        return [[record] for record in records]

    def _score(
        self, model: Recogniser, utterances: Sequence[Utterance], waveforms: Sequence[np.ndarray]
    ) -> list[dict[str, Any]]:
        languages = [utterance.language for utterance in utterances]
        clips = model.encode(waveforms)
        hypotheses = heard = _transcribe(clips, languages)
        detected = clips.language_probabilities() or [{}] * len(utterances)
        if self.disturb:
            clips = model.encode([_disturbed(wave, model.sample_rate) for wave in waveforms])
        if self.disturb and not model.alphabet:
            heard = _transcribe(clips, languages)
        found, records = _evidence(model, clips, utterances, heard, self.rules), []
        for at, (utterance, evidence) in enumerate(zip(utterances, found, strict=True)):
            text, said = _as_heard(utterance, hypotheses[at], self.rules)
            cer, fault = Levenshtein.distance(text, said) / max(len(text), 1), evidence.fault
            written, spoken = script_of(text), script_of(said)
            differs = bool(written and spoken and written != spoken)
            if cer > _FAR_CER and not has_speech(waveforms[at], model.sample_rate):
                fault = "no_speech"
            elif differs or _is_another(detected[at], utterance.language):
                fault = "wrong_language"
            foreign = _cannot_spell(model, text) or (
                differs and not _is_script_of(written, utterance.language)
            )
            about = {"hypothesis": hypotheses[at], "cer": cer, "fault": fault, "foreign": foreign}
            records.append(evidence._asdict() | about)
        return records


def _lacks(model: Recogniser, language: str) -> bool:
    if model.languages:
        return language not in model.languages
    try:
        model.require_language(language)
    except MemoryError:
        raise
    except UserError:  # As from a Parakeet that has no letter of its script.
        return True
    return False


def _transcribe(clips: Any, languages: Sequence[str]) -> list[str]:
    return [cut_loop(" ".join(text.split())) for text in clips.transcribe(languages)]


def _as_heard(utterance: Utterance, hypothesis: str, rules: Rules) -> tuple[str, ...]:
    """The text and the hypothesis as they are scored, as plain words."""
    texts = as_compared(utterance.transcript, hypothesis, utterance.language, rules)
    return tuple(text.replace(JOINER, " ") for text in texts)


def _in_style(utterance: Utterance, hypothesis: str, rules: Rules) -> str:
    """The text, written the model's way. A model finds any other way unlikely, however right."""
    text, language = utterance.transcript, utterance.language
    expected, heard = _as_heard(utterance, hypothesis, rules)
    if expected == heard and normalize(text, language) != normalize(hypothesis, language):
        return hypothesis
    return text if has_digits(hypothesis) else spell_out(text, language)


def _evidence(
    model: Recogniser,
    clips: Any,
    utterances: Sequence[Utterance],
    hypotheses: Sequence[str],
    rules: Rules,
) -> list[Evidence]:
    pairs = [*zip(utterances, hypotheses, strict=True)]
    texts, languages = [_in_style(*pair, rules) for pair in pairs], [u.language for u in utterances]
    if model.alphabet:
        both = zip(clips.frames, texts, strict=True)
        return [ctc_evidence(frames, text, model.alphabet) for frames, text in both]
    styled = [*map(in_style_of, hypotheses, texts, languages)]
    given = clips.likelihoods(styled, languages)
    words = zip(*(_as_heard(*pair, rules) for pair in pairs), strict=True)
    if not model.pads_to_window:
        decoys = clips.likelihoods([*map(decoy_of, texts)], languages)
        return [*map(decoder_evidence, given, decoys, *words)]
    # Whisper knows the language well. So a fluent wrong text costs it far less than one spelt
    # backwards, and where it cannot make a clip out, it writes a fluent guess.
    silence = model.encode([np.zeros(model.sample_rate, np.float32)])
    each = zip(styled, languages, strict=True)
    decoys = [silence.likelihoods([text], [language])[0] for text, language in each]
    confidences = [own.confidence for own in clips.likelihoods(hypotheses, languages)]
    return [*map(decoder_evidence, given, decoys, *words, confidences)]


def _disturbed(waveform: np.ndarray, sample_rate: int) -> np.ndarray:
    quicker = change_speed(waveform, _SPEED, sample_rate)
    noise = np.random.default_rng(len(waveform)).standard_normal(len(quicker), np.float32)
    return add_noise(quicker, noise, _SNR_DB).astype(np.float32)


def _cannot_spell(model: Recogniser, text: str) -> bool:
    letters = re.sub(r"[\d\s]", "", text)
    return bool(model.alphabet and 2 * model.alphabet.spell(letters).unknown > len(letters))


def _is_script_of(script: str | None, code: str) -> bool:
    language = _LANGUAGES.find(code)
    return not language or language.script == "Other" or script in language.script.split("/")


def _is_another(detected: dict[str, float], language: str) -> bool:
    is_sure = max(detected.values(), default=0.0) > _SURE_LANGUAGE
    return is_sure and detected.get(language, 1.0) < _UNLIKELY_LANGUAGE
